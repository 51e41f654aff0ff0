"""XYZFlow: few-step, patch-by-patch image generation."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from .models.model import Model

__all__ = ["load"]

# Prefect, MLflow and the hub read these when they are imported. The user's own values win.
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
}
for _name, _value in _NO_TELEMETRY.items():
    os.environ.setdefault(_name, _value)


def load(
    path: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    *,
    trust_remote_code: bool = False,
) -> Model:
    """Open a student or a teacher: a MODEL, an export or a diffusers pipeline, by folder, URL or hub name.

    `dtype` is that of the network's weights, float32 unless given. A model with a network of a user's own holds
    code, which runs only with `trust_remote_code`.
    """
    from .models.teachers.opening import open_model

    if "://" not in os.fspath(path):
        return open_model(path, trust_remote_code is True).to(device, dtype)
    from .pipeline.model_source import reachable

    with reachable(path) as source:
        return open_model(source, trust_remote_code is True).to(device, dtype)
