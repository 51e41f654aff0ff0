"""Which measures run, at which sizes and batches."""

import gc
import importlib
import logging
import platform
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ...models.errors import ModelError
from ...models.fast.hardware import TUNED_CUDA, best_device, best_dtype, tuned_cuda
from ...models.networks.transformer import SIZES
from ..errors import PipelineError
from .meters import matmul_rate
from .report import BenchRow, Report
from .workload import Workload

log = logging.getLogger(__name__)

MAX_BATCH = 4096


@dataclass(frozen=True)
class Measure:
    function: str  # module.name, imported when it runs: only `sampling` works with torch alone
    cpu: tuple[int, ...]  # the batches to try
    cuda: tuple[int, ...]
    sized: bool = True


MEASURES = {
    "student": Measure("sampling.student", (1, 8), (1, 64, 256)),
    "8-bit": Measure("sampling.eight_bits", (8,), (256,)),
    "images": Measure("sampling.images", (1, 8), (1, 64, 256)),
    "teacher": Measure("sampling.teacher", (1, 4), (1, 128)),
    "dit-1": Measure("sampling.peer_step", (1, 4), (1, 64), sized=False),
    "dit-25": Measure("sampling.peer_sampling", (1,), (1, 64), sized=False),
    "generate": Measure("stages.generate", (4,), (128,)),
    "loss": Measure("sampling.loss", (2,), (32,)),
    "regression": Measure("stages.regression", (1, 8), (1, 128)),
    "adversarial": Measure("stages.adversarial", (1, 2), (1, 48)),
}


def workloads(sizes: str, device: str, precision: str, seconds: float) -> list[Workload]:
    _choose("--device", device, ["auto", "cpu", "cuda"], several=False)
    _choose("--precision", precision, ["auto", "float32", "bfloat16"], several=False)
    if device == "cuda" and not torch.cuda.is_available():
        raise PipelineError("--device is cuda, but torch finds no GPU. Install a CUDA build, or use auto.")
    if not 0 <= seconds <= 600:
        raise PipelineError(f"--seconds goes from 0 to 600, not {seconds}.")
    place = best_device() if device == "auto" else torch.device(device)
    dtype = best_dtype(place) if precision == "auto" else getattr(torch, precision)
    return [Workload(name, SIZES[name], place, dtype, seconds) for name in _choose("--sizes", sizes.upper(), SIZES)]


def benchmark(works: Sequence[Workload], measures: str | None = None, batches: str | None = None) -> Iterator[Report]:
    """The report after each new row, so that an interrupted run keeps what it has."""
    names, asked = list(MEASURES) if measures is None else _choose("--measures", measures, MEASURES), _batches(batches)
    device, dtype, seconds = works[0].device, works[0].dtype, works[0].seconds
    precision, rate = str(dtype).removeprefix("torch."), matmul_rate(device, dtype, seconds / 3)
    report = Report(_hardware(device), precision, str(torch.__version__), rate)
    yield report
    for work in works:
        for name in names:
            measure = MEASURES[name]
            if not measure.sized and work is not works[0]:
                continue
            size = work.name if measure.sized else "XL/2"
            for batch in asked or getattr(measure, device.type):
                log.info("bench: %s, %s, batch %d", name, size, batch)
                try:
                    module, function = measure.function.split(".")
                    performance = getattr(importlib.import_module(f".{module}", __package__), function)(work, batch)
                    report.rows.append(BenchRow(name, size, batch, performance))
                except ModuleNotFoundError as error:
                    report.skipped[name] = f"it needs {error.name}"
                except ModelError as error:
                    report.skipped[name] = str(error).partition(". ")[0]
                except torch.OutOfMemoryError:
                    report.skipped[f"{name}, {size}, batch {batch}"] = "it does not fit in memory"
                torch.compiler.reset()  # it compiles only so many shapes of one function
                gc.collect()
                torch.cuda.empty_cache()
                yield report


def _choose(option: str, text: str, known: Collection[str], several: bool = True) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip())) if several else [text]
    if not names or any(name not in known for name in names):
        raise PipelineError(f"{option} takes {'some' if several else 'one'} of {','.join(known)}, not {text!r}.")
    return names


def _batches(text: str | None) -> list[int]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", part) and 1 <= int(part) <= MAX_BATCH for part in parts):
        raise PipelineError(f"--batches takes numbers from 1 to {MAX_BATCH}, such as 1,8, not {text!r}.")
    return sorted(set(map(int, parts)))


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device) + f", {TUNED_CUDA}=0" * (not tuned_cuda(device))
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads"
