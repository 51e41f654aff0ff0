"""Diffusion models that denoise the whole image at once."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ..autoencoder import Autoencoder
from ..context import Context
from ..errors import ModelError
from ..grid import WholeImage
from ..model import Model
from ..networks.base import Network
from ..networks.denoiser import DIT, Denoiser
from ..networks.plan import Plan
from ..sampling import Trajectory
from ..schedule import Schedule
from ..text.condition import TextCondition
from .base import Teacher, TeacherFacts
from .solver import Solver


class _Collected(Exception):
    """Ends a forward pass early, once every feature has been collected."""


class WholeImageTeacher(Teacher):
    def __init__(self, denoiser: Denoiser, solver: Solver, autoencoder: Autoencoder | None, facts: TeacherFacts):
        self.denoiser, self.solver, self.autoencoder = denoiser, solver, autoencoder
        self.shape, self.classes, self.takes_guidance = facts.shape, facts.classes, facts.takes_guidance

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.denoiser.place(device, dtype)
        if self.autoencoder is not None:
            self.autoencoder.to(device, dtype)
        return self

    def times(self, steps: int) -> tuple[float, ...]:
        return self.solver.times(steps)

    @torch.no_grad()
    def trajectories(
        self, noise: Tensor, labels: Tensor, steps: int, guidance: float | Sequence[float], keep: Sequence[int]
    ) -> Tensor:
        states, weight = {0: noise.float()}, self._weight(guidance)
        conditions = self.denoiser.conditions(labels)
        solved = self.solver.states(lambda x, t: self.denoiser(x, t, conditions, weight), states[0], steps)
        states |= {step: state for step, state in enumerate(solved, 1) if step in keep}
        return torch.stack([states[step] for step in keep], dim=1)

    def predictions(
        self, states: Tensor, labels: Tensor, step: int, steps: int, guidance: float | Sequence[float]
    ) -> list[Tensor]:
        """The network's output. For pixels also its clipped guess of the image, which a solver may step towards."""
        level = self.solver.levels(steps)[step]
        x = states * level.scale if step else states
        output = self.denoiser(x, level.timestep, labels, self._weight(guidance))
        of_input, of_output = self.solver.guess(level)
        return [output] if self.autoencoder else [output, (of_input * x + of_output * output).clamp(-1, 1)]

    def _weight(self, guidance: float | Sequence[float]) -> float:
        weights = torch.as_tensor(guidance, dtype=torch.float64).flatten().tolist()
        if len(weights) != 1 or (weights[0] != 1 and not self.takes_guidance):
            allowed = "one number: it has no patches" if self.takes_guidance else "only 1: it has no 'no class' label"
            raise ModelError(f"This teacher's guidance is {allowed}.")
        return weights[0]

    def features(self, latents: Tensor, labels: Tensor) -> list[Tensor]:
        blocks, outputs = self.denoiser.feature_blocks(), list[Tensor]()

        def collect(_block: nn.Module, _inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
            # A UNet's block also returns its skip connections, and a joint transformer's first its text.
            x = output if isinstance(output, Tensor) else [it for it in output if isinstance(it, Tensor)][-1]
            outputs.append(x if x.ndim == 3 else x.flatten(2).transpose(1, 2))
            if len(outputs) == len(blocks):
                raise _Collected

        with ExitStack() as hooks, suppress(_Collected):
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(collect))
            self.denoiser(latents, 0, labels)
        return outputs

    def condition(self, labels: Tensor) -> Tensor:
        if text := self.denoiser.text:
            pooled = text.layout.pooled(text.of_labels(labels))
            return rms_norm(pooled, pooled.shape[-1:])
        if self.denoiser.kind != DIT:
            return super().condition(labels)
        table = self.denoiser.module.transformer_blocks[0].norm1.emb.class_embedder.embedding_table
        return rms_norm(table(self.denoiser.rows(labels)).float(), table.weight.shape[-1:])

    def model(self, steps: int, guidance: float) -> Model:
        """The teacher as something to sample from, by default with these steps and this guidance."""
        network, schedule = SolvedNetwork(self), Schedule((self.times(steps),))
        return Model(network, schedule, Context(), self.classes, guidance, autoencoder=self.autoencoder)


class SolvedNetwork(Network):
    """Samples with the teacher's own solver. It cannot be trained."""

    def __init__(self, teacher: WholeImageTeacher) -> None:
        super().__init__(WholeImage.of(teacher.shape), len(teacher.classes))
        self.teacher, self.denoiser = teacher, teacher.denoiser

    @property
    def text_condition(self) -> TextCondition | None:
        return self.denoiser.text

    def velocities(self, *_: Any) -> Tensor:
        raise ModelError("A diffusers teacher only samples. To train its network, distil it.")

    def record(self) -> dict[str, Any]:
        raise ModelError("This teacher is a diffusers pipeline already. Copy that.")

    def sample(self, plan: Plan, noise: Tensor, labels: Tensor, guidance: tuple[float, ...] | None) -> Trajectory:
        steps = len(plan.calls)
        states = self.teacher.trajectories(self.grid.join(noise), labels, steps, guidance or 1.0, range(steps + 1))
        return [list(self.grid.split(states)[:, :, 0].unbind(1))]

    def place(self, device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
        self.denoiser.place(device, super().place(device, dtype))
        return dtype
