"""A benchmark's MLflow run."""

import logging
from pathlib import Path

from ...storage.artifacts import Workdir
from .places import experiment_name
from .redaction import redacted
from .sender import connected

log = logging.getLogger(__name__)


def log_benchmark(results: Path, parameters: dict[str, str], metrics: dict[str, float]) -> None:
    """Logs to the server that the environment names, or else to the store beside `results`."""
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
