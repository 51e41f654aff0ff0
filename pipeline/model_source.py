"""A MODEL as users name it: a folder, a hub name, or a URL into a work directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..models.errors import ModelError
from ..models.model_folder import DESCRIPTION, EXPORTED
from ..models.repository import Source, is_url
from ..storage.folder import Folder


@contextmanager
def reachable(source: Source) -> Iterator[Source]:
    """Something that `Model.load` takes. Behind a URL, that is a temporary copy."""
    if not is_url(os.fspath(source)):
        yield source
        return
    folder = Folder(source)
    if not (folder.exists(DESCRIPTION) or folder.exists(EXPORTED.description)):  # before a whole store is downloaded
        raise ModelError(f"{folder} is not a model: it has no {DESCRIPTION}. `xyzflow status WORKDIR` lists models.")
    with folder.local() as path:
        yield path
