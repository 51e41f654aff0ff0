"""What the pipeline asks of a teacher. Subclass `Teacher` to bring your own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..autoencoder import Autoencoder
from ..context import Context
from ..errors import ModelError
from ..files.weights import tensors_fingerprint
from ..grid import Grid, WholeImage
from ..networks.plan import Call, Plan, plan
from ..networks.transformer import Size
from ..schedule import Schedule, uniform_times
from ..text.encoders import TextEncoders
from .solver import Solver


class Predictor(NamedTuple):
    """A teacher's network, for one batch. Calls come in the plan's order, with their blocks' states."""

    grid: Grid
    plan: Plan
    predict: Callable[[Call, Tensor], list[Tensor]]  # each (batch, token, channel)


class Teacher(ABC):
    """Turns noise and labels into trajectories, and may compute features for the discriminator.

    States lie on the flow x = (1 − t) · data + t · noise, with pixels from −1 to 1 or scaled latents as data.
    Tensors arrive on the device given to `to`.
    """

    shape: tuple[int, int, int]
    """(C, H, W) of a state."""
    classes: tuple[str, ...] = ("0",)
    autoencoder: Autoencoder | None = None
    takes_guidance: bool = True
    """If not, `trajectories` is always given guidance 1."""

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Move the weights. `dtype` is a suggestion: results are float32."""
        return self

    def times(self, steps: int) -> tuple[float, ...]:
        """The flow time of each of the `steps` + 1 states, from 1 to 0."""
        return uniform_times(steps)

    @abstractmethod
    def trajectories(
        self, noise: Tensor, labels: Tensor, steps: int, guidance: float | Sequence[float], keep: Sequence[int]
    ) -> Tensor:
        """The states numbered in `keep`, as (N, state, C, H, W). State 0 is `noise`, state `steps` the result."""

    def predictions(
        self, states: Tensor, labels: Tensor, step: int, steps: int, guidance: float | Sequence[float]
    ) -> list[Tensor]:
        """What the step from state `step` of `steps` is made of, such as the velocity. Each is shaped as `states`."""
        raise ModelError(f"{type(self).__name__} has no `predictions`. Add them, or set generate.calls=null.")

    @property
    def has_predictions(self) -> bool:
        return type(self).predictions is not Teacher.predictions

    def predictor(
        self, labels: Tensor, calls: Sequence[int], steps: int, guidance: float | Sequence[float]
    ) -> Predictor:
        """For a path that calls the network only at the states numbered in `calls`."""
        grid, times = WholeImage.of(self.shape), self.times(steps)

        def predict(call: Call, states: Tensor) -> list[Tensor]:
            found = self.predictions(grid.join(states), labels, calls[call.blocks[-1].step], steps, guidance)
            if not isinstance(found, list | tuple) or any(it.shape != (len(states), *self.shape) for it in found):
                raise ModelError("The teacher's `predictions` must return a list of tensors, each shaped as `states`.")
            return [grid.split(it.float())[:, 0] for it in found]

        return Predictor(grid, plan(Schedule((tuple(times[at] for at in (*calls, steps)),)), Context()), predict)

    @property
    def has_features(self) -> bool:
        return type(self).features is not Teacher.features

    def features(self, latents: Tensor, labels: Tensor) -> list[Tensor]:
        """Each block's output on clean `latents`, as (N, token, width), differentiable in `latents`."""
        raise ModelError(f"{type(self).__name__} has no `features`. Add them, or set adversarial.steps to 0.")

    def condition(self, labels: Tensor) -> Tensor:
        """(N, width): what the discriminator knows of the class."""
        return torch.nn.functional.one_hot(labels, len(self.classes)).float()

    def fingerprint(self) -> str:
        """A hash that changes with the weights, so that old trajectories are not reused. By default, of all tensors."""
        return tensors_fingerprint(dict(_tensors("", self, depth=3)))


@dataclass(frozen=True)
class TeacherFacts:
    """What can be told of a teacher without building it."""

    fingerprint: str  # of the content, wherever it lies and whatever its classes are called
    shape: tuple[int, int, int]
    image_shape: tuple[int, int, int]
    classes: tuple[str, ...]
    autoencoder: str | None  # a source for `Autoencoder.load`
    has_features: bool = True
    takes_guidance: bool = True
    has_predictions: bool = True
    grid: Grid | None = None  # only a patch-wise teacher has a grid and a size
    size: Size | None = None
    modules: tuple[Path, ...] = ()  # the user's files that a plug-in imports, and that `fingerprint` does not cover
    solver: Solver | None = field(default=None, hash=False)  # only a diffusers pipeline's
    weights: Path | None = field(default=None, compare=False)  # likewise
    text: TextEncoders | None = field(default=None, compare=False)  # only a text-to-image pipeline's
    # As some manifests record it: with the classes' names, and with a folder in a plug-in's options by its path.
    former_fingerprint: str | None = field(default=None, compare=False)

    def uneven(self, steps: int) -> bool:
        """Whether diffusers' own DDIM would miss its timesteps at this many steps, which this teacher does not.

        If so, artifacts' keys record it, since those stored without that mark hold diffusers' states.
        """
        return self.solver is not None and self.solver.uneven(steps)


def _tensors(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        yield name, value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(name)
        yield from value.named_buffers(name)
    elif depth:
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        for key, part in (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items():
            yield from _tensors(f"{name}.{key}", part, depth - 1)
