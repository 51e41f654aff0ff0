"""Time, memory, and the device's limit."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, chain
from statistics import median

import torch
from torch import nn
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

LONG_CALL = 8.0
"""Seconds. On a CPU nothing warms up for that long, so such a call counts even if it is the first."""


@dataclass
class Performance:
    """The time, FLOPs and memory of one measure at one batch size."""

    seconds: float  # for one sample
    flops: int  # for one sample
    peak_bytes: int  # of tensors, weights included
    first_seconds: float | None = None  # of the whole first call or step, with any compiling
    least_bytes: int | None = None  # weights plus cache
    waiting: float | None = None  # the share of the time spent waiting for data
    more: dict[str, float] = field(default_factory=dict)  # what only its own measure has


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """The most memory that tensors made inside the block take at once."""
    peak = Peak()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    # Allocations alone, which cost no time. The public profiler records every operation too, and prints as it starts.
    settings = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(settings)
    torch.autograd._enable_record_function(False)
    try:
        yield peak
    finally:
        torch.autograd._enable_record_function(True)
        events = chain(*torch.autograd._disable_profiler_legacy())
    changes = (event.cpu_memory_usage() for event in sorted(events, key=lambda event: event.start_us()))  # type: ignore[attr-defined]
    peak.bytes = max(accumulate(changes), default=0)


def weight_bytes(*modules: nn.Module) -> int:
    return sum(parameter.nbytes for module in modules for parameter in module.parameters())


def stopwatch(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def time_calls(
    call: Callable[[], object], device: torch.device, seconds: float, samples: int, flops: int, weights: int
) -> Performance:
    """The median over `seconds`, after a call to warm up and, on a GPU, another to capture its graph."""
    with peak_memory(device) as peak:
        first = stopwatch(call, device)
        if device.type == "cuda":
            stopwatch(call, device)
    times = [first] if device.type == "cpu" and first > LONG_CALL else []
    while not times or sum(times) < seconds:
        times.append(stopwatch(call, device))
    return Performance(median(times) / samples, flops, weights + peak.bytes, first)


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """FLOP/s of a large matmul, taken as the device's limit. It is the best of several rounds."""
    side, repeats = (8192, 10) if device.type == "cuda" else (2048, 1)
    a, b, out = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        times.append(stopwatch(lambda: [torch.mm(a, b.T, out=out) for _ in range(repeats)], device))
    return 2 * side**3 * repeats / min(times)
