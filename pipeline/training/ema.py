"""The exponential moving average of the weights, which is what a stage delivers."""

from copy import deepcopy
from dataclasses import replace

import torch

from ...models.model import Model


class EMA:
    def __init__(self, model: Model, decay: float) -> None:
        self.decay, frozen = decay, model.network.frozen()
        shared = {id(weight): weight for name, weight in model.network.named_parameters() if name in frozen}
        self.model = replace(model, network=deepcopy(model.network, shared).requires_grad_(False))
        self.model.network.zero_grad()
        self._source, self._target = model.network.trained(), self.model.network.trained()

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Without the warm-up, a short run's average would still be its start.
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(self._target, self._source, 1 - decay)  # type: ignore[arg-type]
