"""A compiled model as data, and its file format."""
