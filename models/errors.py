class ModelError(ValueError):
    """A model, or what it was asked for, is unusable. The message names the cause and the way out."""
