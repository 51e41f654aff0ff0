"""Readers for users' real images."""

from .source import Source, forget_sources, open_source, read_images

__all__ = ["Source", "forget_sources", "open_source", "read_images"]
