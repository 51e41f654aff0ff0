"""A MODEL on disk: `model.json`, `model.safetensors` and, for a latent model, `autoencoder/`."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from .autoencoder import Autoencoder
from .context import Context
from .errors import ModelError
from .grid import Grid
from .schedule import Schedule
from .transformer import Size, Transformer

VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
AUTOENCODER = "autoencoder"


class Description(NamedTuple):
    schedule: Schedule
    context: Context
    classes: tuple[str, ...]
    guidance: float | Sequence[float]
    teacher_times: tuple[float, ...] | None


def write_model(folder: Path, network: Transformer, description: Description, autoencoder: Autoencoder | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: value.contiguous() for name, value in network.state_dict().items()}, folder / WEIGHTS)
    if autoencoder is not None:
        autoencoder.save(folder / AUTOENCODER)
    record = {
        "format": "xyzflow-model",
        "version": VERSION,
        "size": asdict(network.size),
        "grid": asdict(network.grid),
        "context": asdict(description.context),
        "times": description.schedule.times,
        "teacher_times": description.teacher_times,
        "guidance": description.guidance,
        "autoencoder": autoencoder is not None,
        "classes": description.classes,
    }
    (folder / DESCRIPTION).write_text(json.dumps(record, indent=1), encoding="utf-8")  # last: it makes this a model


def read_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise ModelError(
            f"{folder} is not a model: it has no {DESCRIPTION}. "
            "`xyzflow status WORKDIR` lists the path of every finished teacher and student."
        )
    try:
        record = json.loads((folder / DESCRIPTION).read_bytes())
        version = record["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{folder / DESCRIPTION} is damaged ({error}). Copy the model again.") from error
    if version != VERSION:
        raise ModelError(f"{folder} has model format {version}; this release reads {VERSION}. Upgrade xyzflow.")
    return record


def read_model(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a `Model`."""
    folder = Path(path).expanduser()
    record = read_description(folder)
    try:
        with torch.device("meta"):
            network = Transformer(Size(**record["size"]), Grid(**record["grid"]), len(record["classes"]))
        network.load_state_dict(load_file(folder / WEIGHTS), assign=True)
        description = Description(
            Schedule(tuple(map(tuple, record["times"]))),
            Context(**record["context"]),
            tuple(record["classes"]),
            record["guidance"],
            record["teacher_times"] and tuple(record["teacher_times"]),
        )
        latent = record["autoencoder"]
    except (OSError, SafetensorError, RuntimeError, KeyError, TypeError) as error:
        raise ModelError(f"The model in {folder} is damaged or incomplete ({error}). Copy it again.") from error
    return {
        "network": network.float().requires_grad_(False),
        "autoencoder": Autoencoder.load(folder / AUTOENCODER) if latent else None,
        **description._asdict(),
    }
