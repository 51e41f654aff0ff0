"""WebDataset shards. They are indexed once and then read in place, in any order. Nothing in them is unpickled."""

import hashlib
import io
import json
import tarfile
from array import array
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL.Image import Image

from ...models.labels import numbered
from ..errors import PipelineError
from .collection import MAX_CLASSES, Collection, is_junk
from .decoding import decode, is_image_name
from .memo import Findings, remembered, scanned

MAX_MEMBER_BYTES = 2**30
_LABEL_KEYS = ("label", "cls", "class")
_NO_LABEL = -1  # also what published test sets hold


class Tars(Collection):
    def __init__(self, paths: list[Path], labelled: bool) -> None:
        self._paths = [path.absolute() for path in paths]

        def index(tar: int) -> Findings:
            path = self._paths[tar]
            return remembered(f"tar {labelled}", [str(path)], lambda: _index(path, labelled))

        indexes = scanned(index, len(paths))
        self._digest = hashlib.sha256(b"".join(index["digest"].tobytes() for index in indexes)).hexdigest()
        self._ends = np.cumsum([len(index["samples"]) for index in indexes])
        samples = np.concatenate([index["samples"] for index in indexes])
        self._places, labels = samples[:, :3], samples[:, 3]
        if not len(labels):
            raise PipelineError(f"{paths[0]} holds no images. A sample needs a member such as KEY.jpg or KEY.png.")
        self.labels = labels.clip(0).astype(np.int32)
        self.names = numbered(int(labels.max()) + 1) or None
        if self.names and labels.min() == _NO_LABEL:
            raise PipelineError(
                f"{self.item_name(int(labels.argmin()))} has no label, though other samples have. "
                "Give each a KEY.cls, or set data.labelled=false."
            )

    def digest(self) -> str:
        return self._digest

    def image(self, index: int) -> Image:
        path, (_, start, size) = self._path(index), self._places[index]
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(size)
        if len(content) < size:
            raise _damaged(path, "it ends early")
        return decode(io.BytesIO(content))

    def item_name(self, index: int) -> str:
        with self._path(index).open("rb") as file:
            file.seek(self._places[index, 0])
            return f"{self._path(index).name}/{next(_members(file)).name}"

    def _path(self, index: int) -> Path:
        return self._paths[np.searchsorted(self._ends, index, side="right")]


def _index(path: Path, labelled: bool) -> Findings:
    """For each sample: where its image's header and content start, the content's size, and the label."""
    samples, digest = array("q"), hashlib.sha256()
    with path.open("rb") as file, path.open("rb") as contents:

        def read(member: tarfile.TarInfo) -> bytes:
            if member.size > MAX_MEMBER_BYTES:
                raise PipelineError(f"{path}/{member.name} is over the limit of 1 GiB. Leave it out.")
            contents.seek(member.offset_data)
            return contents.read(member.size)

        try:
            for key, group in groupby(_members(file), key=lambda member: _key_and_extension(member)[0]):
                members = [(_key_and_extension(member)[1], member) for member in group]
                images = [member for _, member in members if is_image_name(member.name)]
                plain = [member for extension, member in members if member in images and "." not in extension]
                texts = {kind: read(member) for kind, member in members if labelled and kind in ("cls", "json")}
                label = _label(texts, f"{path}/{key}")
                if not images and label == _NO_LABEL:
                    continue
                if len(plain or images) != 1:
                    raise PipelineError(
                        f"{path}: the sample {key} has {len(images)} images. It needs one, next to its label, and "
                        "its key ends at the first dot. `tar --sort=name` keeps a sample's members together."
                    )
                (image,) = plain or images
                samples.extend((image.offset, image.offset_data, image.size, label))
                digest.update(hashlib.sha256(read(image)).digest())
        except tarfile.TarError as error:
            raise _damaged(path, str(error)) from None
    return {"samples": np.array(samples, np.int64).reshape(-1, 4), "digest": np.frombuffer(digest.digest(), np.uint8)}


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
            value = str(record[keys[0]] if keys else _NO_LABEL)
        if _NO_LABEL <= int(value) < MAX_CLASSES:
            return int(value)
    except (ValueError, RecursionError):
        pass
    raise PipelineError(
        f"The label of {sample} is not a whole number from 0 to {MAX_CLASSES - 1:,}. "
        "Put its number in KEY.cls, or set data.labelled=false."
    )


def _damaged(path: Path, problem: str) -> PipelineError:
    return PipelineError(f"{path} is cut short, damaged or no plain tar: {problem}. Download or pack it again.")
