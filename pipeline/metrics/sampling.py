"""Generates a model's samples on all ranks, times them, and saves them in pieces, so that a run can resume."""

import io
import logging
import platform
import re
import statistics
import time
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...models.autoencoder import to_uint8
from ...models.noise import balanced_labels, starting_noise
from ...storage.artifacts import Artifact
from ...storage.folder import Folder
from ...storage.leases import in_turn
from ..errors import PipelineError
from ..ranks import Ranks
from ..reporting.progress import progress
from .evaluated_models import EvaluatedModel
from .image_sets import Batches

log = logging.getLogger(__name__)

PIECE = 256
"""A rank generates at least this many images between writes."""


@dataclass(frozen=True)
class Timing:
    seconds: float  # an image, from noise to uint8
    steps: int


@dataclass
class SamplingRun:
    """Sample i comes from noise `offset` + i and label i mod their number, whatever the batch size and the ranks."""

    name: str
    artifact: Artifact
    load: Callable[[], EvaluatedModel]
    seed: int
    count: int
    batch_size: int
    ranks: Ranks
    offset: int = 0

    @cached_property
    def model(self) -> EvaluatedModel:
        return self.load()

    @property
    def batch(self) -> int:
        return min(self.batch_size, -(-self.count // self.ranks.count))

    @property
    def conditions(self) -> str:
        """The hardware, precision and batch size. Times compare only where these are equal."""
        device, threads = self.ranks.device, torch.get_num_threads()
        cpu = f"{platform.machine()} CPU ({threads} thread{'s' * (threads > 1)})"
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
        processes = f", one of {self.ranks.count} processes" * (self.ranks.count > 1)
        return f"{hardware}, {str(self.ranks.dtype).removeprefix('torch.')}, batches of {self.batch}{processes}"

    def run(self) -> Timing | None:
        """Generate the missing samples. All ranks call it, and the first returns the timing."""
        artifact, first = self.artifact, self.ranks.first
        with ExitStack() as stack:
            if first:
                stack.enter_context(in_turn(artifact.folder, "turn"))
                stack.enter_context(artifact.working(self.count))
            seconds = self._fill(self.ranks.broadcast(_gaps(artifact.folder, self.count) if first else []))
            timing = self._timing(seconds) if first else None
            if first:
                artifact.finish()
        self.__dict__.pop("model", None)  # the next model needs the memory
        self.ranks.wait()
        return timing

    def _fill(self, gaps: list[range]) -> list[float]:
        """Generate and save the samples in `gaps`. Returns the seconds of this rank's full batches, but the first."""
        ranks, seconds, missing = self.ranks, [], sum(map(len, gaps))
        stride = ranks.count * self.batch * -(-PIECE // self.batch)
        if 0 < missing < 2 * ranks.count * self.batch:
            self._sample(range(1))  # with too few batches to leave out the first, one image warms the model up
            seconds.append(0.0)
        with progress(self.name, self.count, self.count - missing, shown=ranks.first and missing > 0) as bar:
            for piece in (gap[start : start + stride] for gap in gaps for start in range(0, len(gap), stride)):
                images = []
                for start in range(ranks.index * self.batch, len(piece), ranks.count * self.batch):
                    batch, took = self._sample(piece[start : start + self.batch])
                    images.append((start, batch.numpy()))
                    seconds += [took] * (len(batch) == self.batch)
                    bar.advance(len(piece[start : start + ranks.count * self.batch]))  # the first rank's is shown
                parts = dict(part for parts in ranks.gather(images) for part in parts)
                if ranks.first:
                    buffer = io.BytesIO()
                    np.savez(buffer, np.concatenate([parts[start] for start in sorted(parts)]))
                    self.artifact.folder.write(_file(piece), buffer.getvalue())
        return seconds[1:]

    def _timing(self, seconds: list[float]) -> Timing:
        manifest = self.artifact.manifest()
        timings = manifest.info.get("timings", {}) if manifest else {}
        key = f"{platform.node()}: {self.conditions}"
        if not seconds and key not in timings:  # the samples come from another machine or batch size
            self._sample(range(1))
            seconds = [self._sample(range(self.batch))[1]]
        if seconds:
            timings[key] = vars(Timing(statistics.median(seconds) / self.batch, self.model.steps))
            self.artifact.update(timings=timings)
        return Timing(**timings[key])

    @torch.no_grad()
    def _sample(self, indices: range) -> tuple[Tensor, float]:
        model, device = self.model, self.ranks.device
        positions = (self.offset + index for index in indices)
        noise = starting_noise("evaluate", self.seed, positions, model.shape).to(device)
        labels = balanced_labels(indices, model.labels).to(device)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        started = time.perf_counter()
        latents = model.latents(noise, labels)
        pixels = latents if model.autoencoder is None else model.autoencoder.decode(latents)
        images = to_uint8(pixels).cpu()  # waits for the device
        took = time.perf_counter() - started
        if not (finite := pixels.flatten(1).isfinite().all(1)).all():
            raise PipelineError(
                f"The {self.name} model's sample {indices[int(finite.byte().argmin())]} is not finite. "
                "Check its weights, or set compute.precision=float32."
            )
        return images, took


def read_samples(folder: Folder, classes: int) -> Batches:
    """The samples in order, with the labels that they were asked to show."""
    for piece in _pieces(folder):
        with np.load(io.BytesIO(folder.read(_file(piece)))) as arrays:
            yield torch.from_numpy(arrays["arr_0"]), balanced_labels(piece, classes)


def _file(piece: range) -> str:
    return f"{piece.start:07d}-{piece.stop:07d}.npz"


def _pieces(folder: Folder) -> list[range]:
    names = (re.fullmatch(r"(\d{7})-(\d{7})\.npz", name) for name in folder.list())
    return [range(int(name[1]), int(name[2])) for name in names if name]


def _gaps(folder: Folder, count: int) -> list[range]:
    """What is missing of the first `count` samples, once pieces that fail their checksum are removed."""
    gaps, position = [], 0
    for piece in _pieces(folder):
        if piece.start >= count:
            break
        content = folder.read(_file(piece))  # outside the `try`: a read that fails says nothing of the piece
        try:
            with np.load(io.BytesIO(content)) as arrays:
                arrays["arr_0"]  # reading it tests its checksum
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError, RuntimeError, OSError):
            log.warning("%s is damaged, and is generated again.", folder / _file(piece))
            folder.remove(_file(piece))
            continue
        gaps.append(range(position, piece.start))
        position = piece.stop
    return [gap for gap in [*gaps, range(position, count)] if gap]
