"""Tells what kind of source a name or a path is."""

import glob
import math
import os
import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from ..errors import PipelineError
from .arrays import IDX_IMAGES, digits, fashion_mnist, idx_pair, idx_training_pair
from .collection import SPLITS, Collection, is_junk
from .decoding import is_image_name
from .folders import ImageFolder, Listing
from .tars import Tars

MAX_TARS = 100_000

_NAMED: dict[str, Callable[[], Collection]] = {
    "digits": digits,
    "fashion-mnist": partial(fashion_mnist, "train"),
    "fashion-mnist:test": partial(fashion_mnist, "t10k"),
}
_KINDS = f"Give {', '.join(_NAMED)}, a folder of images, WebDataset tars or an IDX images file."
_PACKED = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".zip")


def find_collection(source: str, labelled: bool) -> Collection:
    if source in _NAMED:
        return _NAMED[source]()
    if re.match(r"pipe:|\w+://", source):
        raise PipelineError(f"{source} is a URL or a command. Copy or mount the images, and give their path.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path, labelled)
    files = [path] if path.exists() else _matches(str(path))
    if len(files) == 1 and IDX_IMAGES.fullmatch(files[0].name):
        return idx_pair(files[0])
    for file in files:
        if not _is_tar(file):
            raise PipelineError(f"Cannot take images from {file}. {_unpack(file) or _KINDS}")
    return Tars(files, labelled)


def _in_folder(folder: Path, labelled: bool) -> Collection:
    files = _files(folder)
    if idx := [file for file in files if IDX_IMAGES.fullmatch(file.name)]:
        return idx_training_pair(idx)
    tars, listing = list(filter(_is_tar, files)), Listing(folder)
    if len(listing) > len(tars):  # tars may lie beside their unpacked images, and a preview beside tars
        return ImageFolder(listing, labelled)
    if tars:
        _check_one_split(tars)
        return Tars(tars, labelled)
    hints = [
        f"Did you mean {inner}?"
        for inner in sorted(folder.iterdir(), key=lambda inner: ("train" not in inner.name, inner))
        if inner.is_dir() and not is_junk(inner.name)
        if any(_is_tar(file) or IDX_IMAGES.fullmatch(file.name) for file in _files(inner))
    ]
    hint = next(filter(None, [*hints, *map(_unpack, files)]), _KINDS)
    raise PipelineError(f"{folder} holds no images. {hint}")


def _matches(pattern: str) -> list[Path]:
    """Every name that the braces spell must match something: a missing shard is not fewer images."""
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    too_many = math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > MAX_TARS
    try:
        names = [] if too_many else list(islice(braceexpand(pattern, escape=False), MAX_TARS + 1))
    except UnbalancedBracesError:
        names = [pattern]
    if too_many or len(names) > MAX_TARS:
        raise PipelineError(f"{pattern} names more than the limit of {MAX_TARS:,} tars.")
    files: list[Path] = []
    for name in names:
        found = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if not found:
            raise PipelineError(f"{name} does not exist. " + (f"{pattern} names it." if names[1:] else _KINDS))
        files += map(Path, found)
    return list(dict.fromkeys(files))


def _check_one_split(tars: list[Path]) -> None:
    splits = {word for tar in tars for word in re.findall(r"[A-Za-z]+", tar.stem) if word.lower() in SPLITS}
    if len({frozenset(splits.intersection(re.findall(r"[A-Za-z]+", tar.stem))) for tar in tars}) > 1:
        split = min(splits, key=lambda word: (not word.lower().startswith("train"), word))
        raise PipelineError(
            f"{tars[0].parent} holds tars of several parts of a data set ({', '.join(sorted(splits))}). "
            f"Give a pattern for one, such as '{tars[0].parent}/*{split}*.tar'."
        )


def _files(folder: Path) -> list[Path]:
    """Those that are not images, of which there may be millions."""
    with os.scandir(folder) as entries:
        others = (entry for entry in entries if not is_junk(entry.name) and not is_image_name(entry.name))
        return sorted(Path(entry) for entry in others if not entry.is_dir())


def _is_tar(path: Path) -> bool:
    return path.suffix.lower() == ".tar"


def _unpack(path: Path) -> str | None:
    packed = path.name.lower().endswith(_PACKED)
    return f"Decompress {path.name} first: images are read in place, in a shuffled order." if packed else None
