"""The local web viewer, which needs the extra `view`."""
