class StorageError(Exception):
    """Stored work cannot be read or written. The message names the cause and what to do."""


class MissingError(StorageError):
    """The file asked for does not exist."""


class DamageError(StorageError):
    """Stored bytes are not the ones that were written. `xyzflow verify --repair` removes them."""


class NewerFormatError(StorageError):
    """A file gives a version of its format that this XYZFlow does not know."""
