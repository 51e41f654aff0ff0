"""AdamW and Muon, sharded as in ZeRO's first stage: each parameter has one rank that holds its state and updates it."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...models.networks.trainable import Trainable
from ..config.method import Training
from ..ranks import Ranks
from .gradients import Gradients, gradients_of
from .muon import Muon

Metrics = dict[str, Tensor | float]


class Stateful(Protocol):
    """What a checkpoint can hold."""

    def state_dict(self) -> Mapping[str, Tensor]: ...

    def load_state_dict(self, tensors: Any, /) -> Any: ...


def rate_factor(settings: Training, step: int) -> float:
    """It does not depend on `settings.steps`, so that a longer run passes through a shorter one."""
    warm = min(1.0, (step + 1) / max(1, settings.warmup_steps))
    if settings.decay_steps is None:
        return warm
    return warm * (0.55 + 0.45 * math.cos(math.pi * min(1.0, step / settings.decay_steps)))


class Optimiser:
    """Not ZeroRedundancyOptimizer: the EMA shares these shards, and a checkpoint collects them without pickling."""

    def __init__(
        self, module: nn.Module, ranks: Ranks, decay: float = 0.0, beta1: float = 0.9, muon: Sequence[Tensor] = ()
    ) -> None:
        """Muon takes the matrices in `muon`, and AdamW the rest."""
        self.ranks, matrices = ranks, set(muon)
        trained = module.trained() if isinstance(module, Trainable) else module.parameters()
        self.parameters: list[Tensor] = [parameter.requires_grad_() for parameter in trained]
        self.gradients = Gradients(
            module.gradient_order() if isinstance(module, Trainable) else self.parameters[::-1], ranks
        )
        self.owners = _owners(self.parameters, matrices, ranks.shards)
        self.own = [it for it, owner in zip(self.parameters, self.owners, strict=True) if owner == ranks.index]
        rest, own_matrices = [it for it in self.own if it not in matrices], [it for it in self.own if it in matrices]
        self.adam = torch.optim.AdamW(rest, betas=(beta1, 0.95), weight_decay=decay, fused=True) if rest else None
        self.muon = Muon(own_matrices, beta1, decay, ranks.dtype) if own_matrices else None
        self.rules = [rule for rule in (self.adam, self.muon) if rule is not None]
        self.failed_steps = torch.zeros((), dtype=torch.long, device=ranks.device)
        """The steps since the first gradient that was not finite, with that one. None of their gradients is applied."""

    def step(self, lr: float, clip: float, muon_lr: float = 0.0) -> Tensor:
        """Apply and clear the sum of the ranks' gradients, and return its norm. No value leaves the device."""
        self.gradients.average()
        norm = self._norm()
        failed = (self.failed_steps > 0) | ~norm.isfinite()
        self.failed_steps += failed
        divisor = ((norm / clip).clamp_min(1) / self.ranks.count).masked_fill(failed, torch.inf)
        if self.adam is not None:  # its kernel divides and skips, as it does for a GradScaler
            vars(self.adam).update(grad_scale=divisor, found_inf=failed.float())
            self.adam.param_groups[0]["lr"] = lr
            self.adam.step()
        if self.muon is not None:
            for gradient in gradients_of(self.muon.param_groups[0]["params"]):
                gradient.div_(divisor).nan_to_num_(0)
            self.muon.param_groups[0]["lr"] = muon_lr
            self.muon.step()
        self.ranks.spread(self.parameters, self.owners)
        self.gradients.clear()
        return norm

    def _norm(self) -> Tensor:
        """Each rank adds the squares of its own shard."""
        own = nn.utils.get_total_norm(gradients_of(self.own)) if self.own else torch.zeros((), device=self.ranks.device)
        return self.ranks.count * self.ranks.sum(own.square()).sqrt()

    def state_dict(self) -> dict[str, Tensor]:
        """All ranks must ask, and the first gets a copy of every shard, named by each parameter's place."""
        states = {parameter: state for rule in self.rules for parameter, state in rule.state.items()}
        entries = enumerate(states.get(parameter, {}) for parameter in self.parameters)
        own = {f"{index}.{name}": value for index, entry in entries for name, value in entry.items()}
        return self.ranks.collect(own)

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        states: dict[Tensor, dict[str, Tensor]] = {parameter: {} for parameter in self.own}
        for key, value in tensors.items():
            index, name = key.split(".")
            if (parameter := self.parameters[int(index)]) in states:
                states[parameter][name] = value.clone()
        for rule in self.rules:
            own = {place: states[parameter] for place, parameter in enumerate(rule.param_groups[0]["params"])}
            rule.load_state_dict(rule.state_dict() | {"state": own})


def _owners(parameters: Sequence[Tensor], muon: Set[Tensor], shards: int) -> list[int]:
    """The largest go first, each to the rank that has least. Muon's go before all, so that its work is even too."""
    loads, owners = [0] * shards, {}
    for parameter in sorted(parameters, key=lambda it: (it in muon, it.numel()), reverse=True):
        owners[parameter] = rank = loads.index(min(loads))
        loads[rank] += parameter.numel()
    return [owners[parameter] for parameter in parameters]
