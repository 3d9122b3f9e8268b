"""Codecs turn a buffer into a value, and know nothing of files."""
