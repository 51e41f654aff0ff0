"""A teacher of your own, in full. Each class is a stripe pattern plus Gaussian grain, so its flow is known exactly.

xyzflow run examples/toy_teacher.yaml --workdir runs/toy
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from xyzflow.models.teachers.base import Teacher


class Stripes(Teacher):
    classes = ("rows", "columns")
    takes_guidance = False

    def __init__(self, size: int, grain: float) -> None:
        self.shape, self.grain = (1, size, size), grain
        rows = (torch.arange(size) // 2 % 2 - 0.5)[:, None].expand(size, size)
        self.patterns = torch.stack([rows, rows.T])[:, None]

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.patterns = self.patterns.to(device)
        return self

    def velocity(self, x: Tensor, t: float, labels: Tensor) -> Tensor:
        """The expected noise − data, given x = (1 − t) · data + t · noise. Your network goes here."""
        mean, variance = self.patterns[labels], self.grain**2
        slope = (t - (1 - t) * variance) / (t**2 + (1 - t) ** 2 * variance)
        return slope * (x - (1 - t) * mean) - mean

    def trajectories(
        self, noise: Tensor, labels: Tensor, steps: int, guidance: float | Sequence[float], keep: Sequence[int]
    ) -> Tensor:
        states = [noise]
        for t, following in pairwise(self.times(steps)):
            states.append(states[-1] + (following - t) * self.velocity(states[-1], t, labels))
        return torch.stack([states[step] for step in keep], dim=1)

    def predictions(
        self, states: Tensor, labels: Tensor, step: int, steps: int, guidance: float | Sequence[float]
    ) -> list[Tensor]:
        """Only `generate.calls` needs this."""
        return [self.velocity(states, self.times(steps)[step], labels)]


def build(size: int = 8, grain: float = 0.2) -> Teacher:
    """`teacher.options` arrive as keyword arguments."""
    return Stripes(size, grain)
