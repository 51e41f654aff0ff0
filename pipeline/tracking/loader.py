"""What `mlflow.pyfunc.load_model` imports. Logged models name this module, so it cannot move."""

from typing import Any

import numpy as np

from ...models.fast.hardware import best_device
from ...models.model import Model


class PyfuncModel:
    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(self, labels: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """One image a label: uint8, (N, C, H, W)."""
        return self.model.sample(np.ravel(labels).tolist(), seed=(params or {}).get("seed", 0)).numpy()

    def get_raw_model(self) -> Model:
        return self.model


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> PyfuncModel:
    return PyfuncModel(Model.load(path, (model_config or {}).get("trust_remote_code") is True).to(best_device()))
