"""The processes that share a stage. accelerate finds them from the launcher's variables, and does the collectives."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..models.fast.hardware import best_device, best_dtype, keep_freed_memory, unusable_gpu
from .config.compute import Compute
from .errors import PipelineError
from .watchdog import watchdog

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(hours=24)
"""Ranks wait for one another while the first prepares data or scores samples. The watchdog notices a dead one."""

BUCKET = 2**25
"""Elements summed at a time. accelerate's `reduce` copies its input, and a flat gradient can be gigabytes."""

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")  # gloo has no class for these


class Ranks:
    def __init__(self, compute: Compute) -> None:
        from accelerate import PartialState, utils  # slow to import, and reading a config needs this module

        if compute.device == "cuda" and not torch.cuda.is_available():
            advice = unusable_gpu() or "Install a CUDA build, or use auto."
            raise PipelineError(f"compute.device is cuda, but torch finds no GPU. {advice}")
        on_cpu = compute.device == "cpu" or best_device().type == "cpu"
        if on_cpu:
            keep_freed_memory()
        several = int(os.environ.get("WORLD_SIZE", 1)) > 1
        state = PartialState(cpu=on_cpu, **({"timeout": COLLECTIVE_TIMEOUT} if several else {}))
        self.index: int = state.process_index
        self.count: int = state.num_processes
        self.device = torch.device("cpu") if on_cpu else torch.device("cuda", torch.cuda.current_device())
        self.dtype: torch.dtype = (
            best_dtype(self.device) if compute.precision == "auto" else getattr(torch, compute.precision)
        )
        self._accelerate = utils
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
        """Marks a training step, during which the watchdog allows no rank to keep the others waiting for long."""
        return self._watchdog.step() if self._watchdog else nullcontext()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replaces the tensor's values by their sums over all ranks, and returns it."""
        if self.count > 1:
            with self._collective():
                for bucket in torch.atleast_1d(tensor.detach()).split(BUCKET):
                    bucket.copy_(self._accelerate.reduce(bucket, "sum"))
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        with self._collective():
            return self._accelerate.gather_object([value])

    def broadcast(self, value: T) -> T:
        """The first rank's value, on every rank."""
        with self._collective():
            return self._accelerate.broadcast_object_list([value])[0]

    def wait(self) -> None:
        """Returns once every rank has called it."""
        with self._collective():
            self._accelerate.wait_for_everyone()

    @contextmanager
    def _collective(self) -> Iterator[None]:
        try:
            with self._watchdog.collective() if self._watchdog else nullcontext():
                yield
        except RuntimeError as error:
            if not any(text in str(error) for text in _LOST_PEER):
                raise
            raise PipelineError(
                f"Rank {self.index} lost its connection to a rank that has ended. That one's output has the cause. "
                "Run the same command again to go on."
            ) from error
