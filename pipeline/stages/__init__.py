"""One module per stage, each with a subclass of `Stage`."""
