"""Reads the usual annotations of objects as fields with roles."""
