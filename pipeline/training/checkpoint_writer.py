"""Writes checkpoints on a thread, one at a time, while training goes on."""

import logging
import threading
from typing import Any, Self

from torch import Tensor

from ...storage.artifacts import Artifact
from ...storage.checkpoints import Checkpoints

log = logging.getLogger(__name__)


class CheckpointWriter:
    def __init__(self, checkpoints: Checkpoints, artifact: Artifact) -> None:
        self.checkpoints, self.artifact = checkpoints, artifact
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """A run that fails keeps the checkpoint from before. Only a second Ctrl-C does not wait for it."""
        if isinstance(error, KeyboardInterrupt):
            return
        try:
            self.wait()
        except Exception as failure:
            if error is None:
                raise
            log.warning("The last checkpoint was not written. %s", failure)

    def start(self, step: int, tensors: dict[str, Tensor], meta: dict[str, Any]) -> None:
        """Nothing may change `tensors` or `meta` afterwards."""
        self.wait()
        # A daemon, which an exit does not wait for: a checkpoint that is cut short does not exist.
        self._thread = threading.Thread(target=self._write, args=(step, tensors, meta), name="checkpoint", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def _write(self, step: int, tensors: dict[str, Tensor], meta: dict[str, Any]) -> None:
        try:
            self.checkpoints.save(step, tensors, meta)
            self.artifact.update(done=step)
        except Exception as failure:
            self._failure = failure
