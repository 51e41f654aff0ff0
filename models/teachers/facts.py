from dataclasses import dataclass
from pathlib import Path

from ..grid import Grid
from ..transformer import Size


@dataclass(frozen=True)
class TeacherFacts:
    """What can be told of a teacher without building it."""

    fingerprint: str  # of the content, wherever it lies
    shape: tuple[int, int, int]
    image_shape: tuple[int, int, int]
    classes: tuple[str, ...]
    autoencoder: str | None  # a source for `Autoencoder.load`
    lends_features: bool = True
    takes_guidance: bool = True
    grid: Grid | None = None  # only a patch-wise teacher has a grid and a size
    size: Size | None = None
    modules: tuple[Path, ...] = ()  # the user's files that a plug-in imports, and that `fingerprint` does not cover


def decoded_shape(shape: tuple[int, int, int], downscale: int | None) -> tuple[int, int, int]:
    """The images' shape. `downscale` is the autoencoder's, if there is one."""
    return shape if downscale is None else (3, shape[1] * downscale, shape[2] * downscale)
