class StorageError(Exception):
    """Stored work cannot be read or written. The message names the cause and the way out."""
