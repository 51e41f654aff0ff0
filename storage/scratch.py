"""Temporary folders. The system's disk is often far smaller than the work directory's."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import StorageError


def is_full_disk(error: BaseException) -> bool:
    """Tells a full disk by the error's text, since safetensors, torch and shutil each wrap the system's error."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def using_tmpdir() -> Iterator[None]:
    """Turns a full disk, in a block that writes to the system's temporary folder, into advice on TMPDIR."""
    try:
        tmpdir = tempfile.gettempdir()
    except FileNotFoundError as error:  # every folder that Python tries is full or read-only
        raise StorageError(f"{error.strerror}. Free some space, or set TMPDIR to a folder on a larger disk.") from None
    try:
        yield
    except Exception as error:
        elsewhere = isinstance(error, StorageError) and tmpdir not in str(error)
        if elsewhere or not is_full_disk(error):
            raise
        raise StorageError(
            f"The temporary folder {tmpdir} is full. Free some space there, or set TMPDIR to a folder "
            "on a larger disk, and run the same command again: finished work is kept."
        ) from error


@contextmanager
def scratch() -> Iterator[Path]:
    """A new folder that is removed at the end."""
    with using_tmpdir(), tempfile.TemporaryDirectory(prefix="xyzflow-") as folder:
        yield Path(folder)
