"""The thread that carries an outbox's letters to MLflow."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...storage.artifacts import Artifact, Workdir
from .embedded import Embedded, import_mlflow
from .outbox import Outbox
from .redaction import redacted

if TYPE_CHECKING:
    from .run import Run

log = logging.getLogger(__name__)

INTERVAL = 3.0  # seconds between rounds
PATIENCE = 15.0  # for a silent server, when a stage ends
HURRIED = 5.0  # for all that is left, when a stage is interrupted


def connect(workdir: Workdir) -> str:
    """Import MLflow and give the tracking URI: the user's, or that of the work directory's own store."""
    import_mlflow()
    return os.environ.get("MLFLOW_TRACKING_URI") or Embedded(workdir).open()


class Courier:
    def __init__(self, outbox: Outbox, inputs: Iterable[Artifact]) -> None:
        self._outbox = outbox
        self._inputs = [Outbox(outbox.workdir, source) for source in inputs]  # sent first, so that links lead somewhere
        self._runs: dict[Outbox, Run] = {}
        self._uri = ""
        self._finishing, self._answered = threading.Event(), threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._rounds, name="mlflow courier", daemon=True)

    def start(self) -> None:
        try:
            self._uri = connect(self._outbox.workdir)
        except Exception as error:
            self._complain(error)
        else:
            self._thread.start()

    def finish(self, hurried: bool = False) -> None:
        """Wait for the last round, for as long as it takes if the server answers: a model may be gigabytes."""
        self._outbox.post()
        self._answered.clear()
        self._finishing.set()
        if self._thread.is_alive():
            self._thread.join(HURRIED if hurried else PATIENCE)
        if self._thread.is_alive() and self._answered.is_set() and not hurried:
            self._thread.join()
        if self._thread.is_alive() or self._failing:
            log.warning(
                "%s: MLflow lacks some records. Run the same command again to send them.", self._outbox.artifact.stage
            )

    def _rounds(self) -> None:
        while True:
            last = self._finishing.is_set()
            self._outbox.post()
            try:
                for outbox in (*self._inputs, self._outbox):
                    self._send(outbox, wait=last)
            except Exception as error:  # MLflow's stores and their drivers each have their own kinds
                self._runs.clear()  # what a failed call did is unknown
                self._complain(error)
            else:
                self._inputs, self._failing = [], False
            if last:
                return
            self._finishing.wait(INTERVAL)

    def _send(self, outbox: Outbox, wait: bool) -> None:
        from .run import Run

        if not outbox.letters():
            return
        lease = outbox.lease()
        while lease.acquire():
            if not wait:
                return
            time.sleep(0.1)
        try:
            if outbox not in self._runs:
                self._runs[outbox] = Run(self._uri, outbox.artifact)
            run = self._runs[outbox]
            run.refresh()
            for letter in outbox.letters():
                self._answered.set()
                run.take(outbox.read(letter))
                outbox.remove(letter)
        finally:
            lease.release()

    def _complain(self, error: Exception) -> None:
        if not self._failing:
            place = self._uri or str(Embedded(self._outbox.workdir).folder)
            reason = redacted(" ".join(str(error).split()))[:300]
            log.warning("MLflow at %s takes no records now, so they are kept for later. %s", redacted(place), reason)
        self._failing = True
