"""The JSON files that describe stored work. Each carries the format's version and a checksum of itself."""

import hashlib
import json
import re
import shlex
from typing import Any

from .errors import DamageError, MissingError, NewerFormatError
from .folder import Folder

VERSION = 1
KEY_LENGTH = 12


def content_hash(value: Any) -> str:
    """SHA-256 of canonical JSON: the order of keys, and tuple against list, make no difference."""
    plain = json.loads(json.dumps(value))  # keys become text before they are sorted
    return hashlib.sha256(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def damaged(folder: Folder, name: str, problem: str) -> DamageError:
    inside = re.fullmatch(rf"(.*)/[^/]+/[0-9a-f]{{{KEY_LENGTH}}}(/.*)?", str(folder))
    workdir = shlex.quote(inside[1]) if inside else "DIR"
    return DamageError(
        f"{folder / name} {problem}. Run `xyzflow verify {workdir} --repair`, then the stage that made it: "
        "only the damaged piece is made again."
    )


def write_document(folder: Folder, name: str, content: dict[str, Any]) -> None:
    folder.write_json(name, {"version": VERSION, **content, "checksum": content_hash(content)})


def parse_document(folder: Folder, name: str, data: bytes) -> dict[str, Any]:
    try:
        content = json.loads(data)
        version, checksum = content.pop("version"), content.pop("checksum", None)
        newer = version > VERSION
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(folder, name, "is unreadable") from None
    if newer:
        raise NewerFormatError(
            f"{folder / name} has format version {version}, and this XYZFlow reads up to {VERSION}. Upgrade XYZFlow."
        )
    if version != VERSION or checksum != content_hash(content):
        raise damaged(folder, name, "fails its checksum")
    return content


def read_document(folder: Folder, name: str) -> dict[str, Any] | None:
    try:
        return parse_document(folder, name, folder.read(name))
    except MissingError:
        return None
