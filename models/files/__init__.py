"""Models on disk and on the hub, and users' plug-in code."""
