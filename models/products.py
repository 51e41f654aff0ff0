"""A layer's products with its weights. Sampling on a CPU hands them to oneDNN, as `torch.compile` would.

That fuses the bias and the MLP's gate, and in float32 it is twice as fast as torch's default on AMD's processors.
"""

import platform

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

_DTYPES: set[torch.dtype] = set()
if torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64"):
    _DTYPES = {torch.float32, torch.bfloat16} if torch.cpu._is_avx512_bf16_supported() else {torch.float32}


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _direct(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return linear(x, weight, bias)


def gated(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """GELU of the first half of the outputs, times the second half."""
    if _direct(x, weight):
        (gate_weight, value_weight), (gate_bias, value_bias) = weight.chunk(2), bias.chunk(2)
        gate = torch.ops.mkldnn._linear_pointwise(x, gate_weight, gate_bias, "gelu", [], "none")
        return gate.mul_(affine(x, value_weight, value_bias))
    gate, value = linear(x, weight, bias).chunk(2, dim=-1)
    return gelu(gate.contiguous()) * value  # a CPU's GELU is ten times slower on strided rows


def _direct(x: Tensor, weight: Tensor) -> bool:
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    return plain and x.is_cpu and x.dtype == weight.dtype and x.dtype in _DTYPES
