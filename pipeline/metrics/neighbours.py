"""Nearest-neighbour metrics: precision and recall (Kynkäänniemi et al. 2019), and the distance to training images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...models.fast.matmul import has_int8
from .image_sets import ImageSet

K = 3
BLOCK_DISTANCES = 2**24
"""Distances held at once: 64 MB, where 50,000 against 50,000 would take 10 GB."""
QUERIES = 2000  # images whose nearest training image is searched for
MAX_TRAINING_VALUES = 2**28
"""Larger training sets would take longer to search than all the rest of an evaluation."""
MOST_INT8_VALUES = 2**15  # of an image, whose squared distances then fit in int32


@dataclass(frozen=True)
class Manifold:
    """The union of balls that reach from each point to its K-th nearest neighbour."""

    points: Tensor
    squared_radii: Tensor

    @classmethod
    def of(cls, points: Tensor) -> Self:
        radii = points.new_empty(len(points))
        for rows, distances in _squared_distances(points, points):
            radii[rows] = distances.topk(K + 1, largest=False).values[:, K]  # the nearest is the point itself
        return cls(points, radii)


def precision_recall(generated: Manifold, real: Manifold) -> tuple[float, float]:
    """The share of generated points on the real manifold, and of real points on the generated one."""
    precise = 0
    recalled = torch.zeros_like(real.squared_radii, dtype=torch.bool)
    for rows, distances in _squared_distances(generated.points, real.points):
        precise += int((distances <= real.squared_radii).any(1).sum())
        recalled |= (distances <= generated.squared_radii[rows, None]).any(0)
    return precise / len(generated.points), int(recalled.sum()) / len(real.points)


def can_search(training: ImageSet) -> bool:
    channels, height, width = training.shape
    return training.count * channels * height * width <= MAX_TRAINING_VALUES


def distance_to_training(images: ImageSet, training: ImageSet) -> float:
    """The median distance to the nearest training image. It is in pixels, since a loss may have fitted the features."""
    queries = torch.cat([batch for batch, _ in images.first(QUERIES).batches()]).flatten(1)
    nearest = [_least_squared_distances(queries, batch.flatten(1)) for batch, _ in training.batches()]
    return float(torch.stack(nearest).amin(0).double().sqrt().median())


def _least_squared_distances(xs: Tensor, ys: Tensor) -> Tensor:
    """From each row of `xs` to its nearest in `ys`. Both are uint8, so whole numbers give it exactly."""
    if not has_int8(xs.device) or not 1 < xs.shape[1] <= MOST_INT8_VALUES:  # `_int_mm` is wrong for 1
        return torch.cdist(xs.double(), ys.double()).amin(1).square()
    xs, ys = (side.bitwise_xor(128).view(torch.int8) for side in (xs, ys))  # less 128
    x_norms, y_norms = (side.int().square_().sum(1, dtype=torch.int32) for side in (xs, ys))
    return torch.add(y_norms, torch._int_mm(xs, ys.T), alpha=-2).amin(1) + x_norms


def _squared_distances(xs: Tensor, ys: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The distances of each block of `xs` to all `ys`. A block is overwritten by the next."""
    norms = torch.linalg.vector_norm(ys, dim=1).square()
    size = min(len(xs), max(1, BLOCK_DISTANCES // len(ys)))
    buffer = xs.new_empty(size, len(ys))
    for start in range(0, len(xs), size):
        block = xs[start : start + size]
        distances = torch.addmm(norms, block, ys.T, alpha=-2, out=buffer[: len(block)])
        yield slice(start, start + size), distances.add_(block.square().sum(1, keepdim=True))
