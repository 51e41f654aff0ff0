"""Image files: a folder for each class, as ImageNet has, or no classes."""

import hashlib
import io
import os
import unicodedata
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from ..errors import PipelineError
from .collection import SPLITS, Collection, is_junk
from .decoding import Unreadable, decode, is_image_name
from .memo import Findings, remembered, scanned

_FILES_A_MEMO = 1024


class Subfolder(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    nested: bool  # all its images lie in folders of its own


class Listing:
    """Every image under a folder, in a fixed order. The names share one buffer, since there may be millions."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names, self._ends = bytearray(), array("q", [0])
        folders = self._add_files("")
        self.loose = len(self)
        self.subfolders = []
        for name in folders:
            start = len(self)
            inner = self._add_files(name)
            nested = len(self) == start
            self._add_folders(inner, (root.resolve(), (root / name).resolve()))
            if len(self) > start:
                self.subfolders.append(Subfolder(name, len(self) - start, nested))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))

    def _add_folders(self, folders: list[str], above: tuple[Path, ...]) -> None:
        for folder in folders:
            if (real := (self.root / folder).resolve()) not in above:  # a link may lead back up
                self._add_folders(self._add_files(folder), (*above, real))

    def _add_files(self, folder: str) -> list[str]:
        """Returns the folders inside."""
        prefix, files, folders = folder and f"{folder}/", [], []
        with os.scandir(self.root / folder) as entries:
            for entry in entries:
                if is_junk(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif is_image_name(entry.name) and (entry.is_file() or not Path(entry).exists()):
                    files.append(entry.name)
        files.sort()
        for name in files:
            self._names += os.fsencode(prefix + name)
            self._ends.append(len(self._names))
        numbers = all(name.isdecimal() for name in folders)
        return [prefix + name for name in sorted(folders, key=lambda name: (int(name) if numbers else 0, name))]


class ImageFolder(Collection):
    numbered = False

    def __init__(self, listing: Listing, labelled: bool) -> None:
        self._listing, self._root = listing, listing.root.absolute()
        subfolders = listing.subfolders
        _check_level(listing, labelled)
        if labelled and subfolders:
            self.names = tuple(unicodedata.normalize("NFC", folder.name) for folder in subfolders)
            self.labels = np.repeat(np.arange(len(subfolders), dtype=np.int32), [it.count for it in subfolders])
        else:
            self.names, self.labels = None, np.zeros(len(listing), np.int32)

    def digest(self) -> str:
        parts = scanned(self._digest, -(-len(self._listing) // _FILES_A_MEMO))
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def image(self, index: int) -> Image:
        with _opened(self._path(index)) as file:
            return decode(file)

    def item_name(self, index: int) -> str:
        return self._listing[index]

    def _path(self, index: int) -> str:
        return f"{self._root}/{self._listing[index]}"  # pathlib would cost more than the stat

    def _digest(self, part: int) -> bytes:
        paths = [self._path(index) for index in range(len(self._listing))[part * _FILES_A_MEMO :][:_FILES_A_MEMO]]

        def read() -> Findings:
            return {"digest": np.frombuffer(hashlib.sha256(b"".join(_file_digests(paths))).digest(), np.uint8)}

        return remembered("images", paths, read)["digest"].tobytes()


def _file_digests(paths: list[str]) -> Iterator[bytes]:
    for path in paths:
        digest = hashlib.sha256()
        try:
            with _opened(path) as file:
                while block := file.read(2**18):
                    digest.update(block)
        except Unreadable:
            digest = hashlib.sha256()  # as an empty file
        yield digest.digest()


def _opened(path: str) -> io.BufferedReader:
    """Any other failure may be a disk that has gone away, and must stop the stage rather than thin the data."""
    try:
        return open(path, "rb")  # noqa: PTH123
    except PermissionError:
        raise Unreadable("no permission to read it") from None
    except FileNotFoundError:
        if Path(path).is_symlink():
            raise Unreadable("a link to nothing") from None
        raise


def _check_level(listing: Listing, labelled: bool) -> None:
    root, subfolders = listing.root, listing.subfolders
    splits = [folder for folder in subfolders if folder.name.lower() in SPLITS]
    # A class may be called "train", but then it has no "val" beside it, and holds images as its neighbours do.
    unlike_the_rest = any(it.nested for it in splits) and not all(it.nested for it in subfolders)
    if splits and (len(splits) > 1 or len(subfolders) == 1 or unlike_the_rest):
        right = next((it for it in splits if it.name.lower().startswith("train")), splits[0])
        raise PipelineError(
            f"{root} is one level too high: it holds {', '.join(it.name + '/' for it in splits)}, "
            f"which are parts of a data set and not classes. Give {root / right.name} instead."
        )
    if not labelled:
        return
    if len(subfolders) == 1 and subfolders[0].nested:
        raise PipelineError(f"{root} is one level too high. Give {root / subfolders[0].name} instead.")
    if listing.loose and subfolders:
        raise PipelineError(
            f"{root} holds class folders, such as {subfolders[0].name}/, and also images outside them, such as "
            f"{listing[0]}. Move those into a class, or set data.labelled=false to use all images without classes."
        )
