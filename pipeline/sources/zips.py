"""A zip, read in place as the folder that it would unpack to."""

import hashlib
import io
import lzma
import zipfile
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import PipelineError
from .collection import is_junk
from .decoding import is_image_name
from .listing import Listing
from .memo import Stamp, file_stamp
from .tables import is_table_name
from .tars import MAX_MEMBER_BYTES

_UTF_8 = 0x800


class ZipListing(Listing):
    def __init__(self, archive: Path, inner: Path) -> None:
        self._archive = archive.absolute()
        try:
            self._zip = zipfile.ZipFile(archive)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise self._damaged(error) from None
        self._members: dict[str, dict[str, zipfile.ZipInfo]] = defaultdict(dict)  # by folder, then by name
        self._inner: dict[str, set[str]] = defaultdict(set)
        for member in self._zip.infolist():
            *folders, name = (part for part in _name(member).split("/") if part != ".")
            if (is_image_name(name) or is_table_name(name)) and not any(map(is_junk, [*folders, name])):
                folders = list(filter(None, folders))
                self._members["/".join(folders)][name] = member
                for depth, folder in enumerate(folders):
                    self._inner["/".join(folders[:depth])].add(folder)
        self._top = list(inner.parts)
        while len(below := self._inner[self._folder("")]) == 1 and not self._members[self._folder("")]:
            self._top += below  # zipping a folder wraps everything in its name
        super().__init__(archive.joinpath(*self._top))

    def open(self, name: str) -> BinaryIO:
        folder, _, file = name.rpartition("/")
        member = self._members[self._folder(folder)][file]
        if member.file_size > MAX_MEMBER_BYTES:
            raise PipelineError(f"{self.root}/{name} is over the limit of 1 GiB. Leave it out.")
        if member.flag_bits & 1:
            raise PipelineError(f"{self._archive} needs a password. Unpack it, and give the folder.")
        try:
            return io.BytesIO(self._zip.read(member))
        except NotImplementedError as error:
            raise PipelineError(f"Cannot read {self._archive}: {error}. Unpack it, and give the folder.") from None
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError) as error:
            raise self._damaged(error) from None

    def stamp(self, names: list[str]) -> Stamp:
        key, changed = file_stamp([str(self._archive)])
        return Stamp(key + hashlib.sha256(ascii([self._top, names]).encode()).digest(), changed)

    def tables_above(self) -> list[str]:
        return sorted(f"../{name}" for name in self._members[self._folder("..")] if self._top and is_table_name(name))

    def _entries(self, folder: str) -> tuple[list[str], list[str]]:
        return list(self._members[self._folder(folder)]), list(self._inner[self._folder(folder)])

    def _real(self, folder: str) -> Path:
        return Path(folder)

    def _folder(self, folder: str) -> str:
        return "/".join(self._top[:-1] if folder == ".." else filter(None, [*self._top, folder]))

    def _damaged(self, error: Exception) -> PipelineError:
        return PipelineError(f"{self._archive} is cut short, damaged or no zip: {error}. Download or pack it again.")


def _name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and some Windows programs write backslashes."""
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & _UTF_8:
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name
