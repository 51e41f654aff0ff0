"""What `teacher.source` may name."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..grid import Grid
from ..model import Model
from ..model_folder import WEIGHTS, read_description
from ..transformer import Size
from .base import Teacher
from .patchwise import PatchwiseTeacher


@dataclass(frozen=True)
class TeacherFacts:
    """What can be told of a teacher without loading its weights."""

    fingerprint: str  # of the content, wherever it lies
    shape: tuple[int, int, int]
    image_shape: tuple[int, int, int]
    classes: tuple[str, ...]
    autoencoder: str | None  # a source for `Autoencoder.load`
    lends_features: bool = True
    takes_guidance: bool = True
    grid: Grid | None = None  # only a patch-wise teacher has a grid and a size
    size: Size | None = None


def describe_teacher(source: str, options: Mapping[str, Any]) -> TeacherFacts:
    record = read_description(Path(source))
    grid = Grid(**record["grid"])
    fingerprint = hashlib.sha256((Path(source) / WEIGHTS).read_bytes()).hexdigest()
    classes = tuple(record["classes"])
    return TeacherFacts(fingerprint, grid.shape, grid.shape, classes, None, grid=grid, size=Size(**record["size"]))


def open_teacher(source: str, options: Mapping[str, Any]) -> Teacher:
    return PatchwiseTeacher(Model.load(source))
