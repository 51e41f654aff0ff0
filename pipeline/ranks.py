"""The processes that share a stage. accelerate reads what torchrun or `accelerate launch` has set."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from ..models.fast.hardware import best_device, best_dtype, keep_freed_memory, unusable_gpu
from .config.compute import Compute
from .errors import PipelineError
from .watchdog import watchdog

T = TypeVar("T")

PATIENCE = timedelta(hours=24)
"""Ranks wait for one another while the first prepares data or scores samples. The watchdog ends a vain wait."""

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")  # gloo has no class for these


class Ranks:
    def __init__(self, compute: Compute) -> None:
        from accelerate import PartialState

        if compute.device == "cuda" and not torch.cuda.is_available():
            advice = unusable_gpu() or "Install a CUDA build, or use auto."
            raise PipelineError(f"compute.device is cuda, but torch finds no GPU. {advice}")
        on_cpu = compute.device == "cpu" or best_device().type == "cpu"
        if on_cpu:
            keep_freed_memory()
        several = int(os.environ.get("WORLD_SIZE", 1)) > 1
        state = PartialState(cpu=on_cpu, **({"timeout": PATIENCE} if several else {}))
        self.index: int = state.process_index
        self.count: int = state.num_processes
        self.device = torch.device("cpu") if on_cpu else torch.device("cuda", torch.cuda.current_device())
        self.dtype: torch.dtype = (
            best_dtype(self.device) if compute.precision == "auto" else getattr(torch, compute.precision)
        )
        self._watchdog = watchdog(compute.timeout) if self.count > 1 else None

    @property
    def first(self) -> bool:
        return self.index == 0

    def share(self, count: int, unit: int = 1) -> range:
        """This rank's part of `count` items, in whole units. It is empty when there are too few."""
        units = -(-count // unit)
        start, stop = (min(count, unit * (units * index // self.count)) for index in (self.index, self.index + 1))
        return range(start, stop)

    def chunks(self, count: int, size: int) -> list[np.ndarray]:
        """The indices of this rank's part, `size` at a time. A chunk is the same for any number of ranks."""
        mine = self.share(count, size)
        return [np.arange(start, min(start + size, mine.stop)) for start in mine[::size]]

    def in_step(self) -> AbstractContextManager[None]:
        """Around a training step, in which no rank has a reason to keep the others waiting."""
        return self._watchdog.step() if self._watchdog else nullcontext()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            with self._collective():
                distributed.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with self._collective():
            distributed.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The first rank's value."""
        return self.gather(value)[0]

    def wait(self) -> None:
        self.gather(None)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        assert self._watchdog is not None
        try:
            with self._watchdog.collective():
                yield
        except RuntimeError as error:
            if not any(text in str(error) for text in _LOST_PEER):
                raise
            raise PipelineError(
                f"Rank {self.index} lost its connection to a rank that has ended. That one's output has the cause. "
                "Run the same command again to go on."
            ) from error
