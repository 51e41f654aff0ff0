"""Other people's `torch.save` files, read without running any code in them."""

import argparse
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .errors import ModelError


def read_state(path: Path, nests: Sequence[str]) -> dict[str, Tensor]:
    """The tensors under the first of `nests` that the file has, or else at its top."""
    if not path.is_file():
        raise ModelError(f"{path} is not a file. Give the path of a PyTorch checkpoint.")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts store their arguments
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is no checkpoint of plain tensors, and loading anything else could run code. Download it again "
            "or, if it is your own, save its state dict alone."
        ) from error
    except Exception as error:  # torch raises whatever its parser trips over
        raise ModelError(f"{path} is cut short, or is no PyTorch checkpoint. Download it again.") from error
    if not isinstance(content, Mapping):
        raise ModelError(f"{path} holds a {type(content).__name__}. Give a checkpoint that holds a state dict.")
    state = next((content[nest] for nest in nests if isinstance(content.get(nest), Mapping)), content)
    return {str(name).removeprefix("module."): value for name, value in state.items() if isinstance(value, Tensor)}


def check_state(path: Path, kind: str, state: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse `state` unless it has exactly these tensors, all finite."""
    for name, shape in shapes.items():
        if name not in state:
            raise ModelError(f"{path} is not {kind}: it has no {name}. Check which file you gave.")
        if state[name].shape != shape:
            raise ModelError(f"{path} is not {kind}: {name} is {tuple(state[name].shape)}, not {shape}.")
    for name, value in state.items():
        if name not in shapes:
            raise ModelError(f"{path} is not {kind}: {name} has no place in it. Check which file you gave.")
        if not value.isfinite().all():
            raise ModelError(f"{path} is damaged: {name} is not finite. Download it again, or take an earlier one.")
