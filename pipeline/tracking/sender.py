"""Sends what is in outboxes to MLflow, from a thread of a running stage or of `xyzflow up`."""

from __future__ import annotations

import logging
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...storage.artifacts import Artifact, Workdir
from ...storage.errors import StorageError
from ...storage.folder import Folder
from ...storage.scratch import is_full_disk
from .embedded import Embedded, Writer, import_mlflow
from .outbox import Outbox, identity, waiting
from .places import experiment_name, server
from .redaction import redacted

if TYPE_CHECKING:
    from .mlflow_run import Run

log = logging.getLogger(__name__)

INTERVAL = 3.0  # seconds between rounds
INTERRUPT_TIMEOUT = 5.0  # seconds to send all that is left, when a command is interrupted
FINISH_TIMEOUT = 15.0  # seconds that an ending stage waits for a silent server or another machine

_jitter = random.SystemRandom()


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
def collecting(workdir: Workdir) -> Iterator[str]:
    """For `xyzflow up`: holds the embedded store during the block, and sends it the records of every machine.

    Yields the id of the experiment that they go to.
    """
    import_mlflow()
    from mlflow import MlflowClient

    from .mlflow_run import experiment_id

    sender, ended = Sender(workdir, None), threading.Event()

    def rounds() -> None:
        while not ended.is_set():
            with sender.reporting():
                for outbox in waiting(workdir):
                    sender.send(outbox)
            ended.wait(INTERVAL if workdir.folder.is_local else 10 * INTERVAL)  # a round lists every outbox

    with Writer(sender.store).taking_over():
        sender.uri = sender.store.open()
        experiment = experiment_id(MlflowClient(sender.uri), experiment_name())
        thread = threading.Thread(target=rounds, name="mlflow sender", daemon=True)
        thread.start()
        try:
            yield experiment
        finally:
            ended.set()
            thread.join(INTERRUPT_TIMEOUT)


class StageSender:
    """Sends a running stage's records. On the one machine that writes the embedded store, it sends the others' too."""

    def __init__(self, outbox: Outbox, inputs: Iterable[Artifact]) -> None:
        self._outbox, self._workdir = outbox, outbox.workdir
        self._inputs = [Outbox.of(self._workdir, source) for source in inputs]  # first, so that links lead somewhere
        self._sender = Sender(self._workdir, server())
        self._writer: Writer | None = None
        self._rival: str | None = None
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._rounds, name="mlflow sender", daemon=True)

    def connect(self) -> bool:
        """Whether records can be sent now. The first call is for the main thread, and comes before any flush."""
        sender = self._sender
        with sender.reporting():
            import_mlflow()
            if sender.embedded:
                self._writer = self._writer or Writer(sender.store)
                self._rival = self._writer.acquire()
                if self._rival:
                    return False
                sender.uri = sender.uri or sender.store.open()
            return True
        return False

    def start(self) -> None:
        self._thread.start()

    def finish(self, hurried: bool = False) -> None:
        """Wait for the last round, for as long as it takes if the store answers: a model may be gigabytes."""
        self._outbox.flush()
        self._sender.answered.clear()
        self._finishing.set()
        if self._thread.is_alive():
            self._thread.join(INTERRUPT_TIMEOUT if hurried else FINISH_TIMEOUT)
        if self._thread.is_alive() and self._sender.answered.is_set() and not hurried:
            self._thread.join()
        stage = self._outbox.artifact.stage
        if self._thread.is_alive() and self._rival:
            log.info("%s: its last records wait for %s, which writes the MLflow store.", stage, self._rival)
        elif self._thread.is_alive() or self._sender.failing & {"", str(self._outbox.artifact.folder)}:
            log.warning("%s: MLflow lacks some records. Run the same command again to send them.", stage)

    def _rounds(self) -> None:
        try:
            while not self._finishing.is_set():
                self._round(last=False)
                self._finishing.wait(INTERVAL)
            # The writer may be ending too, and have looked for the last time.
            deadline = time.monotonic() + FINISH_TIMEOUT + INTERVAL
            while self._round(last=True) and time.monotonic() < deadline:
                time.sleep(_jitter.uniform(0.1, 0.5))
        finally:
            if self._writer:
                self._writer.release()

    def _round(self, last: bool) -> bool:
        """Sends all it can, and returns whether the stage's records are left waiting for another machine."""
        self._outbox.flush()
        if not self.connect():
            return bool(self._rival and self._outbox.batches())
        for outbox in self._others():
            self._sender.send(outbox, own=outbox in self._inputs, wait=last and outbox in self._inputs)
        self._sender.send(self._outbox, own=True, wait=last)
        return False

    def _others(self) -> list[Outbox]:
        if self._sender.embedded and not self._workdir.folder.is_local:
            return []  # every machine would download every model. `xyzflow up` collects them
        with self._sender.reporting():
            self._inputs = [outbox for outbox in self._inputs if outbox.batches()]
            known = {outbox.artifact.folder for outbox in (*self._inputs, self._outbox)}
            rest = waiting(self._workdir) if self._sender.embedded else []
            return [*self._inputs, *(outbox for outbox in rest if outbox.artifact.folder not in known)]
        return []
