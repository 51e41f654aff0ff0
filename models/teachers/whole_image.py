"""Diffusion models that denoise the whole image at once."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ..autoencoder import Autoencoder
from ..errors import ModelError
from .base import Teacher, TeacherFacts
from .ddim import DDIM


class _Collected(Exception):
    """Ends a forward pass early, once every feature has been collected."""


class WholeImageTeacher(Teacher):
    def __init__(self, network: Any, ddim: DDIM, autoencoder: Autoencoder | None, facts: TeacherFacts):
        self.network, self.ddim, self.autoencoder = network, ddim, autoencoder
        self.shape, self.classes, self.takes_guidance = facts.shape, facts.classes, facts.takes_guidance

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        nn.Module.to(self.network, device=device, dtype=dtype)
        if self.autoencoder is not None:
            self.autoencoder.to(device, dtype)
        return self

    def times(self, steps: int) -> tuple[float, ...]:
        return self.ddim.times(steps)

    @torch.no_grad()
    def trajectories(
        self, noise: Tensor, labels: Tensor, steps: int, guidance: float | Sequence[float], keep: Sequence[int]
    ) -> Tensor:
        weights = torch.as_tensor(guidance, dtype=torch.float64).flatten().tolist()
        if len(weights) != 1 or (weights[0] != 1 and not self.takes_guidance):
            allowed = "one number: it has no patches" if self.takes_guidance else "only 1: it has no 'no class' label"
            raise ModelError(f"This teacher's guidance is {allowed}.")
        states = {0: noise.float()}
        solver = self.ddim.states(lambda x, timestep: self._guided(x, timestep, labels, weights[0]), states[0], steps)
        states |= {step: state for step, state in enumerate(solver, 1) if step in keep}
        return torch.stack([states[step] for step in keep], dim=1)

    def features(self, latents: Tensor, labels: Tensor) -> list[Tensor]:
        blocks = self._feature_blocks()
        outputs: list[Tensor] = []

        def collect(_block: nn.Module, _inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
            x = output if isinstance(output, Tensor) else output[0]
            outputs.append(x if x.ndim == 3 else x.flatten(2).transpose(1, 2))
            if len(outputs) == len(blocks):
                raise _Collected

        with ExitStack() as hooks, suppress(_Collected):
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(collect))
            self._predict(latents, 0, labels)
        return outputs

    def _guided(self, x: Tensor, timestep: int, labels: Tensor, weight: float) -> Tensor:
        return self._predict(x, timestep, labels)

    @abstractmethod
    def _predict(self, x: Tensor, timestep: int, labels: Tensor) -> Tensor:
        """What the scheduler takes as the model's output, in float32 and without any learned variance."""

    @abstractmethod
    def _feature_blocks(self) -> list[nn.Module]: ...


class DiTTeacher(WholeImageTeacher):
    guided_channels: int | None = None
    """diffusers guides every channel, and DiT's original code the first three."""

    def condition(self, labels: Tensor) -> Tensor:
        embedding = self.network.transformer_blocks[0].norm1.emb.class_embedder.embedding_table(labels).float()
        return rms_norm(embedding, embedding.shape[-1:])

    def _guided(self, x: Tensor, timestep: int, labels: Tensor, weight: float) -> Tensor:
        if weight == 1:
            return self._predict(x, timestep, labels)
        both = torch.cat([labels, torch.full_like(labels, len(self.classes))])
        conditional, unconditional = self._predict(torch.cat([x, x]), timestep, both).chunk(2)
        guided = unconditional + weight * (conditional - unconditional)
        count = self.guided_channels or x.shape[1]
        return torch.cat([guided[:, :count], conditional[:, count:]], dim=1)

    def _predict(self, x: Tensor, timestep: int, labels: Tensor) -> Tensor:
        output = self.network(x.to(self.network.dtype), torch.full_like(labels, timestep), labels).sample
        return output[:, : x.shape[1]].float()

    def _feature_blocks(self) -> list[nn.Module]:
        return list(self.network.transformer_blocks)


class UNetTeacher(WholeImageTeacher):
    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        nn.Module.to(self.network, memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        return super().to(device, dtype)

    def _predict(self, x: Tensor, timestep: int, labels: Tensor) -> Tensor:
        classes = None if self.network.class_embedding is None else labels
        output = self.network(x.to(self.network.dtype, memory_format=torch.channels_last), timestep, classes).sample
        return output[:, : x.shape[1]].float().contiguous()

    def _feature_blocks(self) -> list[nn.Module]:
        """The U-Net's encoder, which sees every scale and costs a third of a pass."""
        return [block for block in [*self.network.down_blocks, self.network.mid_block] if block is not None]
