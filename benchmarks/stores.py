"""Shuffled, checksummed reads from a trajectory store in one process. Exits 1 if the paper's size misses its target.

python benchmarks/stores.py [--count N] [--directory DIR]
"""

import argparse
import os
import sys
import tempfile
import time

import numpy as np

from xyzflow.storage.folder import Folder
from xyzflow.storage.order import batch_indices
from xyzflow.storage.trajectories import Layout, TrajectoryStore

STEPS = (0, 10, 12, 17, 20, 25, 30, 33, 38, 40, 50)  # what the schedule 5,4,3,2 needs of 50
PAPER, DIGITS = (16, 16, 16), (1, 8, 8)  # 90 KB and 1.4 KB a trajectory
TARGET = 2000  # trajectories a second, at the paper's size
BATCH = 32


def fill(store: TrajectoryStore, count: int) -> float:
    """Trajectories written a second."""
    layout = store.layout
    states = np.random.default_rng(0).standard_normal((layout.shard_size, len(STEPS), *layout.shape), np.float32)
    started = time.perf_counter()
    for shard in store.missing(count):
        rows = store.rows(shard, count)
        store.write(shard, rows, states[: len(rows)], np.array(rows))
    return count / (time.perf_counter() - started)


def evict(folder: Folder) -> None:
    """Drop the store from the page cache, as a store larger than memory would be. Linux only."""
    for name in folder.files():
        with (folder.path / name).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_epoch(store: TrajectoryStore, count: int, seed: int) -> float:
    """Trajectories read a second, the shuffle included."""
    steps = -(-count // BATCH)
    started = time.perf_counter()
    for step in range(steps):
        indices = batch_indices(seed, step, BATCH, count)
        if not np.array_equal(store.read(indices)[1], indices):
            sys.exit("The store returned other rows than those asked for.")
    return steps * BATCH / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=8000, help="trajectories in each store")
    parser.add_argument("--directory", help="on the disk to measure; the temporary directory by default")
    arguments = parser.parse_args()
    print(
        f"{'format':<11}{'KB':>6}{'written/s':>11}{'read/s, disk':>14}{'read/s, cached':>16}{'ms a cached batch':>19}"
    )
    rates = []
    for shape in (PAPER, DIGITS):
        for format in ("zarr", "webdataset"):
            layout = Layout(shape, STEPS, tuple(1 - step / 50 for step in STEPS), 1000, format)
            with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
                store = TrajectoryStore.create(Folder(directory), layout, arguments.count)
                written = fill(store, arguments.count)
                evict(store.folder)
                cold, warm = (read_epoch(store, arguments.count, seed) for seed in (0, 1))
            size = 2 * len(STEPS) * np.prod(shape) / 1000
            print(f"{format:<11}{size:>6.1f}{written:>11,.0f}{cold:>14,.0f}{warm:>16,.0f}{1000 * BATCH / warm:>19.2f}")
            rates += [cold] * (shape == PAPER)
    if min(rates) < TARGET:
        sys.exit(f"Below the target of {TARGET:,} trajectories a second from disk at 90 KB.")


if __name__ == "__main__":
    main()
