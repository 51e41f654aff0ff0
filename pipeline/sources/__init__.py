"""Readers for users' real images."""
