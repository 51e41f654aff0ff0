"""The thread that sends a running stage's records."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Iterable

from ...storage.artifacts import Artifact
from .embedded import import_mlflow
from .outbox import Outbox, waiting
from .places import server
from .sender import INTERRUPT_TIMEOUT, INTERVAL, Sender
from .writer import Writer

log = logging.getLogger(__name__)

FINISH_TIMEOUT = 15.0  # seconds that an ending stage waits for a silent server or another machine

_jitter = random.SystemRandom()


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
