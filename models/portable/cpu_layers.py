"""Faster forms of a network's norms and attention, which on a CPU can take as long as its convolutions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import group_norm

WIDE_HEAD = 128
"""From this width on, a CPU's fused attention is slower than two matmuls."""
FEW_POSITIONS = 1024
"""Below this, PyTorch's group norm goes through channels-last memory one group at a time."""
AWKWARD_GROUPS = {*range(1, 32)} - {16}
"""In bfloat16, groups of so many channels fill its vectors only in part, and it runs at a tenth of its speed."""


def use_cpu_norms(network: nn.Module) -> None:
    """For a network whose channels are last."""
    for module in network.modules():
        if type(module) is nn.GroupNorm and module.affine:
            module.__class__ = ChannelsLastGroupNorm


def use_cpu_layers(network: nn.Module) -> None:
    """They compute the same, and keep their weights."""
    use_cpu_norms(network)
    for module in network.modules():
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
        if not last.is_contiguous():
            return super().forward(input)
        images = input if input.ndim > 3 else last[:, None].movedim(-1, 1)
        awkward = input.dtype == torch.bfloat16 and self.num_channels // self.num_groups in AWKWARD_GROUPS
        if not (awkward and input.shape[2:].numel() < FEW_POSITIONS):
            return super().forward(images).view_as(input)
        normed = group_norm(images.float(), self.num_groups, self.weight.float(), self.bias.float(), self.eps)
        return normed.to(input.dtype).view_as(input)
