"""Where a model's files lie: a folder, or a repository on the Hugging Face hub."""

import difflib
import json
import os
import re
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import ModelError

Source = str | os.PathLike[str]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".bin", ".ckpt", ".json", ".pt", ".pth", ".py", ".safetensors"}


class Repository(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def has(self, file: str) -> bool: ...

    @abstractmethod
    def names(self, prefix: str) -> list[str]:
        """The names of the files directly under `prefix`, such as "vae/", or "" for the top."""

    @abstractmethod
    def path(self, file: str) -> Path:
        """The local path of a file, downloaded if need be. Files keep their places relative to each other."""

    def json(self, file: str) -> dict[str, Any]:
        if not self.has(file):
            raise ModelError(f"{self} is incomplete: it has no {file}. Copy or download it again.")
        path = self.path(file)
        try:
            return {**json.loads(path.read_bytes())}
        except (OSError, ValueError, TypeError) as error:
            raise ModelError(f"{path} is damaged ({error}). Copy or download it again.") from error


class FolderRepository(Repository):
    """A folder on disk: a user's own, or the hub's cache of a model when the hub is out of reach."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self._folder = folder

    def has(self, file: str) -> bool:
        return os.path.isfile(self.path(file))  # noqa: PTH113  (Path.is_file raises in an unreadable folder)

    def names(self, prefix: str) -> list[str]:
        return [path.name for path in self.path(prefix).glob("*") if path.is_file()]

    def path(self, file: str) -> Path:
        return self._folder / file


class LocalRepository(FolderRepository):
    def __init__(self, name: str) -> None:
        super().__init__(name, Path(name))


class HubRepository(Repository):
    """Downloads a file when it is first asked for. Every file comes from the same commit."""

    def __init__(self, name: str, files: set[str]) -> None:
        super().__init__(name)
        self._files = files
        self._commit: str | None = None

    def has(self, file: str) -> bool:
        return file in self._files

    def names(self, prefix: str) -> list[str]:
        return [name for file in self._files if file == prefix + (name := file.rpartition("/")[2])]

    def path(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            # The first download asks for the main branch, so that the cache learns its commit for offline use.
            path = Path(hf_hub_download(self.name, file, revision=self._commit))
        except Exception as error:  # the errors of its HTTP library share no base with its own
            raise ModelError(f"Could not download {file} of {self} ({_brief(error)}). Try again.") from error
        self._commit = path.parents[file.count("/")].name
        return path


def open_repository(source: Source) -> Repository:
    """A folder that exists wins over a hub name, unless that is written `hf://owner/name`."""
    text = os.fspath(source)
    if _HUB_NAME.fullmatch(name := text.removeprefix("hf://")) and name != text:
        return _from_hub(name)
    if "://" in text:
        raise ModelError("A model cannot be read from a URL here. Give a local folder, or a hub name: owner/name.")
    if not text.strip():
        raise ModelError("The model's name is empty. Give a local folder, or a hub name: owner/name.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111  (Path.expanduser raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112
        return LocalRepository(str(path))
    if os.path.exists(path):  # noqa: PTH110
        raise ModelError(f"{path} is a file, not a model's folder. {_advice_on_file(path)}")
    hub_like = isinstance(source, str) and _HUB_NAME.fullmatch(text) and path.suffix.lower() not in _FILE_SUFFIXES
    if hub_like and not path.parent.is_dir():
        return _from_hub(text)
    raise ModelError(
        f"There is no folder {path}. {_nearest(path)}" + (f" For the hub, write hf://{text}." if hub_like else "")
    )


@cache
def _from_hub(name: str) -> Repository:
    from huggingface_hub import HfApi, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

    try:
        files = HfApi().model_info(name, timeout=20).siblings or ()
        return HubRepository(name, {file.rfilename for file in files})
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise ModelError(
            f"{name} is neither a folder nor a model that you can read on the hub. "
            "Check its spelling; for a private or gated model, run `hf auth login`."
        ) from error
    except Exception as error:  # offline, by choice or not
        for file in "model.json", "model_index.json", "config.json", "unet/config.json", "transformer/config.json":
            if isinstance(cached := try_to_load_from_cache(name, file), str):
                return FolderRepository(f"{name} (offline, as cached)", Path(cached).parents[file.count("/")])
        raise ModelError(
            f"{name} is not a folder, and the hub did not give it ({_brief(error)}). "
            "Check its spelling and your connection, or give a local copy's folder."
        ) from error


def _advice_on_file(path: Path) -> str:
    if path.suffix.lower() in (".pth", ".pt", ".ckpt"):
        return "If it is xAR's or KL-16's, convert it first: xyzflow import-xar XAR.pth OUT --vae KL16.ckpt"
    return f"Give the folder, such as {path.parent}."


def _nearest(path: Path) -> str:
    missing = next((part for part in [path, *path.parents] if os.path.isdir(part.parent)), path)  # noqa: PTH112
    names = next(os.walk(missing.parent), ("", [], []))[1]
    if close := difflib.get_close_matches(missing.name, names, n=1):
        return f"Did you mean {missing.with_name(close[0]) / path.relative_to(missing)}?"
    return "`xyzflow status WORKDIR` lists the finished models, and `xyzflow import-xar` makes one from xAR's."


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0].removesuffix(": None.") or type(error).__name__
