"""A benchmark's MLflow run."""

import logging
import os
from pathlib import Path

import mlflow

from ...storage.artifacts import Workdir
from .embedded import Embedded, experiment_name
from .redaction import redacted

log = logging.getLogger(__name__)


def log_benchmark(results: Path, parameters: dict[str, str], metrics: dict[str, float]) -> None:
    """To the server that the environment names, or else to the store beside `results`."""
    for name, value in (("MAX_RETRIES", "1"), ("TIMEOUT", "10")):  # by default a dead server takes minutes to give up on
        os.environ.setdefault(f"MLFLOW_HTTP_REQUEST_{name}", value)
    try:
        mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI") or Embedded(Workdir(results.parent)).open())
        mlflow.set_experiment(experiment_name())
        with mlflow.start_run(run_name="bench", tags={"stage": "bench"}):
            mlflow.log_params(parameters)
            mlflow.log_metrics(metrics)
            mlflow.log_artifact(str(results))
    except (mlflow.MlflowException, OSError) as error:
        log.warning("bench: MLflow did not take the figures (%s). They are in %s.", redacted(str(error)), results)
