"""Readers for users' real images."""

from .reading import read_images
from .source import Source, open_source
from .urls import shown

__all__ = ["Source", "open_source", "read_images", "shown"]
