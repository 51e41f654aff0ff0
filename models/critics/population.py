"""Matching one layer of features to real data's: each class's mean, and the covariance within classes.

Points are (image, position, width). Every position counts as a sample, so a small batch tells much about texture.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

DIMENSIONS = 96
CLASS_RATE = 0.05  # what each image adds to its class's running mean
DRIFT_RATE = 0.3  # what a step adds to all of them: a mean that lags behind the student makes it oscillate
POINTS_PER_DIMENSION = 16  # behind the running covariance
FASTEST = 0.4


def class_moments(points: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The sum, over images, of the second moment of [point, one-hot class]. Sums of batches and ranks just add."""
    marks = one_hot(labels, classes).to(points.dtype)[:, None].expand(-1, points.shape[1], -1)
    extended = torch.cat([points.detach(), marks], dim=2).flatten(0, 1)
    return (extended.T @ extended).double() / points.shape[1]


def class_statistics(moments: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each class's count and mean, and the covariance within classes."""
    counts, sums = moments[-classes:, -classes:].diagonal(), moments[-classes:, :-classes]
    means = sums / counts.clamp_min(1)[:, None]
    return counts, means, (moments[:-classes, :-classes] - means.T @ sums) / counts.sum()


class ClassPopulation(nn.Module):
    """The running statistics of generated points, beside the real ones. After `fit` they are equal, with no loss."""

    centre: Tensor
    basis: Tensor
    target_means: Tensor
    target_root: Tensor
    means: Tensor
    covariance: Tensor
    newcomers: Tensor

    def __init__(self, positions: int, width: int, classes: int) -> None:
        super().__init__()
        self.positions, self.classes, kept = positions, classes, min(width, DIMENSIONS)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("basis", torch.eye(width, kept))
        for name in "target_means", "means":
            self.register_buffer(name, torch.zeros(classes, kept).double())
        for name in "target_root", "covariance":
            self.register_buffer(name, torch.eye(kept).double())
        self.register_buffer("newcomers", torch.zeros(kept + classes, kept + classes).double(), persistent=False)

    def fit(self, moments: Tensor) -> None:
        """To the `class_moments` of real features.

        They are whitened halfway: unwhitened, only a few directions would count, and fully, noise would count as much.
        """
        counts, means, within = class_statistics(moments, self.classes)
        shares = counts / counts.sum()
        centre = shares @ means
        means = (means - centre) * (counts > 0)[:, None]
        variances, axes = torch.linalg.eigh(within + means.T * shares @ means)
        variances, axes = variances[-len(self.covariance) :].clamp_min(1e-12), axes[:, -len(self.covariance) :]
        scales = (variances + variances.mean() / 100) ** -0.25
        basis = axes * scales / (variances * scales**2).mean().sqrt()
        self.centre.copy_(centre)
        self.basis.copy_(basis)
        self.means.copy_(self.target_means.copy_(means @ basis))
        self.target_root.copy_(power(self.covariance.copy_(basis.T @ within @ basis), 0.5))

    def project(self, features: Tensor) -> Tensor:
        return (features.float() - self.centre) @ self.basis

    def loss(self, points: Tensor, labels: Tensor) -> Tensor:
        """The mean squared way to where optimal transport takes each point. They count from the next `update`."""
        offsets = points.detach() - self.means[labels, None].to(points.dtype)
        self.newcomers += class_moments(offsets, labels, self.classes)
        moved = offsets @ transport(self.covariance, self.target_root).to(points.dtype)
        return (points - moved - self.target_means[labels, None].to(points.dtype)).square().mean()

    def update(self) -> None:
        counts, offsets, _ = class_statistics(self.newcomers, self.classes)
        images, width = float(counts.sum()), len(self.covariance)
        drift = counts @ offsets / images
        self.means += DRIFT_RATE * drift + (1 - (1 - CLASS_RATE) ** counts[:, None]) * (offsets - drift)
        rate = min(FASTEST, images * self.positions / (POINTS_PER_DIMENSION * width))
        self.covariance.lerp_(self.newcomers[:width, :width] / images, rate)
        self.newcomers.zero_()

    def distance(self, moments: Tensor) -> float:
        """The Fréchet distance, for each dimension, of projected points with these `class_moments`."""
        counts, means, within = class_statistics(moments, self.classes)
        root = self.target_root
        cross = torch.linalg.eigvalsh(root @ within @ root).clamp_min(0).sqrt().sum()
        apart = counts @ (means - self.target_means).square().sum(1) / counts.sum()
        return float(apart + within.trace() + root.square().sum() - 2 * cross) / len(root)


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
