"""Gradients that DistributedDataParallel averages over the ranks, while a step's last backward pass still runs."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..ranks import Ranks


class Gradients:
    def __init__(self, parameters: Sequence[Tensor], ranks: Ranks) -> None:
        """`parameters` are in the order in which their gradients are exchanged. Each keeps a `grad` from here on."""
        self.parameters, self.ranks, self._averaged = parameters, ranks, False
        self._parallel: Any = None
        if ranks.count == 1:
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            return
        self._parallel = ranks.data_parallel(_Anchor(parameters), gradient_as_bucket_view=True)
        # DDP lays its buckets out anew after its first pass, as the gradients arrived. A value's place there sets the
        # order of its sum, so a pass of zeros comes first: a resumed run must round as the unbroken one did.
        self.backward(0 * torch.stack([parameter.sum() for parameter in reversed(parameters)]).sum(), last=True)
        with self._parallel.no_sync(), ranks.collective():
            self._parallel(torch.zeros((), device=ranks.device))
        self.clear()

    def backward(self, loss: Tensor, last: bool, **options: Any) -> None:
        """Adds the loss's gradient. With `last`, which all ranks must give alike, the step's is averaged on the way."""
        if self._parallel is None:
            loss.backward(**options)
            return
        with self.ranks.collective() if last else nullcontext(), nullcontext() if last else self._parallel.no_sync():
            self._parallel(loss).backward(**options)
        self._averaged = last

    def average(self) -> None:
        """Makes each `grad` the mean over the ranks, unless the last backward pass has."""
        if self._parallel is not None and not self._averaged:
            self.backward(torch.zeros((), device=self.ranks.device), last=True)

    def clear(self) -> None:
        torch._foreach_zero_(gradients_of(self.parameters))
        self._averaged = False


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


class _Anchor(nn.Module):
    """What DDP wraps. It takes a finished loss, so the network is called in any way and compiled as on one process."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return _ReachAll.apply(loss, *self.parameters())


class _ReachAll(torch.autograd.Function):
    """Leads the backward pass to every parameter, and adds nothing. DDP would wait for one that the loss left out."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count
