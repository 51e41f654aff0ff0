"""MLflow: a run per stage.

A stage never talks to MLflow. Its tracker writes to an outbox, a queue of files in the work directory, and a sender
thread empties that whenever the server answers. MLflow is imported only once there is something to send.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...storage.artifacts import WORK, Artifact, Workdir
from ...storage.leases import Lease
from .forgetting import forget
from .outbox import RUN, STATUS, Outbox
from .places import experiment_name
from .redaction import redacted
from .sender import StageSender, connect, connected
from .tracker import FlowRun, Recorder, Tracker

if TYPE_CHECKING:  # the MLflow UI imports this package, and needs no torch
    from ..job import Job

__all__ = ["FlowRun", "Tracker", "connect", "forget", "log_benchmark", "send_pending", "track"]

log = logging.getLogger(__name__)


@contextmanager
def track(
    job: Job, artifact: Artifact, inputs: dict[str, Artifact], flow_run: FlowRun | None, options: Sequence[str] = ()
) -> Iterator[Tracker]:
    """Records the block as the artifact's run. Use it inside `artifact.working`. `options` go in the run's command."""
    outbox = Outbox.of(job.workdir, artifact)
    recorder = Recorder(outbox)
    sender = StageSender(outbox, inputs.values())
    sender.connect()
    recorder.start(job, inputs, flow_run, options)
    try:
        sender.start()
        yield recorder
    except Exception as error:
        recorder.end("FAILED", cause=str(error) or type(error).__name__)
        sender.finish()
        raise
    except BaseException:  # Ctrl-C, SIGTERM, or a cancelled flow
        recorder.end("KILLED")
        sender.finish(hurried=True)
        raise
    if artifact.complete:
        recorder.end("FINISHED")
    elif len(Lease(artifact.folder, WORK).holders()) <= 1:
        recorder.end("SCHEDULED")  # a range of shards is done, and nobody is at work on the rest
    sender.finish()


def send_pending(job: Job, artifact: Artifact) -> None:
    """Send what a finished stage could not, because the server was down or the process was killed."""
    outbox, info = Outbox.of(job.workdir, artifact), artifact.info
    left_open = RUN in info and info.get(STATUS) != "FINISHED"
    if left_open or outbox.batches():
        sender = StageSender(outbox, ())
        sender.connect()
        Recorder(outbox).end("FINISHED")
        sender.start()
        sender.finish()


def log_benchmark(results: Path, parameters: dict[str, str], metrics: dict[str, float]) -> None:
    """Records a benchmark as a run: on the user's server, or else in the embedded store beside `results`."""
    try:
        with connected(Workdir(results.parent)) as uri:
            import mlflow

            from .mlflow_run import experiment_id

            mlflow.set_tracking_uri(uri)
            experiment = experiment_id(mlflow.MlflowClient(uri), experiment_name())
            with mlflow.start_run(experiment_id=experiment, run_name="bench", tags={"stage": "bench"}):
                mlflow.log_params(parameters)
                mlflow.log_metrics(metrics)
                mlflow.log_artifact(str(results))
    except Exception as error:  # MLflow's stores and their drivers each have their own kinds
        log.warning("bench: MLflow did not take the metrics (%s). They are in %s.", redacted(str(error)), results)
