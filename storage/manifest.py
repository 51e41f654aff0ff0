"""An artifact's settings, progress and checksums. It holds no absolute path, so a work directory can move."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from .documents import damaged, read_document, write_document
from .folder import Folder

MANIFEST = "manifest.json"


@dataclass
class Manifest:
    stage: str
    settings: dict[str, Any]
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))
    complete: bool = False
    done: int = 0
    total: int = 0
    error: str | None = None
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # name: {"sha256", "bytes"}
    digest: str | None = None  # stands for the content in the keys of later stages
    info: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Folder) -> Manifest | None:
        content = read_document(folder, MANIFEST)
        try:
            return None if content is None else cls(**content)
        except TypeError:
            raise damaged(folder, MANIFEST, "is not a manifest") from None

    def write(self, folder: Folder) -> None:
        write_document(folder, MANIFEST, asdict(self))
