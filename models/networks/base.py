"""All that sampling, the losses and the trainer ask of a network. Subclass `Network` to bring your own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..context import Block, Context
from ..errors import ModelError
from ..grid import Grid
from ..sampling import Trajectory, rollout
from ..schedule import Schedule, snap
from ..text.condition import TextCondition
from .plan import Call, Plan

TEXT = "text"
"""A MODEL's folder for its pipeline's text encoders and tokenizers."""

Stepper = Callable[[Call, Tensor], Tensor]
"""From a call's states, (batch, block, token, channel), to the velocity of its last block. Calls come in order."""


class Network(nn.Module, ABC):
    """Only `velocities` must be written. The other methods have defaults that are right for any network, if slow."""

    recompute = False
    """Whether `compute.recompute` asks for activation checkpointing."""
    plugin: Any = None
    """The code that built a user's network, which is saved with it."""
    trains_on_rollouts = False
    """Whether training follows the network's own states, with gradients through them, in place of Eq. 8's pass."""
    _autocast: torch.dtype | None = None

    def __init__(self, grid: Grid, classes: int) -> None:
        """Labels run from 0 to `classes` − 1. The label `classes` is "no class"."""
        super().__init__()
        self.grid, self.classes = grid, classes

    @abstractmethod
    def velocities(
        self, states: Tensor, labels: Tensor, blocks: tuple[Block, ...], schedule: Schedule, context: Context
    ) -> Tensor:
        """The velocity, noise − data, at each of `states`, (batch, block, token, channel), in one pass.

        A block's velocity may depend only on the blocks that `context` lets it see.
        """

    def stepper(self, plan: Plan, labels: Tensor) -> Stepper:
        """For one batch's sampling, with gradients if they are enabled. This one repeats the pass over all blocks."""
        blocks: list[Block] = []
        states: list[Tensor] = []

        def step(call: Call, new: Tensor) -> Tensor:
            blocks.extend(call.blocks)
            states.append(new)
            with torch.autocast(new.device.type, self._autocast) if self._autocast else nullcontext():
                every = self.velocities(torch.cat(states, 1), labels, tuple(blocks), plan.schedule, plan.context)
            return every[:, -1].float()

        return step

    @torch.no_grad()
    def sample(self, plan: Plan, noise: Tensor, labels: Tensor, guidance: tuple[float, ...] | None) -> Trajectory:
        """`rollout`, by the fastest way that the device has."""
        return rollout(self, plan, noise, labels, guidance)

    def teacher_states(self, steps: int, teacher_steps: int) -> tuple[int, ...]:
        """Which of the teacher's states a patch passes through in this many steps."""
        return snap(steps, teacher_steps)

    def record(self) -> dict[str, Any]:
        """What `model.json` needs to build the network again."""
        return {"network": self.plugin.record()}

    def save_files(self, folder: Path) -> None:
        """Writes what a MODEL needs beside the weights."""
        if self.plugin is not None:
            self.plugin.save(folder)
        if self.text_condition is not None:
            self.text_condition.encoders.save(folder / TEXT)

    @property
    def text_condition(self) -> TextCondition | None:
        """Only a text-to-image pipeline's network has one."""
        return None

    def place(self, device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
        """Get ready to sample on `device`, in `dtype`. Returns the dtype that suits the autoencoder."""
        if dtype is not None and dtype.itemsize == 1:
            raise ModelError("Only the transformer samples in 8 bits. Use torch.bfloat16.")
        self.to(device)._autocast = dtype if dtype in (torch.bfloat16, torch.float16) else None
        return dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def frozen(self) -> set[str]:
        """The names of the weights that training leaves as they are, and that checkpoints therefore leave out."""
        return set()

    def merge_lora(self) -> None:
        """Fold any low-rank adapters into the weights."""

    def trained(self) -> list[nn.Parameter]:
        frozen = self.frozen()
        return [weight for name, weight in self.named_parameters() if name not in frozen]

    def output_weight(self) -> Tensor:
        """Where fine-tuning compares the gradients of its two losses. By default the last matrix."""
        return [weight for weight in self.trained() if weight.ndim > 1][-1]

    def hidden_matrices(self) -> list[Tensor]:
        """What Muon trains. By default the weights of all linear layers but the output's."""
        hidden = set(self.trained()) - {self.output_weight()}
        return [module.weight for module in self.modules() if isinstance(module, nn.Linear) and module.weight in hidden]

    def gradient_order(self) -> list[Tensor]:
        """The trained weights, roughly as the backward pass reaches them. Ranks exchange gradients in this order."""
        return [*reversed(self.trained())]

    def activations(self, tokens: int) -> int:
        """Tokens × width × depth of a training pass, by which a CPU sizes its micro-batches. 0 if unknown."""
        return 0
