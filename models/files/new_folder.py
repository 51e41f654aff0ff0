"""A folder that appears whole or not at all, and never in place of other files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..errors import ModelError


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `out` at the end. An empty `out` may exist."""
    try:
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise ModelError(f"{out} already exists. Name a new folder, or remove that one first.")
        target = out.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as temporary:
            draft = Path(temporary) / "draft"  # unlike its parent, it has the user's usual permissions
            draft.mkdir()
            yield draft
            draft.rename(target)
    except (OSError, SafetensorError) as error:
        raise ModelError(
            f"Could not write {out} ({getattr(error, 'strerror', None) or error}). Check the free space and the "
            f"permissions in {out.absolute().parent}, or name another folder."
        ) from error
