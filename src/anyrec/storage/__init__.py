"""Finds and reads local and remote files, writes durably, and keeps the cache folder."""

from anyrec.storage import workarounds  # noqa: F401
