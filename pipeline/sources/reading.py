"""Decodes a source on several threads, a bounded way ahead of whoever consumes it."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ..errors import PipelineError
from .decoding import Unreadable
from .source import Source

log = logging.getLogger(__name__)

MAX_THREADS = 16  # Pillow releases the GIL while it decodes and resizes
_BATCH_PIXELS = 32 * 256**2
_ENOUGH_TO_JUDGE = 20


class Batch(NamedTuple):
    span: range
    images: np.ndarray  # uint8 (n, C, H, W)
    labels: np.ndarray
    skipped: list[str]  # "name: reason" for each item of the span that is left out


def read_images(source: Source, image_shape: tuple[int, ...]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """uint8 (n, C, H, W) and labels, in the source's order. Unreadable images are logged and left out."""
    for batch in read_batches(source, image_shape, [range(len(source))]):
        if len(batch.labels):
            yield batch.images, batch.labels


def read_batches(source: Source, image_shape: tuple[int, ...], spans: Iterable[range]) -> Iterator[Batch]:
    """Each span in turn, in batches that never cross its end."""
    size = max(1, min(256, _BATCH_PIXELS // image_shape[-1] ** 2))
    pieces = (span[start : start + size] for span in spans for start in range(0, len(span), size))
    seen = skipped = 0
    for batch in _decoded(source, image_shape, pieces):
        seen, skipped = seen + len(batch.span), skipped + len(batch.skipped)
        if skipped == len(source) or (skipped >= _ENOUGH_TO_JUDGE and skipped > seen / 2 and batch.skipped):
            raise PipelineError(
                f"{skipped:,} of {seen:,} images tried in {source.name} cannot be read, such as {batch.skipped[0]}. "
                "Was the download or the copy finished?"
            )
        for item in batch.skipped:
            if item not in source.reported:
                source.reported.add(item)
                log.warning("Skipping %s", item)
        yield batch


def _decoded(source: Source, image_shape: tuple[int, ...], pieces: Iterable[range]) -> Iterator[Batch]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MAX_THREADS)
    pool, ahead = ThreadPoolExecutor(threads), deque[Future[Batch]]()
    try:
        for piece in pieces:
            ahead.append(pool.submit(_batch, source, image_shape, piece))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _batch(source: Source, image_shape: tuple[int, ...], span: range) -> Batch:
    images, kept, skipped = np.empty((len(span), *image_shape), np.uint8), list[int](), []
    for position in span:
        try:
            images[len(kept)] = source.pixels(position, image_shape)
            kept.append(position)
        except Unreadable as reason:
            skipped.append(f"{source.item_name(position)}: {reason}")
    return Batch(span, images[: len(kept)], source.labels[kept], skipped)
