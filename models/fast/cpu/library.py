"""Compiles the C kernels, keeps them in a private folder, and calls them."""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

log = logging.getLogger(__name__)

TUNED_CPU = "XYZFLOW_TUNED_CPU"
INSTRUCTIONS = torch.backends.cpu.get_cpu_capability()
LANES, TILE = (16, 4) if INSTRUCTIONS == "AVX512" else (8, 2)  # as in avx512.h and avx2.h
SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
FLAGS = "-O2 -shared -fPIC -fopenmp -fno-strict-aliasing -fno-math-errno -mtune=generic"
# Not -march=native: machines of several kinds may share one home folder.
ARCHITECTURES = {"AVX2": "haswell", "AVX512": "skylake-avx512"}
DTYPE_FLAGS = {torch.float32: "", torch.bfloat16: "-mavx512bf16 -DBFLOAT16"}


def has_kernels(dtype: torch.dtype) -> bool:
    """They are on, unless the variable is 0. The first call for a dtype may compile them."""
    return os.environ.get(TUNED_CPU) != "0" and _library(dtype) is not None


class Arguments(ctypes.Structure):
    """A kernel's C struct, in which every field is a 64-bit number or the address of a tensor."""

    def run(self, kernel: str, dtype: torch.dtype, room: int) -> None:
        """`room` is the vectors of scratch that each thread needs."""
        self.threads, self.room = torch.get_num_threads(), room
        scratch = empty(self.threads, room, LANES)
        self.scratch = scratch.data_ptr()
        getattr(_library(dtype), kernel)(ctypes.byref(self))


def fields(names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in f"threads room scratch {names}".split()]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def empty(*shape: int) -> Tensor:
    """Whatever torch's default dtype and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def aligned(x: Tensor) -> Tensor:
    """As the kernels read vectors: contiguous, from a multiple of 64 bytes."""
    return x if x.is_contiguous() and x.data_ptr() % 64 == 0 else x.clone(memory_format=torch.contiguous_format)


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    bfloat16 = INSTRUCTIONS == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and bfloat16)
    if not (native and sys.platform == "linux" and INSTRUCTIONS in ARCHITECTURES):
        return None
    flags = f"{FLAGS} -march={ARCHITECTURES[INSTRUCTIONS]} {DTYPE_FLAGS[dtype]}"
    try:
        digest = hashlib.sha256(b"".join([flags.encode(), *map(Path.read_bytes, SOURCES)])).hexdigest()
        folder, name = _private_folder(), f"{digest[:24]}.so"
        if folder and _is_whole(folder / name):
            return ctypes.CDLL(str(folder / name))
        if not (compiler := shutil.which("gcc")):
            log.info("With gcc installed, the transformer would run faster on this CPU.")
            return None
        with TemporaryDirectory(dir=folder) as draft:
            built = Path(draft, name)
            files = [str(file) for file in SOURCES if file.suffix == ".c"]
            subprocess.run([compiler, *flags.split(), *files, "-lm", "-o", built], capture_output=True, check=True)
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())
            return ctypes.CDLL(str(built.replace(folder / name) if folder else built))
    except (OSError, subprocess.CalledProcessError) as error:
        why = error.stderr.decode(errors="replace").strip()[-300:] if hasattr(error, "stderr") else error
        log.warning("The CPU kernels do not build here, so plain PyTorch runs. %s=0 skips the try. %s", TUNED_CPU, why)
        return None


def _is_whole(file: Path) -> bool:
    """It ends with its own hash. A library that a crash has cut short would kill the process that loads it."""
    content = file.read_bytes() if file.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _private_folder() -> Path | None:
    """None if there is no folder that only this user can write to. Each process then compiles for itself."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "xyzflow" / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()  # a link counts as open to all
    except (OSError, RuntimeError):
        return None
    private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    return folder if private and os.access(folder, os.W_OK) else None
