"""One tar: WebDataset samples, or an archive of a folder of images. Nothing in it is unpickled."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import shutil
import tarfile
import zlib
from array import array
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import PipelineError
from .collection import MAX_CLASSES, SPLITS, is_junk
from .decoding import is_image_name
from .index import Index
from .labels import NO_LABEL, OR_UNLABELLED, Labels, are_buckets, as_text, encoded, wordnet_ids
from .tables import is_table_name, listed_labels

MAX_MEMBER_BYTES = 2**30
_LABEL_KEYS = ("label", "cls", "class")


def _zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(str(path), "zstd")


# tarfile's own streaming, which webdataset uses, checks no checksum and takes a cut between members for the end.
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9]1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\\(\xb5/\xfd": _zstd,
}


def is_compressed(path: Path) -> bool:
    """By content: browsers and servers unpack files without renaming them."""
    return _decompressor(path) is not None


def decompress(path: Path, copy: Path, name: str) -> None:
    opened = _decompressor(path)
    assert opened is not None
    try:
        with opened(path) as file, copy.open("wb") as out:
            shutil.copyfileobj(file, out, 2**20)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise  # the machine's fault, not the file's
        raise damaged(name, str(error)) from None


def index_tar(path: Path, name: str, labelled: bool, column: str | None, alone: bool) -> Index:
    """`alone` says that the tar is a whole data set, and so may be an archive of class folders."""
    places, digest = array("q"), hashlib.sha256()
    names, texts, tables, bare = [], [], dict[str, tarfile.TarInfo](), True
    with path.open("rb") as file, path.open("rb") as contents:

        def read(member: tarfile.TarInfo) -> bytes:
            if member.size > MAX_MEMBER_BYTES:
                raise PipelineError(f"{name}/{member.name} is over the limit of 1 GiB. Leave it out.")
            contents.seek(member.offset_data)
            return contents.read(member.size)

        try:
            for key, group in groupby(_members(file), key=lambda member: _key_and_extension(member)[0]):
                members = [(_key_and_extension(member)[1], member) for member in group]
                tables |= {member.name: member for _, member in members if is_table_name(member.name)}
                images = [member for _, member in members if is_image_name(member.name)]
                plain = [member for extension, member in members if member in images and "." not in extension]
                sides = {kind: read(member) for kind, member in members if labelled and kind in ("cls", "json")}
                label = _label(sides, f"{name}/{key}")
                if not images and label == NO_LABEL:
                    continue
                if len(plain or images) != 1:
                    raise PipelineError(
                        f"{name}: the sample {key} has {len(images)} images. It needs one, next to its label, and "
                        "its key ends at the first dot. `tar --sort=name` keeps a sample's members together."
                    )
                (image,) = plain or images
                places.extend((image.offset, image.offset_data, image.size))
                digest.update(hashlib.sha256(read(image)).digest())
                names.append(image.name)
                texts.append(as_text(label))
                bare = bare and len(members) == 1
        except tarfile.TarError as error:
            raise damaged(name, str(error)) from None
        index = Index(np.array(places, np.int64).reshape(-1, 3), digest.digest(), encoded(texts))
        if not labelled or not names or (index.labels.values and column is None):
            return index
        labels = listed_labels(names, tables, lambda table: io.BytesIO(read(tables[table])), name, column)
    if labels is not None:
        return index._replace(labels=labels)
    if alone and bare and (folders := _class_folders(names, name)):
        return index._replace(labels=folders, origin="folders")
    return index._replace(labels=wordnet_ids(names), origin="file names")


def member_name(path: Path, header: int) -> str:
    with path.open("rb") as file:
        file.seek(header)
        return next(_members(file)).name


def damaged(name: str, problem: str) -> PipelineError:
    return PipelineError(f"{name} is cut short, damaged or no tar: {problem}. Download or pack it again.")


def _decompressor(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        start = file.read(16)
    return next((opened for magic, opened in _DECOMPRESSORS.items() if re.match(magic, start)), None)


def _class_folders(images: list[str], name: str) -> Labels | None:
    """The first level at which the paths part, if each image lies in a folder there."""
    start = os.path.commonprefix(images).rfind("/") + 1  # noqa: RUF071
    folders = encoded(image[start:].partition("/")[0] if "/" in image[start:] else "" for image in images)
    if folders.codes.min() == NO_LABEL or len(folders.values) > 0.9 * len(images):
        return None  # a folder for each sample is no class
    if len(SPLITS.intersection(map(str.lower, folders.values))) > 1:
        raise PipelineError(
            f"{name} holds several parts of a data set ({', '.join(sorted(folders.values)[:5])}). Unpack it and give "
            f"the folder of one, {OR_UNLABELLED}"
        )
    return None if are_buckets(folders.values) else folders


def _members(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:") as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            if any(is_junk(part) for part in member.name.split("/") if part not in (".", "..")):
                continue
            if member.islnk() or member.issym():
                raise tarfile.ReadError(f"{member.name} is a link (`tar -h --hard-dereference` stores the files)")
            if member.isfile():
                yield member
        # tarfile takes a cut between members, or a spoilt header, for the end. A whole tar ends in zeros.
        file.seek(tar.offset)
        rest = file.read(2**24)
        if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
            raise tarfile.ReadError("it has no proper end")


def _key_and_extension(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, slash, name = member.name.rpartition("/")
    stem, _, extension = name.partition(".")
    return folder + slash + stem, extension.lower()


def _label(texts: dict[str, bytes], sample: str) -> int:
    try:
        if "cls" in texts:
            value = texts["cls"].decode("utf-8-sig")
        else:
            record = json.loads(texts.get("json", b"{}"))
            keys = [key for key in _LABEL_KEYS if key in record] if isinstance(record, dict) else []
            value = str(record[keys[0]] if keys else NO_LABEL)
        if NO_LABEL <= int(value) < MAX_CLASSES:
            return int(value)
    except (ValueError, RecursionError):
        pass
    raise PipelineError(
        f"The label of {sample} is not a whole number from 0 to {MAX_CLASSES - 1:,}. "
        "Put its number in KEY.cls, or set data.labelled=false."
    )
