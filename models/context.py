"""Which blocks a block sees. The training mask and the sampling cache both derive from `Context.sees`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .schedule import Schedule

PREFIX = -1
"""The step of a block that holds a patch's starting noise, ahead of all the others."""


class Block(NamedTuple):
    """One patch at one time."""

    patch: int
    step: int
    finished: bool = False

    @property
    def moves(self) -> bool:
        """Whether a step starts here. Other blocks are only context."""
        return not self.finished and self.step != PREFIX

    def is_history_of(self, block: "Block") -> bool:
        """Whether only Eq. 3 or 4 lets `block` see this one."""
        return self.moves and self != block

    def time(self, schedule: Schedule) -> float:
        return schedule.times[self.patch][max(self.step, 0)]


@dataclass(frozen=True)
class Context:
    """With every switch off, a block sees itself and finished patches, as the teacher's do."""

    own_history: bool = False
    patch_history: bool = False
    noise_prefix: bool = False

    def sees(self, block: Block, other: Block) -> bool:
        if other == block or other.step == PREFIX:
            return True
        if block.step == PREFIX or other.patch > block.patch:
            return False
        if other.patch == block.patch:
            return self.own_history and other.step < block.step  # Eq. 3
        return other.finished or self.patch_history  # Eq. 4

    def blocks(self, schedule: Schedule) -> tuple[Block, ...]:
        """All blocks in the order of sampling. The last patch's result is not one: nothing would see it."""
        prefix = [Block(patch, PREFIX) for patch in range(len(schedule.steps)) if self.noise_prefix]
        states = [
            Block(patch, step, finished=step == steps)
            for patch, steps in enumerate(schedule.steps)
            for step in range(steps + 1)
        ]
        return tuple(prefix + states[:-1])

    def mask(self, blocks: Sequence[Block]) -> Tensor:
        """(block, other): true where the first sees the second."""
        return torch.tensor([[self.sees(block, other) for other in blocks] for block in blocks])
