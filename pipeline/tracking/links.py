"""The addresses of pages in MLflow's UI."""

import os
from urllib.parse import quote, urlsplit

from ...storage.artifacts import Artifact
from .outbox import EXPERIMENT_ID, RUN
from .places import server
from .redaction import redacted

PORT = 5000
UI_URL = "XYZFLOW_MLFLOW_UI_URL"
"""The variable that says where a browser reaches MLflow, if not at the tracking URI."""
_TRAINING = "?workflowType=machine_learning"  # without it the UI opens its pages for language models


def runs_page(experiment: str) -> str:
    return f"#/experiments/{experiment}/runs{_TRAINING}"


def run_page(experiment: str | None, run: str) -> str:
    return f"#/experiments/{experiment}/runs/{run}{_TRAINING}" if experiment else f"#/runs/{run}"


def run_url(artifact: Artifact) -> str | None:
    """The page of the artifact's run, once it has one. Without a server it is in the UI that `xyzflow up` serves."""
    address = urlsplit(redacted(os.environ.get(UI_URL) or server() or f"http://127.0.0.1:{PORT}"))
    info = artifact.info
    if RUN not in info or address.scheme not in ("http", "https"):
        return None
    base = quote(f"{address.scheme}://{address.netloc}{address.path.rstrip('/')}", safe=":/[]%")
    return f"{base}/{run_page(info.get(EXPERIMENT_ID), info[RUN])}"
