"""Image networks in the layout of `transformers`, from the hub or a folder."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from ..errors import ModelError
from ..fast.constants import constant
from .repository import open_repository

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pretrained_weights(source: str, kind: str, example: str, pickled: bool = False) -> Path:
    """The local path of a network's weights, with its config beside it. Refuses a network of another `kind`.

    If `pickled`, a .bin file serves too. transformers reads it with `weights_only`.
    """
    repository = open_repository(source)
    if not str(repository.json("config.json").get("model_type")).startswith(kind.lower()):
        raise ModelError(f"{source} is no {kind} model. Name one, such as {example}.")
    if not repository.has("model.safetensors"):
        if pickled and repository.has("pytorch_model.bin"):
            return repository.path("pytorch_model.bin")
        raise ModelError(f"{source} has no model.safetensors. Copy or download it again.")
    return repository.path("model.safetensors")


def load_pretrained(folder: Path) -> Any:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()  # it would report a classifier's unused head as if that were a fault
    logging.disable_progress_bar()
    try:
        model, report = AutoModel.from_pretrained(
            folder,
            use_safetensors=(folder / "model.safetensors").exists(),
            dtype=torch.float32,
            output_loading_info=True,
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"{folder} does not load: {error}. Download it again.") from None
    if report["missing_keys"]:
        raise ModelError(f"{folder} lacks {min(report['missing_keys'])}. Download it again.")
    return model.eval()


def normalised(images: Tensor) -> Tensor:
    """Applies ImageNet's mean and standard deviation to grey or RGB images (n, C, H, W) from 0 to 1."""
    mean, spread = constant((IMAGENET_MEAN, IMAGENET_STD), images.dtype, images.device)[..., None, None]
    return (images - mean) / spread
