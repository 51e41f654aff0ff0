"""The distance from a sample to the nearest real example, which is large for one that is malformed."""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss


class Exemplars:
    def __init__(self, features: Tensor, labels: Tensor) -> None:
        self.labels, order = labels.sort(stable=True)
        self.points = features.flatten(1)[order]
        self.norms = self.points.square().sum(1)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean square to each one's nearest example of its class, or of any class if its own has none."""
        points, nearest = features.flatten(1), self._by_class if labels.is_cpu else self._at_once
        return mse_loss(points, self.points[nearest(points.detach(), labels)])

    def _at_once(self, points: Tensor, labels: Tensor) -> Tensor:
        distances = self.norms - 2 * points @ self.points.T  # less a constant for each row
        own = labels[:, None] == self.labels
        return distances.masked_fill_(~own & own.any(1, keepdim=True), torch.inf).argmin(1)

    def _by_class(self, points: Tensor, labels: Tensor) -> Tensor:
        """It measures no distance to other classes, but reads the labels, for which a GPU's host would wait."""
        nearest, classes = torch.empty_like(labels), labels.unique()
        starts, stops = (torch.searchsorted(self.labels, classes, right=right).tolist() for right in (False, True))
        for label, start, stop in zip(classes, starts, stops, strict=True):
            own, rows = slice(start, stop) if start < stop else slice(0, None), labels == label
            distances = torch.addmm(self.norms[own, None], self.points[own], points[rows].T, alpha=-2)
            nearest[rows] = own.start + distances.argmin(0)
        return nearest
