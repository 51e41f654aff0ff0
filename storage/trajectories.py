"""The teacher's trajectories, in Zarr or WebDataset shards that give the same arrays."""

from __future__ import annotations

from dataclasses import asdict, dataclass

import numpy as np

from .errors import StorageError
from .folder import Folder
from .rows import Format, checked_float16, checked_indices, checked_labels
from .shards import Record, Shards
from .tar_format import TarFormat
from .zarr_format import ZarrFormat

KIND = "trajectories"


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]  # (C, H, W) of one state
    steps: tuple[int, ...]  # the teacher's steps that are kept
    times: tuple[float, ...]  # their flow times
    shard_size: int
    format: str = "zarr"

    def __post_init__(self) -> None:
        for name, kind in (("shape", int), ("steps", int), ("times", float)):
            object.__setattr__(self, name, tuple(map(kind, getattr(self, name))))
        if self.format not in ("zarr", "webdataset"):
            raise StorageError(f"The format {self.format!r} is unknown. Use zarr or webdataset.")
        if len(self.shape) != 3 or not self.steps or len(self.steps) != len(self.times):
            raise StorageError(f"A layout needs a shape (C, H, W) and a time for each step, unlike {self}.")

    def _format(self) -> Format:
        shape = (len(self.steps), *self.shape)
        if self.format == "zarr":
            return ZarrFormat(shape, self.shard_size, {"steps": self.steps, "times": self.times})
        return TarFormat("states", "<f2", shape, self.shard_size)


class TrajectoryStore:
    """Trajectory i is row i % shard_size of shard i // shard_size. Safe to share between threads."""

    def __init__(self, shards: Shards) -> None:
        self.folder, self.layout = shards.folder, Layout(**shards.layout)
        self._shards, self._format = shards, self.layout._format()

    @classmethod
    def create(cls, folder: Folder, layout: Layout, count: int) -> TrajectoryStore:
        """Make the store or open it, with room for at least `count` trajectories. Any number of workers may call it."""
        format = layout._format()
        return cls(Shards.create(folder, KIND, asdict(layout), count, format.directories, format.metadata))

    @classmethod
    def open(cls, folder: Folder) -> TrajectoryStore:
        return cls(Shards.open(folder, KIND))

    def missing(self, count: int) -> list[int]:
        """The shards that the first `count` trajectories need and that are absent, short or of the wrong size."""
        return self._shards.missing(count)

    def done(self, count: int) -> int:
        """How many of the first `count` trajectories are stored."""
        return self._shards.done(count)

    def rows(self, shard: int, count: int) -> range:
        """The trajectories still to make for a shard; none if another worker has made them."""
        span = self._shards.span(shard, count)
        files = [name for name, _, _ in self._format.locate(shard, 0)]
        if not self.folder.exists(files[-1]):
            return span
        held = len(span) if self._shards.holds(shard, len(span), files) else self._held(shard)[0]
        return span[min(held, len(span)) :]

    def write(self, shard: int, rows: range, states: np.ndarray, labels: np.ndarray) -> None:
        """Store `states` (n, S, C, H, W) as the trajectories `rows`, after the rows that the shard already has."""
        advice = "Check the teacher's weights, its precision and the guidance."
        states = checked_float16(states, (len(rows), *self._format.shape), rows.start, advice)
        labels = checked_labels(labels, len(rows))
        if not rows:
            return
        span = self._shards.span(shard, self._room(rows.stop))
        held, records = self._held(shard)
        if rows.step != 1 or not span.start <= rows.start <= span.start + held or rows.stop > span.stop:
            raise StorageError(
                f"Shard {shard} of {self.folder} takes trajectories {span.start + held} to {span.stop - 1} next, "
                f"not {rows.start} to {rows.stop - 1}."
            )
        known = span.start + held - rows.start  # of the rows given, those that are stored already
        if known >= len(rows):
            return
        if held:
            old_states, old_labels = self.read(np.arange(span.start, span.start + held))
            states, labels = np.concatenate([old_states, states[known:]]), np.concatenate([old_labels, labels[known:]])
        self._shards.write(shard, len(states), self._format.encode(shard, states, labels), records)

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """States (n, S, C, H, W) in float16 and labels in int64, in the order asked, all checksummed."""
        room = self._room(int(np.max(indices, initial=0)) + 1)
        shards, rows = np.divmod(checked_indices(indices, room, "trajectory"), self.layout.shard_size)
        return self._format.read(self._shards, shards, rows)

    def _room(self, needed: int) -> int:
        if needed > self._shards.count:  # another process may have grown the store
            self._shards = Shards.open(self.folder, KIND)
        return self._shards.count

    def _held(self, shard: int) -> tuple[int, list[Record]]:
        """A shard's valid rows and all its records. A new shard, the common case, costs one look and no listing."""
        if not self.folder.exists(self._format.locate(shard, 0)[-1][0]):
            return 0, []
        record = self._shards.held().get(shard)
        return record.items if record else 0, self._shards.records().get(shard, [])
