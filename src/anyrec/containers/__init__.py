"""Containers know where the bytes are, and not what they mean."""
