"""Temporary folders. The system's disk is often far smaller than the work directory's."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import StorageError


def is_full_disk(error: BaseException) -> bool:
    """By its text, since safetensors, torch and shutil each wrap the system's error in their own."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def scratch() -> Iterator[Path]:
    """A new folder that is removed at the end."""
    try:
        with tempfile.TemporaryDirectory(prefix="xyzflow-") as folder:
            yield Path(folder)
    except Exception as error:
        elsewhere = isinstance(error, StorageError) and tempfile.gettempdir() not in str(error)
        if elsewhere or not is_full_disk(error):
            raise
        raise StorageError(
            f"The temporary folder {tempfile.gettempdir()} is full. Free some space there, or set TMPDIR to a folder "
            "on a larger disk, and run the same command again: finished work is kept."
        ) from error
