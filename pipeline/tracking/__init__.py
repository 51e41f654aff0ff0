"""MLflow: a run per stage.

A stage never talks to MLflow. Its tracker posts to an outbox in the work directory, and a courier thread empties that
whenever the server answers. MLflow is imported only once there is something to send.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...storage.artifacts import WORK, Artifact
from ...storage.leases import Lease
from ..job import Job
from .courier import Courier, connect
from .forgetting import forget
from .outbox import RUN, STATUS, Outbox
from .tracker import Recorder, Tracker

__all__ = ["FlowRun", "Tracker", "connect", "deliver", "forget", "track"]


class FlowRun(NamedTuple):
    """The Prefect run that a stage belongs to."""

    id: str
    url: str | None


@contextmanager
def track(
    job: Job, artifact: Artifact, inputs: dict[str, Artifact], flow_run: FlowRun | None, options: Sequence[str] = ()
) -> Iterator[Tracker]:
    """For use inside `artifact.working`. `options` are those of its command, beyond the job's."""
    outbox = Outbox(job.workdir, artifact)
    recorder = Recorder(outbox)
    recorder.start(job, inputs, flow_run, options)
    courier = Courier(outbox, inputs.values())
    try:
        courier.start()
        yield recorder
    except Exception as error:
        recorder.end("FAILED", cause=str(error) or type(error).__name__)
        courier.finish()
        raise
    except BaseException:  # Ctrl-C, SIGTERM, or a cancelled flow
        recorder.end("KILLED")
        courier.finish(hurried=True)
        raise
    if artifact.complete:
        recorder.end("FINISHED")
    elif len(Lease(artifact.folder, WORK).holders()) <= 1:
        recorder.end("SCHEDULED")  # a range of shards is done, and nobody is at work on the rest
    courier.finish()


def deliver(job: Job, artifact: Artifact) -> None:
    """Send what a finished stage could not, because the server was down or the process was killed."""
    outbox, manifest = Outbox(job.workdir, artifact), artifact.manifest()
    left_open = manifest is not None and RUN in manifest.info and manifest.info.get(STATUS) != "FINISHED"
    if left_open or outbox.letters():
        Recorder(outbox).end("FINISHED")
        courier = Courier(outbox, ())
        courier.start()
        courier.finish()
