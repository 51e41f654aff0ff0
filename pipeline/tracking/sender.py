"""Sends what is in outboxes to MLflow."""

from __future__ import annotations

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...storage.artifacts import Workdir
from ...storage.errors import StorageError
from ...storage.folder import Folder
from ...storage.scratch import is_full_disk
from .embedded import Embedded, import_mlflow
from .outbox import Outbox, identity, waiting
from .places import experiment_name, server
from .redaction import redacted
from .writer import Writer

if TYPE_CHECKING:
    from .mlflow_run import Run

log = logging.getLogger(__name__)

INTERVAL = 3.0  # seconds between rounds
INTERRUPT_TIMEOUT = 5.0  # seconds to send all that is left, when a command is interrupted


class Sender:
    """Sends outboxes to the server at `uri`, or to the embedded store if that is None."""

    def __init__(self, workdir: Workdir, uri: str | None) -> None:
        self.store, self.uri, self.embedded = Embedded(workdir), uri, not uri
        self.answered = threading.Event()
        self.failing: set[str] = set()  # the folders of artifacts, or "" for the store itself
        self._runs: dict[str, Run] = {}

    def send(self, outbox: Outbox, own: bool = False, wait: bool = False) -> None:
        with self.reporting(str(outbox.artifact.folder)):
            while outbox.batches():
                with outbox.lease() as holder:
                    if holder is None:
                        self._send(outbox, own)
                if holder is None or not wait:
                    return
                time.sleep(0.1)

    def _send(self, outbox: Outbox, own: bool) -> None:
        from .mlflow_run import Run

        name, batches = str(outbox.artifact.folder), outbox.batches()
        if not batches:
            return
        if name not in self._runs or self._runs[name].identity != identity(outbox.artifact):  # deleted and made anew
            experiment = experiment_name() if own else outbox.experiment(batches[0])
            self._runs[name] = Run(str(self.uri), outbox.artifact, experiment)
        run = self._runs[name]
        run.refresh()
        for batch in batches:
            self.answered.set()
            run.take(outbox.read(batch))
            outbox.mark_sent(batch)

    @contextmanager
    def reporting(self, name: str = "") -> Iterator[None]:
        """Turns an error into one warning. The next round is the retry."""
        try:
            yield
        except Exception as error:  # MLflow's stores and their drivers each have their own kinds
            self._runs.pop(name, None)  # what a failed call did is unknown
            if not self.failing:
                place = str(self.store.folder if self.embedded else self.uri)
                reason = self._full_folder(error) or redacted(" ".join(str(error).split()))[:400]
                log.warning(
                    "MLflow at %s takes no records now, so they are kept for later. %s", redacted(place), reason
                )
            self.failing.add(name)
        else:
            self.failing.discard(name)

    def _full_folder(self, error: Exception) -> str | None:
        """MLflow writes a file to the temporary folder and then to the store, and its errors may name neither."""
        store = f"The disk that holds {self.store.folder} is full. Free some space there."
        if self.embedded and "database or disk is full" in str(error):
            return store
        if not (isinstance(error, OSError) and is_full_disk(error)):
            return None
        temporary = tempfile.gettempdir()
        if self.embedded and (Folder(self.store.folder).free_bytes() or 0) <= shutil.disk_usage(temporary).free:
            return store
        return f"The temporary folder {temporary} is full. Free some space there, or set TMPDIR to another."


@contextmanager
def connected(workdir: Workdir) -> Iterator[str]:
    """The tracking URI: the user's, or that of the embedded store, which no other machine writes meanwhile."""
    import_mlflow()
    if uri := server():
        yield uri
        return
    writer = Writer(store := Embedded(workdir))
    if rival := writer.acquire():
        raise StorageError(f"The MLflow store in {store.folder} is in use by {rival}.")
    try:
        yield store.open()
    finally:
        writer.release()


def connect(workdir: Workdir) -> str:
    """Import MLflow, make the embedded store if it is needed, and give the tracking URI."""
    with connected(workdir) as uri:
        return uri


@contextmanager
def collecting(workdir: Workdir) -> Iterator[None]:
    """Be the embedded store's writer, and send to it what any machine records, for as long as the block lasts."""
    import_mlflow()
    sender, ended = Sender(workdir, None), threading.Event()

    def rounds() -> None:
        while not ended.is_set():
            with sender.reporting():
                for outbox in waiting(workdir):
                    sender.send(outbox)
            ended.wait(INTERVAL if workdir.folder.is_local else 10 * INTERVAL)  # a round lists every outbox

    with Writer(sender.store).taking_over():
        sender.uri = sender.store.open()
        thread = threading.Thread(target=rounds, name="mlflow sender", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join(INTERRUPT_TIMEOUT)
