"""What this machine computes fastest on."""

import logging
import os
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

TUNED_CUDA = "XYZFLOW_TUNED_CUDA"


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def compute_dtype(weight: Tensor) -> torch.dtype:
    """What a product with `weight` comes out as, here and now."""
    kind = weight.device.type
    cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if cast else weight.dtype


def has_float8(device: torch.device) -> bool:
    return can_fuse(device) and torch.cuda.get_device_capability(device) >= (8, 9)


def tuned_cuda(device: torch.device) -> bool:
    """Triton kernels, CUDA graphs and compiled training are on, unless the variable is 0."""
    return device.type == "cuda" and os.environ.get(TUNED_CUDA) != "0"


def can_fuse(device: torch.device) -> bool:
    return tuned_cuda(device) and _triton_runs(device)


@cache
def _triton_runs(device: torch.device) -> bool:
    """Its kernels need an NVIDIA GPU from Ampere on, and a C compiler."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from .cuda.layer_kernels import gated

        with torch.cuda.device(device):
            gated(torch.zeros(1, 32, device=device), torch.float32)
    except Exception as error:  # a missing compiler, header or driver library each raise their own kind
        log.warning("Triton does not run here (%s), so the GPU takes a slower path. It needs a C compiler.", error)
        return False
    return True
