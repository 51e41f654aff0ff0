"""Moving a network to a device and a precision, the 8-bit ones included."""

import torch

from ..errors import ModelError
from ..fast.hardware import TUNED_CUDA, best_dtype, has_float8
from ..fast.matmul import has_int8, set_int8
from .transformer import Transformer

EIGHT_BITS = {"cpu": torch.int8, "cuda": torch.float8_e4m3fn}


def place(network: Transformer, device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
    """Returns the dtype of the weights, if it is given. Without one the network leaves 8 bits, too."""
    int8, float8 = dtype == torch.int8, dtype == torch.float8_e4m3fn
    if int8 and not has_int8(device):
        raise ModelError("int8 needs an x86 CPU with AVX-512 VNNI. Leave the dtype out, or use torch.bfloat16.")
    if float8 and not has_float8(device):
        raise ModelError(f"float8 needs an NVIDIA GPU from Ada on, and no {TUNED_CUDA}=0. Or use torch.bfloat16.")
    if float8 and network.size.width % 16:
        raise ModelError("float8 needs a network whose width divides by 16. Use torch.bfloat16.")
    dtype = best_dtype(device) if int8 or float8 else dtype
    network.to(device=device, dtype=dtype).float8 = float8
    for weight in network.products():
        set_int8(weight, int8)
    return dtype
