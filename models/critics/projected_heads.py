"""A discriminator of small convolutional heads, one on each map of a frozen network's features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, leaky_relu, one_hot

WIDTH, SLOPE = 48, 0.2
CLASS_GAIN = 10  # a class's weights get few gradients, so they move further on each


class MapHead(nn.Module):
    """It gives a logit for each position, at the map's own resolution and at half of it."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.pointwise = nn.Conv2d(width, WIDTH, 1)
        self.residual, self.coarse = (nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(2))
        self.shared = nn.Parameter(torch.randn(2 * WIDTH))
        self.of_class = nn.Parameter(torch.zeros(classes, 2 * WIDTH))

    def forward(self, features: Tensor, labels: Tensor) -> list[Tensor]:
        x = leaky_relu(self.pointwise(features.movedim(3, 1)), SLOPE)
        x = x + leaky_relu(self.residual(x), SLOPE)
        own = one_hot(labels, len(self.of_class)).float() @ self.of_class  # a GPU sums an index's gradient in any order
        directions = ((self.shared + CLASS_GAIN * own) / math.sqrt(WIDTH))[..., None, None].chunk(2, 1)
        # No stride: on a 1×1 map in bfloat16, oneDNN leaves part of such a gradient unwritten.
        maps = x, leaky_relu(self.coarse(avg_pool2d(x, 2, ceil_mode=True)), SLOPE)
        return [(it * direction).sum(1).float() for it, direction in zip(maps, directions, strict=True)]


class ProjectedHeads(nn.Module):
    """Maps features, each (batch, row, column, width), and labels to several maps of logits."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(MapHead(width, classes) for width in widths)

    def forward(self, features: Sequence[Tensor], labels: Tensor) -> list[Tensor]:
        return [logits for head, x in zip(self.heads, features, strict=True) for logits in head(x, labels)]
