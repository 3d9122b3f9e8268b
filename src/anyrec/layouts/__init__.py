"""Decides what names mean: which are samples, fields, classes and splits. It reads no file."""
