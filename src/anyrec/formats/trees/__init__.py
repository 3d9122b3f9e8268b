"""Folders, tars and zips as trees of files, with their tables and annotations."""
