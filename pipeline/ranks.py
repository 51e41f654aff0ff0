"""The processes that share a stage. accelerate reads what torchrun or `accelerate launch` has set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from ..models.allocator import keep_freed_memory
from ..models.hardware import best_device, best_dtype
from .config.compute import Compute
from .errors import PipelineError

T = TypeVar("T")

PATIENCE = timedelta(hours=24)
"""Ranks wait for one another while the first prepares data or scores samples."""


class Ranks:
    def __init__(self, compute: Compute) -> None:
        from accelerate import PartialState

        if compute.device == "cuda" and not torch.cuda.is_available():
            raise PipelineError("compute.device is cuda, but torch finds no GPU. Install a CUDA build, or use auto.")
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

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around a training step, in which no rank has a reason to keep the others waiting."""
        yield

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The first rank's value."""
        return self.gather(value)[0]

    def wait(self) -> None:
        self.gather(None)
