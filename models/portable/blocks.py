"""diffusers' blocks around 8-bit convolutions, with fewer passes over memory."""

from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn.functional import silu

from .rounded_layers import EightBitConv2d, kernel_of


def use_fast_blocks(network: nn.Module) -> None:
    """They compute the same, and keep their weights."""
    for module in network.modules():
        if type(module) is Upsample2D and _upsamples_plainly(module):
            module.__class__ = EightBitUpsample2D
        elif type(module) is ResnetBlock2D and _adds_plainly(module):
            module.__class__ = InPlaceResnetBlock2D


def _upsamples_plainly(upsampler: Any) -> bool:
    """Whether it repeats each position, and then applies a 3×3 convolution in 8 bits."""
    conv = getattr(upsampler, "conv", None)
    if not isinstance(conv, EightBitConv2d) or upsampler.norm is not None:
        return False
    return upsampler.interpolate and (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))


def _adds_plainly(block: Any) -> bool:
    """Whether it keeps the size, and adds the time and its input as they are."""
    if block.up or block.down or block.skip_time_act or not isinstance(block.nonlinearity, nn.SiLU):
        return False
    return block.output_scale_factor == 1 and (block.time_embedding_norm == "default" or block.time_emb_proj is None)


class EightBitUpsample2D(Upsample2D):
    """It never makes the enlarged image that it would convolve."""

    def forward(self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        doubles = output_size is None or list(output_size) == [2 * side for side in hidden_states.shape[2:]]
        kernel = kernel_of(self.conv, hidden_states, doubling=True) if doubles and hidden_states.is_cpu else None
        return kernel(hidden_states) if kernel else super().forward(hidden_states, output_size, *args, **kwargs)


class InPlaceResnetBlock2D(ResnetBlock2D):
    def forward(self, input_tensor: Tensor, temb: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.training or torch.is_grad_enabled():
            return super().forward(input_tensor, temb, *args, **kwargs)
        hidden = self.conv1(silu(self.norm1(input_tensor), inplace=True))
        if self.time_emb_proj is not None:
            hidden += self.time_emb_proj(silu(temb))[:, :, None, None]
        hidden = self.conv2(silu(self.norm2(hidden), inplace=True))
        return hidden.add_(input_tensor if self.conv_shortcut is None else self.conv_shortcut(input_tensor))
