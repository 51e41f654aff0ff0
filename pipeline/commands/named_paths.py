"""The places that a config's values point to. Any text may be a path, so no key is singled out."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...storage.disk import explained
from ...storage.folder import Folder


class NamedPaths:
    def __init__(self, values: object, workdir: Folder) -> None:
        """`values` holds the texts, in lists and dicts of any depth."""
        texts = set(_texts(values))
        self._text = "\n".join(texts)
        self._paths = {path for text in texts for path in _paths(text)}
        if workdir.is_local:  # a folder that merely holds the work directory, such as the home, names nothing in it
            self._paths -= set(_real(workdir.path).parents)
        self._paths |= {target for path in self._paths for target in _links_in(path)}
        self._holding = {parent for path in self._paths for parent in path.parents}

    def mention(self, word: str) -> bool:
        """Whether any text contains `word`. That finds an artifact's key in a URL, or under another mount point."""
        return word in self._text

    def reach(self, folder: Folder) -> bool:
        """Whether a named path is this folder, lies in it or holds it, once links are followed."""
        if not folder.is_local:
            return False
        place = _real(folder.path)
        return place in self._holding or not self._paths.isdisjoint([place, *place.parents])


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _paths(text: str) -> Iterator[Path]:
    """What exists of the paths that a text can mean: itself, `file.py:function`, a list, or a pattern."""
    text = text.replace("file://", "")
    for part in {text, *re.split(r"[:,]", re.sub(r"\{.*?\}", "*", text))} - {""}:
        if "\0" not in part:
            part = os.path.expanduser(os.path.expandvars(part))  # noqa: PTH111  (Path's raises for an unknown user)
            yield from map(_real, {*glob.glob(glob.escape(part)), *glob.glob(part)})  # noqa: PTH207


def _links_in(folder: Path) -> Iterator[Path]:
    """Where the links in a folder lead, at any depth. One that cannot be listed is of no use to a stage either."""
    entries = []
    with explained("list", folder), suppress(NotADirectoryError, FileNotFoundError, PermissionError):
        entries = [entry for entry in os.scandir(folder) if not entry.is_file(follow_symlinks=False)]
    for entry in entries:
        yield from [_real(entry.path)] if entry.is_symlink() else _links_in(Path(entry.path))


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
