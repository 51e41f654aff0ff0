"""AdamW and Muon, with one flat gradient that is summed over ranks once a step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...models.networks.base import Network
from ..config.method import Training
from ..errors import PipelineError
from ..ranks import Ranks
from .muon import Muon

ALIGNMENT = 64  # elements; fused kernels are slower on unaligned tensors


Metrics = dict[str, Tensor | float]


class Stateful(Protocol):
    """What a checkpoint can hold."""

    def state_dict(self) -> Mapping[str, Tensor]: ...

    def load_state_dict(self, tensors: Any, /) -> Any: ...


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

    def __init__(
        self, module: nn.Module, ranks: Ranks, decay: float = 0.0, beta1: float = 0.9, muon: Sequence[Tensor] = ()
    ) -> None:
        """Muon takes the matrices in `muon`, and AdamW the rest."""
        self.ranks = ranks
        trained = module.trained() if isinstance(module, Network) else module.parameters()
        self.parameters = [parameter.requires_grad_() for parameter in trained]
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.gradient = torch.zeros(sum(sizes), device=ranks.device)
        for parameter, part in zip(self.parameters, self.gradient.split(sizes), strict=True):
            parameter.grad = part[: parameter.numel()].view_as(parameter)
        rest = [parameter for parameter in self.parameters if not any(parameter is matrix for matrix in muon)]
        adam = torch.optim.AdamW(rest, betas=(beta1, 0.95), weight_decay=decay, fused=True)
        self.rules = [adam, Muon(muon, beta1, decay)] if muon else [adam]

    def step(self, lr: float, clip: float, muon_lr: float = 0.0) -> float:
        """Apply and clear the gradient, and return its norm. A gradient that is not finite changes nothing."""
        gradient = self.ranks.sum(self.gradient)
        norm = gradient.dot(gradient).sqrt().item()
        if not math.isfinite(norm):
            raise Diverged
        if norm > clip:
            gradient.mul_(clip / norm)
        for rule, rate in zip(self.rules, (lr, muon_lr), strict=False):
            rule.param_groups[0]["lr"] = rate
            rule.step()
        gradient.zero_()
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """Each tensor is named for its parameter's place in the module."""
        states = {id(parameter): state for rule in self.rules for parameter, state in rule.state.items()}
        entries = enumerate(states.get(id(parameter), {}) for parameter in self.parameters)
        return {f"{index}.{name}": value for index, entry in entries for name, value in entry.items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        states: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split(".")
            states.setdefault(id(self.parameters[int(index)]), {})[name] = value.clone()
        for rule in self.rules:
            own = {place: states[id(parameter)] for place, parameter in enumerate(rule.param_groups[0]["params"])}
            rule.load_state_dict(rule.state_dict() | {"state": own})
