"""Bytes at a place: local and remote files, durable writes, and the cache folder."""
