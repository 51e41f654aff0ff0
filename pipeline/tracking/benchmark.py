"""A benchmark's MLflow run."""

import logging
from pathlib import Path

from ...storage.artifacts import Workdir
from .courier import connect
from .embedded import experiment_name
from .redaction import redacted

log = logging.getLogger(__name__)


def log_benchmark(results: Path, parameters: dict[str, str], metrics: dict[str, float]) -> None:
    """To the server that the environment names, or else to the store beside `results`."""
    uri = connect(Workdir(results.parent))
    import mlflow

    try:
        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment(experiment_name())
        with mlflow.start_run(run_name="bench", tags={"stage": "bench"}):
            mlflow.log_params(parameters)
            mlflow.log_metrics(metrics)
            mlflow.log_artifact(str(results))
    except (mlflow.MlflowException, OSError) as error:
        log.warning("bench: MLflow did not take the figures (%s). They are in %s.", redacted(str(error)), results)
