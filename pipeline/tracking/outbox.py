"""What a stage has recorded and MLflow has not yet taken: letters in the work directory, each a list of events."""

import logging
import re
import secrets
import threading
import time
from typing import Any

from ...storage.artifacts import Artifact, Workdir
from ...storage.documents import read_document, write_document
from ...storage.errors import DamageError, StorageError
from ...storage.folder import Folder
from ...storage.leases import Lease
from .places import OUTBOX, records_folder

log = logging.getLogger(__name__)

IDENTITY = "mlflow.xyzflow.artifact"  # a run's tag. The UI hides those that begin with `mlflow.`
RUN, STATUS = "mlflow_run", "mlflow_status"  # in a manifest's info

Event = dict[str, Any]


def identity(artifact: Artifact) -> str:
    """Names an artifact wherever its work directory moves, and apart from an equal one made elsewhere."""
    manifest = artifact.manifest()
    return f"{artifact.stage}/{artifact.key}/{manifest.created if manifest else ''}"


class Outbox:
    def __init__(self, workdir: Workdir, artifact: Artifact) -> None:
        self.workdir, self.artifact = workdir, artifact
        self._events: list[Event] = []
        self._posting = threading.Lock()

    @property
    def _folder(self) -> Folder:
        return records_folder(self.workdir) / OUTBOX / f"{self.artifact.stage}-{self.artifact.key}"

    def add(self, kind: str, **content: Any) -> None:
        """In memory until the next `post`."""
        self._events.append({"kind": kind, "time": time.time_ns() // 1_000_000, **content})

    def post(self) -> None:
        with self._posting:
            events = self._events[:]
            if not events:
                return
            try:
                write_document(self._folder, f"{time.time_ns():020d}-{secrets.token_hex(4)}.json", {"events": events})
            except StorageError as error:
                log.warning("The latest metrics are not saved yet. %s", error)
            else:
                del self._events[: len(events)]

    def letters(self) -> list[str]:
        """Oldest first."""
        return [name for name in self._folder.list() if name.endswith(".json")]

    def read(self, letter: str) -> list[Event]:
        try:
            return (read_document(self._folder, letter) or {"events": []})["events"]
        except DamageError:
            log.warning("%s is damaged, so MLflow will lack what it held.", self._folder / letter)
            return []

    def remove(self, letter: str) -> None:
        self._folder.remove(letter)

    def discard(self) -> None:
        for name in self._folder.list():
            if re.fullmatch(r"\d{20}-[\w-]+\.json", name):
                self.remove(name)

    def lease(self) -> Lease:
        """Held while sending, so that workers who share an artifact make one run and send nothing twice."""
        return Lease(self._folder, "courier")
