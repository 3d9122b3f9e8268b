"""From a column of undecoded pictures to a batch: decoding, ops, and the memory that it lands in."""
