"""The image files under a folder."""

import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .collection import is_junk
from .decoding import Unreadable, is_image_name
from .labels import in_folder_order
from .memo import Stamp, file_stamp
from .tables import is_table_name


class Subfolder(NamedTuple):
    name: str
    count: int  # type: ignore[assignment]
    nested: bool  # all its images lie in folders of its own


class Listing:
    """Every image under a folder, in a fixed order. The names share one buffer, since there may be millions."""

    def __init__(self, root: Path) -> None:
        self.root, self._absolute = root, root.absolute()
        self._names, self._ends = bytearray(), array("q", [0])
        self.tables: list[str] = []
        folders = self._add_files("")
        self.loose = len(self)
        self.subfolders = []
        for name in folders:
            start = len(self)
            inner = self._add_files(name)
            nested = len(self) == start
            self._add_folders(inner, (self._real(""), self._real(name)))
            if len(self) > start:
                self.subfolders.append(Subfolder(name, len(self) - start, nested))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def open(self, name: str) -> BinaryIO:
        """Any other failure may be a disk that has gone away, and must stop the stage rather than thin the data."""
        path = f"{self._absolute}/{name}"  # pathlib would cost more than the stat
        try:
            return open(path, "rb")  # noqa: PTH123
        except PermissionError:
            if is_table_name(name):
                raise
            raise Unreadable("no permission to read it") from None
        except FileNotFoundError:
            if Path(path).is_symlink() and not is_table_name(name):
                raise Unreadable("a link to nothing") from None
            raise

    def stamp(self, names: list[str]) -> Stamp:
        return file_stamp(f"{self._absolute}/{name}" for name in names)

    def tables_above(self) -> list[str]:
        return sorted(f"../{path.name}" for path in (self.root / "..").glob("*") if is_table_name(path.name))

    def _entries(self, folder: str) -> tuple[list[str], list[str]]:
        """Images and tables, then folders."""
        files, folders = [], []
        with os.scandir(self.root / folder) as entries:
            for entry in entries:
                if is_junk(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif (is_image_name(entry.name) or is_table_name(entry.name)) and (
                    entry.is_file() or not Path(entry).exists()
                ):
                    files.append(entry.name)
        return files, folders

    def _real(self, folder: str) -> Path:
        return (self.root / folder).resolve()

    def _add_folders(self, folders: list[str], above: tuple[Path, ...]) -> None:
        for folder in folders:
            if (real := self._real(folder)) not in above:  # a link may lead back up
                self._add_folders(self._add_files(folder), (*above, real))

    def _add_files(self, folder: str) -> list[str]:
        """Returns the folders inside."""
        prefix, (files, folders) = folder and f"{folder}/", self._entries(folder)
        files.sort()
        for name in files:
            if is_image_name(name):
                self._names += os.fsencode(prefix + name)
                self._ends.append(len(self._names))
            else:
                self.tables.append(prefix + name)
        return [prefix + name for name in in_folder_order(folders)]
