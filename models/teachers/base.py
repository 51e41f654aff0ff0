"""What the pipeline asks of a teacher. Subclass `Teacher` to bring your own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ..autoencoder import Autoencoder
from ..errors import ModelError
from ..schedule import uniform_times


class Teacher(ABC):
    """Turns noise and labels into trajectories, and lends features to the discriminator.

    States lie on the flow x = (1 − t) · data + t · noise, with pixels from −1 to 1 or scaled latents as data.
    Tensors arrive on the device given to `to`.
    """

    shape: tuple[int, int, int]
    """(C, H, W) of a state."""
    classes: tuple[str, ...] = ("0",)
    autoencoder: Autoencoder | None = None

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

    @property
    def lends_features(self) -> bool:
        return type(self).features is not Teacher.features

    def features(self, latents: Tensor, labels: Tensor) -> list[Tensor]:
        """Each block's output on clean `latents`, as (N, token, width), differentiable in `latents`."""
        raise ModelError(f"{type(self).__name__} has no `features`. Add them, or set adversarial.steps to 0.")

    def condition(self, labels: Tensor) -> Tensor:
        """(N, width): what the discriminator knows of the class."""
        return torch.nn.functional.one_hot(labels, len(self.classes)).float()
