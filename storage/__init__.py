"""Artifacts, checkpoints and data stores, on a local disk or at any fsspec URL."""
