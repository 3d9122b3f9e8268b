"""Samples and statistics for human eyes: pictures of values, contact sheets, and the parts of pages."""
