"""MLflow: a run per stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from ...storage.artifacts import Artifact
from ..job import Job


class FlowRun(NamedTuple):
    """The Prefect run that a stage belongs to."""

    id: str
    url: str | None


class Tracker:
    """Records nothing. Ranks other than the first get one."""

    def metrics(self, values: dict[str, float], step: int = 0) -> None:
        """A step that the run already has is ignored, so a resumed stage may send its whole history again."""

    def image(self, name: str, image: Image, step: int = 0) -> None: ...

    def file(self, path: Path) -> None: ...

    def model(self, folder: Path) -> None:
        """A finished MODEL."""

    def child(self, name: str, parameters: dict[str, object], metrics: dict[str, float], files: list[Path]) -> None:
        """An evaluated model, as a nested run."""


@contextmanager
def track(job: Job, artifact: Artifact, inputs: dict[str, Artifact], flow_run: FlowRun | None) -> Iterator[Tracker]:
    yield Tracker()


def deliver(job: Job, artifact: Artifact) -> None:
    """Send what a finished stage could not, while the server was down."""
