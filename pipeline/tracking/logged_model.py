"""A finished MODEL as an MLflow model, for the registry and `mlflow.pyfunc.load_model`."""

import json
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
from mlflow import MlflowClient, pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

from ...models.model_folder import DESCRIPTION
from ...storage.artifacts import Artifact

SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec("long")]),
    outputs=Schema([TensorSpec(np.dtype("uint8"), (-1, -1, -1, -1))]),
    params=ParamSchema([ParamSpec("seed", "long", 0)]),
)


def log_model(client: MlflowClient, run_id: str, experiment: str, artifact: Artifact) -> None:
    """Does nothing if the artifact is no MODEL, or if the run has these weights already."""
    manifest = artifact.manifest()
    if manifest is None or DESCRIPTION not in manifest.files:
        return
    tags = {"digest": str(manifest.digest)}
    found = client.search_logged_models(
        [experiment], f"source_run_id = '{run_id}' AND tags.digest = '{tags['digest']}'"
    )
    logged = found[0] if found else client.create_logged_model(experiment, artifact.stage, run_id, tags)
    if logged.status == "READY":
        return
    with artifact.folder.local() as source, tempfile.TemporaryDirectory() as directory:
        pyfunc.save_model(
            directory,
            loader_module=f"{__package__}.loader",
            mlflow_model=Model(run_id=run_id, model_id=logged.model_id, signature=SIGNATURE),
            pip_requirements=[_requirement()],
        )
        for name in manifest.files:  # links, as the weights may be gigabytes
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).symlink_to(source / name)
        client.log_model_artifacts(logged.model_id, directory)
    outputs = client.get_run(run_id).outputs
    if outputs is None or logged.model_id not in {it.model_id for it in outputs.model_outputs}:
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, manifest.total)])
    client.finalize_logged_model(logged.model_id, "READY")


def _requirement() -> str:
    """XYZFlow from where it was installed: a package of that name on an index may be anyone's."""
    package = metadata.distribution("xyzflow")
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if commit := origin.get("vcs_info"):
        return f"xyzflow @ {commit['vcs']}+{origin['url']}@{commit['commit_id']}"
    return f"xyzflow @ {origin['url']}" if origin else f"xyzflow=={package.version}"
