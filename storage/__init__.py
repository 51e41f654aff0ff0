"""Bytes that last, on a local disk or any fsspec URL."""
