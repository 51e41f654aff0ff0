"""What `mlflow.pyfunc.load_model` imports. Logged models name this module, so it cannot move."""

import base64
import io
import secrets
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException
from PIL import Image

from ...models.errors import ModelError
from ...models.fast.hardware import best_device
from ...models.model import Model
from ...models.noise import MAX_SEED

NO_SEED = -1
FORMATS = ("array", "png")
MAX_VALUES = 2**30
"""Of one request's images, which are all held in memory: 5,461 of 256×256."""


class PyfuncModel:
    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(self, labels: Any, params: dict[str, Any] | None = None) -> np.ndarray | list[str]:
        """One image for each label or prompt: uint8, (N, C, H, W), or with `format="png"` PNG files in base64."""
        seed, form = (params or {}).get("seed", NO_SEED), (params or {}).get("format", "array").lower()
        asked = np.asarray(labels, object).ravel().tolist()
        try:
            if form not in FORMATS:
                raise ModelError(f"The format must be {' or '.join(FORMATS)}, not {form!r}.")
            if len(asked) > (most := MAX_VALUES // int(np.prod(self.model.image_shape))):
                raise ModelError(f"One request takes up to {most:,} labels, not {len(asked):,}. Send several.")
            images = self.model.sample(asked, secrets.randbelow(MAX_SEED) if seed == NO_SEED else seed).numpy()
        except ModelError as error:  # a server answers this kind with status 400 and its message
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return images if form == "array" else list(map(_png, images))

    def get_raw_model(self) -> Model:
        return self.model


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> PyfuncModel:
    return PyfuncModel(Model.load(path, (model_config or {}).get("trust_remote_code") is True).to(best_device()))


def _png(image: np.ndarray) -> str:
    Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
