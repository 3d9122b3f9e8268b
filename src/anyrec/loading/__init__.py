"""The loader: which samples each rank gets at each step, and making their batches ahead of time."""
