"""What a stage has recorded and MLflow has not yet taken: files in the work directory, each a batch of events."""

import logging
import re
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from ...storage.artifacts import Artifact, Workdir
from ...storage.documents import read_document, write_document
from ...storage.errors import DamageError, StorageError
from ...storage.folder import Folder
from ...storage.leases import Lease
from .places import OUTBOX, USUAL, experiment_name, records_folder, server, state_folder

log = logging.getLogger(__name__)

IDENTITY = "mlflow.xyzflow.artifact"  # a run's tag. The UI hides those that begin with `mlflow.`
RUN, EXPERIMENT_ID, STATUS = "mlflow_run", "mlflow_experiment", "mlflow_status"  # in a manifest's info
MERGED = 100  # batches of metrics that become one, where batches are kept

_BATCH = re.compile(r"\d{20}-[\w-]+\.json")
_EMBEDDED, _METRICS = "-embedded", "-metrics"  # in a batch's name: no server is waiting for it; it holds nothing else

Event = dict[str, Any]


def identity(artifact: Artifact) -> str:
    """An id for the artifact that survives a move, and differs from that of an equal artifact made elsewhere."""
    manifest = artifact.manifest()
    return f"{artifact.stage}/{artifact.key}/{manifest.created if manifest else ''}"


class Outbox:
    def __init__(self, workdir: Workdir, artifact: Artifact, embedded: bool) -> None:
        self.workdir, self.artifact, self.embedded = workdir, artifact, embedded
        self._name = f"{artifact.stage}-{artifact.key}"
        self._events: list[Event] = []
        self._flushing = threading.Lock()
        self._failing = False

    @staticmethod
    def of(workdir: Workdir, artifact: Artifact, embedded: bool | None = None) -> "Outbox":
        """The artifact's outbox. It is for the embedded store if no server is set, unless `embedded` says otherwise."""
        embedded = not server() if embedded is None else embedded
        return (KeptOutbox if embedded and not workdir.folder.is_local else Outbox)(workdir, artifact, embedded)

    @property
    def _folder(self) -> Folder:
        return records_folder(self.workdir) / OUTBOX / self._name

    def add(self, kind: str, **content: Any) -> None:
        """The event stays in memory until the next `flush`."""
        self._events.append({"kind": kind, "time": time.time_ns() // 1_000_000, **content})

    def flush(self) -> None:
        """Writes the events in memory as one batch."""
        with self._flushing:
            events = self._events[:]
            if not events:
                return
            marks = _EMBEDDED * self.embedded + _METRICS * all(event["kind"] == "metrics" for event in events)
            try:
                self._write(f"{time.time_ns():020d}", marks, events, experiment_name())
            except StorageError as error:
                if not self._failing:
                    log.warning("The latest metrics are not saved yet. %s", error)
                self._failing = True
            else:
                del self._events[: len(events)]
                self._failing = False

    def batches(self) -> list[str]:
        """The batches still to be sent, oldest first."""
        return list(filter(_BATCH.fullmatch, self._folder.list()))

    def read(self, batch: str) -> list[Event]:
        return self._document(batch).get("events", [])

    def experiment(self, batch: str) -> str:
        """The experiment that the process which wrote this batch asked for."""
        return self._document(batch).get("experiment") or experiment_name()

    def mark_sent(self, batch: str) -> None:
        self._folder.remove(batch)

    def discard(self) -> None:
        for batch in filter(_BATCH.fullmatch, self._folder.list()):
            self._folder.remove(batch)

    def lease(self) -> Lease:
        """Held while sending, so that workers who share an artifact make one run and send nothing twice."""
        return Lease(self._folder, "sender")

    def _write(self, moment: str, marks: str, events: list[Event], experiment: str) -> str:
        batch = f"{moment}-{secrets.token_hex(4)}{marks}.json"
        write_document(self._folder, batch, {"events": events, "experiment": experiment})
        return batch

    def _document(self, batch: str) -> dict[str, Any]:
        try:
            return read_document(self._folder, batch) or {}
        except DamageError:
            log.warning("%s is damaged, so MLflow will lack what it held.", self._folder / batch)
            return {}


class KeptOutbox(Outbox):
    """The outbox of a work directory behind a URL, where each machine has its own embedded store and may vanish
    with it. Sent batches are kept for the next machine, and each store notes which ones it has received."""

    @property
    def _sent(self) -> Folder:
        return Folder(state_folder(self.workdir) / USUAL / "sent" / self._name)

    def batches(self) -> list[str]:
        return sorted({*super().batches()} - {*self._sent.list()})

    def mark_sent(self, batch: str) -> None:
        self._sent.write(batch, b"")
        small = [name for name in self._sent.list() if _METRICS in name] if _METRICS in batch else []
        if len(small) >= MERGED:
            if events := [event for name in small for event in self.read(name)]:
                self._sent.write(self._write(small[0][:20], _EMBEDDED, events, self.experiment(batch)), b"")
            for name in small:
                self._folder.remove(name)
                self._sent.remove(name)


def waiting(workdir: Workdir) -> list[Outbox]:
    """Every outbox with batches for the embedded store, oldest first. Those that a server has yet to get are left."""
    found = {}
    for name in (records_folder(workdir) / OUTBOX).list():
        stage, _, key = name.rpartition("-")
        if not stage:
            continue
        artifact = Artifact(workdir.folder, stage, key, {})
        outbox = Outbox.of(workdir, artifact, embedded=True)
        if (batches := outbox.batches()) and all(_EMBEDDED in batch for batch in batches):
            with suppress(DamageError):
                if manifest := artifact.manifest():
                    artifact.settings = manifest.settings
                    found[batches[0]] = outbox
    return [found[batch] for batch in sorted(found)]
