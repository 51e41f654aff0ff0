from dataclasses import dataclass, field
from pathlib import Path

from ..grid import Grid
from ..networks.transformer import Size
from .ddim import DDIM


@dataclass(frozen=True)
class TeacherFacts:
    """What can be told of a teacher without building it."""

    fingerprint: str  # of the content, wherever it lies and whatever its classes are called
    shape: tuple[int, int, int]
    image_shape: tuple[int, int, int]
    classes: tuple[str, ...]
    autoencoder: str | None  # a source for `Autoencoder.load`
    lends_features: bool = True
    takes_guidance: bool = True
    grid: Grid | None = None  # only a patch-wise teacher has a grid and a size
    size: Size | None = None
    modules: tuple[Path, ...] = ()  # the user's files that a plug-in imports, and that `fingerprint` does not cover
    ddim: DDIM | None = field(default=None, hash=False)  # only a diffusers pipeline's
    # As some manifests record it: with the classes' names, and with a folder in a plug-in's options by its path.
    former_fingerprint: str | None = field(default=None, compare=False)

    def uneven(self, steps: int) -> bool:
        """Whether diffusers' own DDIM would miss its timesteps at this many steps, which this teacher does not.

        A key of what the teacher makes says so if it is true: work without the mark has diffusers' states.
        """
        return self.ddim is not None and self.ddim.uneven(steps)


def decoded_shape(shape: tuple[int, int, int], downscale: int | None) -> tuple[int, int, int]:
    """The images' shape. `downscale` is the autoencoder's, if there is one."""
    return shape if downscale is None else (3, shape[1] * downscale, shape[2] * downscale)
