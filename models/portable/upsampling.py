"""diffusers' upsampling block, without the enlarged image that it would convolve."""

from typing import Any

from diffusers.models.upsampling import Upsample2D
from torch import Tensor

from .rounded_layers import kernel_of


class EightBitUpsample2D(Upsample2D):
    def forward(self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        doubles = output_size is None or list(output_size) == [2 * side for side in hidden_states.shape[2:]]
        kernel = kernel_of(self.conv, hidden_states, doubling=True) if doubles and hidden_states.is_cpu else None
        return kernel(hidden_states) if kernel else super().forward(hidden_states, output_size, *args, **kwargs)
