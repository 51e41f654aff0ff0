"""Readers for users' real images."""

from .source import Source, open_source, read_images

__all__ = ["Source", "open_source", "read_images"]
