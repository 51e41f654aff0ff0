"""Steps per patch, and the time of each. t = 1 is noise, t = 0 is data."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch

from .errors import ModelError

MAX_STEPS = 1000
"""The network tells 1,000 times apart."""


@dataclass(frozen=True)
class Schedule:
    """For each patch, the times of its states: one more than it has steps."""

    times: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        if not self.times or any(len(ts) < 2 or any(a <= b for a, b in pairwise(ts)) for ts in self.times):
            raise ModelError("A schedule needs one patch or more, each with times that fall from noise to data.")

    @classmethod
    def uniform(cls, steps: Sequence[int]) -> Self:
        return cls(tuple(uniform_times(count) for count in steps))

    @classmethod
    def snapped(cls, steps: Sequence[int], teacher_times: Sequence[float]) -> Self:
        """Each state is one that the teacher passes through, at the teacher's own time."""
        return cls(tuple(tuple(teacher_times[i] for i in snap(count, len(teacher_times) - 1)) for count in steps))

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(len(times) - 1 for times in self.times)

    def __str__(self) -> str:
        return ",".join(map(str, self.steps))


def progressive(patches: int, full: int = 5, drop: int = 1, least: int = 1) -> tuple[int, ...]:
    """Eq. 5: T(p) = T_full − ΔT · (p − 1), and at least T_min."""
    return tuple(max(full - drop * p, least) for p in range(patches))


def uniform_times(steps: int) -> tuple[float, ...]:
    if not 1 <= steps <= MAX_STEPS:
        raise ModelError(f"A patch takes 1 to {MAX_STEPS} steps, not {steps}.")
    return tuple(torch.linspace(1, 0, steps + 1, dtype=torch.float64, device="cpu").tolist())


def snap(steps: int, teacher_steps: int) -> tuple[int, ...]:
    """The teacher's states nearest to `steps` even steps: 4 of 50 gives 0, 12, 25, 38, 50."""
    if not 1 <= steps <= teacher_steps:
        raise ModelError(f"A patch takes 1 to {teacher_steps} steps (its teacher's count), not {steps}.")
    return tuple(round(teacher_steps * i / steps) for i in range(steps + 1))


def teacher_states(schedules: Sequence[Sequence[int]], teacher_steps: int) -> tuple[int, ...]:
    """The teacher's states that a store must hold to train all of `schedules`."""
    return tuple(sorted({i for schedule in schedules for steps in schedule for i in snap(steps, teacher_steps)}))
