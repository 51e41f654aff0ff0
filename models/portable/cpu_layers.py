"""Faster forms of the layers around a network's 8-bit convolutions, which would take half of a call on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

WIDE_HEAD = 128
"""From this width on, a CPU's fused attention is slower than two matmuls."""
FEW_POSITIONS = range(64, 1024)
"""Below 1,024, PyTorch's group norm goes through channels-last memory one group at a time."""
AWKWARD_GROUPS = {*range(1, 32)} - {16}
"""In bfloat16, groups of so many channels fill its vectors only in part, and it runs at a tenth of its speed."""


def use_cpu_layers(network: nn.Module) -> None:
    """They compute the same, and keep their weights."""
    for module in network.modules():
        if type(module) is nn.GroupNorm and module.affine:
            module.__class__ = ChannelsLastGroupNorm
        processor = type(getattr(module, "processor", None)).__name__
        if processor == "AttnProcessor2_0" and _has_wide_heads(module) and next(module.parameters()).is_cpu:
            from diffusers.models.attention_processor import AttnProcessor

            module.set_processor(AttnProcessor())  # type: ignore[operator]
            vars(module)["upcast_softmax"] = False  # a CPU's softmax sums in float32 anyway


def _has_wide_heads(attention: Any) -> bool:
    return attention.inner_dim // attention.heads >= WIDE_HEAD and attention.norm_q is None


class ChannelsLastGroupNorm(nn.GroupNorm):
    """It also leaves the channels of an attention's tokens last, where PyTorch's would transpose them."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().forward(input)
        last = input.movedim(1, -1)
        positions = input.shape[2:].numel()
        if not last.is_contiguous():
            return super().forward(input)
        awkward = input.dtype == torch.bfloat16 and self.num_channels // self.num_groups in AWKWARD_GROUPS
        if not (awkward and positions in FEW_POSITIONS):
            return super().forward(input if input.ndim > 3 else last[:, None].movedim(-1, 1)).view_as(input)
        rows = last.view(len(input), positions, self.num_channels)
        centred = rows - self._group_means(rows).to(rows.dtype)
        factors = self.weight * (self._group_means(centred * centred) + self.eps).rsqrt()
        normed = torch.addcmul(self.bias.to(rows.dtype), centred, factors.to(rows.dtype), out=centred)
        return normed.view(last.shape).movedim(-1, 1)

    def _group_means(self, rows: Tensor) -> Tensor:
        """From (N, position, C), the mean of each channel's group: (N, 1, C)."""
        sums = rows.sum(1).float().unflatten(1, (self.num_groups, -1))
        return (sums.mean(2, keepdim=True) / rows.shape[1]).expand_as(sums).reshape(len(rows), 1, -1)
