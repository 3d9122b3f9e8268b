"""A source has a length and a schema, and fills a batch of columns for given positions."""
