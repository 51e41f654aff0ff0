"""AdamW with one flat gradient, summed over ranks once a step."""

import math

import torch
from torch import Tensor, nn

from ..config.method import Training
from ..errors import PipelineError
from ..ranks import Ranks

ALIGNMENT = 64  # elements; fused kernels are slower on unaligned tensors


class Diverged(PipelineError):
    pass


def rate_factor(settings: Training, step: int) -> float:
    """It does not depend on `settings.steps`, so that a longer run passes through a shorter one."""
    warm = min(1.0, (step + 1) / max(1, settings.warmup_steps))
    if settings.decay_steps is None:
        return warm
    return warm * (0.55 + 0.45 * math.cos(math.pi * min(1.0, step / settings.decay_steps)))


class Optimiser:
    """Not DistributedDataParallel: the adversarial weight needs two losses' gradients apart, summed over the batch."""

    def __init__(self, module: nn.Module, ranks: Ranks, weight_decay: float = 0.0, beta1: float = 0.9) -> None:
        self.ranks = ranks
        self.parameters = list(module.requires_grad_().parameters())
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.gradient = torch.zeros(sum(sizes), device=ranks.device)
        for parameter, part in zip(self.parameters, self.gradient.split(sizes), strict=True):
            parameter.grad = part[: parameter.numel()].view_as(parameter)
        self.adam = torch.optim.AdamW(self.parameters, betas=(beta1, 0.95), weight_decay=weight_decay, fused=True)

    def step(self, lr: float, clip: float) -> float:
        """Apply and clear the gradient, and return its norm. A gradient that is not finite changes nothing."""
        gradient = self.ranks.sum(self.gradient)
        norm = gradient.dot(gradient).sqrt().item()
        if not math.isfinite(norm):
            raise Diverged
        if norm > clip:
            gradient.mul_(clip / norm)
        self.adam.param_groups[0]["lr"] = lr
        self.adam.step()
        gradient.zero_()
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        state = self.adam.state_dict()["state"]
        return {f"{index}.{name}": value for index, entry in state.items() for name, value in entry.items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split(".")
            state.setdefault(int(index), {})[name] = value.clone()
        self.adam.load_state_dict({"state": state, "param_groups": self.adam.state_dict()["param_groups"]})
