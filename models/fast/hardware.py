"""What this machine computes fastest on."""

import ctypes
import logging
import os
import platform
import subprocess
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

TUNED_CUDA = "XYZFLOW_TUNED_CUDA"
AMX = torch.cpu._is_amx_tile_supported()
EIGHT_BITS = {"cpu": torch.int8, "cuda": torch.float8_e4m3fn}


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if problem := unusable_gpu():
        _warn_once(f"Running on the CPU. {problem} To choose the CPU, set compute.device=cpu.")
    return torch.device("cpu")


def unusable_gpu() -> str | None:
    """Where CUDA is not available: why torch cannot use an NVIDIA GPU that is there, and what to install."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (gpu := _nvidia_gpu()):
        return None
    builds = "see https://pytorch.org/get-started/locally."
    found = f"This machine has {gpu}, but torch {torch.__version__} cannot use it"
    if torch.version.cuda is None:
        return f"{found}, since it is built without CUDA. Install a CUDA build of torch: {builds}"
    return (
        f"{found}: it is built for CUDA {torch.version.cuda}, for which the driver is most likely too old. Update the "
        f"driver, or install a build of torch for the CUDA version that nvidia-smi shows, or an older one: {builds}"
    )


@cache
def _nvidia_gpu() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        # torch counts through the driver's management library, which answers even where CUDA does not start.
        return "a GPU" if torch.cuda.device_count() else None
    first = listing.strip().partition("\n")[0]
    return f"a GPU ({first.replace(', ', ', driver ')})" if first else None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def best_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of a matmul with `weight`, under the current autocast."""
    kind = weight.device.type
    cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if cast else weight.dtype


def has_float8(device: torch.device) -> bool:
    return can_fuse(device) and torch.cuda.get_device_capability(device) >= (8, 9)


def tuned_cuda(device: torch.device) -> bool:
    """Triton kernels, CUDA graphs and compiled training are on, unless the variable is 0."""
    return device.type == "cuda" and os.environ.get(TUNED_CUDA) != "0"


def untried_cuda(device: torch.device) -> bool:
    """Paths that spare the host its waits, but have not run on a GPU. They are off, unless the variable is `all`."""
    return device.type == "cuda" and os.environ.get(TUNED_CUDA) == "all"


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


M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT = 32 * 2**20  # the most that glibc allows


@cache
def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and the next layer then pays a page fault for every 4 KB.

    The user's own MALLOC_TRIM_THRESHOLD_ wins.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(M_TRIM_THRESHOLD, -1)
