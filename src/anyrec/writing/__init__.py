"""Writing datasets so that they appear whole or not at all."""
