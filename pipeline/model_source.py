"""A MODEL as users name it: a folder, a hub name, or a URL into a work directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..models.errors import ModelError
from ..models.files.model_folder import DESCRIPTION, LAYOUTS
from ..models.files.repository import Source
from ..models.model import Model
from ..models.teachers.opening import PIPELINE
from ..storage.artifacts import Workdir
from ..storage.folder import Folder
from ..storage.manifest import Manifest
from ..storage.remote import is_url


def _in_a_store(source: str) -> bool:
    """Whether it is a URL other than the hub's, which `Model.load` reads itself."""
    return is_url(source) and not source.startswith("hf://")


@contextmanager
def reachable(source: Source) -> Iterator[Source]:
    """Something that `Model.load` takes. Behind a URL, that is a temporary copy."""
    if not _in_a_store(os.fspath(source)):
        yield source
        return
    folder = Folder(source)
    described = any(folder.exists(layout.description) for layout in LAYOUTS)
    if not (
        described or ((manifest := Manifest.read(folder)) and PIPELINE in manifest.info)
    ):  # it may be a whole store
        raise ModelError(f"{folder} is not a model: it has no {DESCRIPTION}. `xyzflow status WORKDIR` lists models.")
    with folder.local() as path:
        yield path


def require_images(model: Model, source: Source) -> None:
    if model.autoencoder is None and model.grid.channels not in (1, 3):
        raise ModelError(
            f"{source} makes latents of {model.grid.channels} channels and has no autoencoder to turn them into "
            "images. Give its teacher one (for xAR, `xyzflow import-xar --vae`), or call `sample_latents` in Python."
        )


def finished_stage(source: str) -> tuple[Folder, Manifest] | None:
    """Where the model is the output of a stage, its folder and manifest."""
    local = Path(source).expanduser()
    if not (_in_a_store(source) or local.is_dir()):
        return None
    folder = Folder(source if _in_a_store(source) else local.resolve())
    manifest = Manifest.read(folder)
    return (folder, manifest) if manifest is not None and manifest.complete else None


def workdir_of(folder: Folder, manifest: Manifest) -> Workdir | None:
    """None for a copy, away from its work directory."""
    location = str(folder).removesuffix(f"/{manifest.stage}/{folder.name}")
    return None if location == str(folder) else Workdir(location)
