"""Fréchet distance as a loss: statistics from a large running population, gradients from the batch."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

RIDGE = 1e-4  # the features are whitened, so their variances are near 1


class Population(nn.Module):
    """The running moments of generated points, beside the real ones. It starts as the real ones, with no loss.

    Moments are those of [point, 1], so one matrix holds the second moment and the mean.
    """

    target_mean: Tensor
    target_root: Tensor
    moments: Tensor
    newcomers: Tensor

    def __init__(self, mean: Tensor, covariance: Tensor, decay: float) -> None:
        super().__init__()
        self.decay = decay
        extended = pad(mean.double(), (0, 1), value=1.0)
        self.register_buffer("moments", pad(covariance.double(), (0, 1, 0, 1)) + extended.outer(extended))
        self.register_buffer("newcomers", torch.zeros_like(self.moments), persistent=False)
        self.register_buffer("target_mean", mean.double(), persistent=False)
        self.register_buffer("target_root", power(covariance.double(), 0.5), persistent=False)

    def loss(self, points: Tensor) -> Tensor:
        """The mean squared way to where optimal transport between the two Gaussians takes each point.

        Over the whole population this is the Fréchet distance, and so is its gradient.
        """
        mean = self.moments[-1, :-1]
        covariance = self.moments[:-1, :-1] - mean.outer(mean)
        goal = (points.detach().double() - mean) @ transport(covariance, self.target_root) + self.target_mean
        return (points - goal.to(points.dtype)).square().sum(1).mean()

    def add(self, points: Tensor, share: float) -> None:
        """These points are `share` of the step's batch. They count from the next `update`."""
        extended = pad(points.detach().double(), (0, 1), value=1.0)
        self.newcomers += share * extended.T @ extended / len(points)

    def update(self) -> None:
        self.moments.lerp_(self.newcomers, 1 - self.decay)
        self.newcomers.zero_()


def transport(covariance: Tensor, target_root: Tensor) -> Tensor:
    """The linear map that gives centred points the target's covariance, and moves them least."""
    return target_root @ power(target_root @ covariance @ target_root, -0.5) @ target_root


def power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp_min(RIDGE) ** exponent @ vectors.T
