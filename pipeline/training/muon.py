"""Muon (Jordan et al., 2024): momentum, with every singular value of a matrix's step brought near 1."""

from collections.abc import Iterable

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
ADAM_RMS = 0.2  # of a step, so that rates compare with AdamW's


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` takes no convolutions, and iterates in bfloat16 even where a CPU must emulate that."""

    def __init__(self, matrices: Iterable[Tensor], momentum: float, weight_decay: float, dtype: torch.dtype) -> None:
        """It iterates in `dtype`."""
        super().__init__(matrices, {"lr": 0.0})
        self.momentum, self.weight_decay, self.dtype = momentum, weight_decay, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            state = self.state[matrix]
            if "momentum" not in state:
                state["momentum"] = torch.zeros_like(matrix)
            ahead = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - self.momentum), self.momentum)
            direction = _orthogonalised(ahead.flatten(1), self.dtype)  # a kernel has a row for each output channel
            matrix.mul_(1 - group["lr"] * self.weight_decay)
            matrix.sub_(direction.reshape(matrix.shape), alpha=group["lr"] * ADAM_RMS * max(direction.shape) ** 0.5)


def _orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T, dtype).T
    a, b, c = NEWTON_SCHULZ
    x = (matrix / matrix.norm().clamp_min(1e-12)).to(dtype).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
