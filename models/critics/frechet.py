"""The Fréchet distance between two Gaussians. On Inception's features, and only there, it is FID."""

import math

import torch
from torch import Tensor, nn

BLOCK = 4096


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and unbiased covariance of (N, D) features, in float64, without a float64 copy of them all."""
    blocks = features.split(BLOCK)
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / len(features)
    scatter = mean.new_zeros(len(mean), len(mean))
    for block in blocks:
        centred = block.double() - mean
        scatter.addmm_(centred.T, centred)
    return mean, scatter / (len(features) - 1)


def frechet_distance(mean1: Tensor, cov1: Tensor, mean2: Tensor, cov2: Tensor) -> float:
    """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁ Σ₂)^½), on float64 tensors. The covariances may be singular."""
    from torchmetrics.image.fid import FrechetInceptionDistance  # here, so that sampling needs only torch

    if not all(tensor.isfinite().all() for tensor in (mean1, cov1, mean2, cov2)):
        return math.nan  # LAPACK's `eigvals` can crash on such input
    identity = nn.Identity()
    identity.num_features = len(mean1)  # type: ignore[assignment]
    metric = FrechetInceptionDistance(identity, sync_on_compute=False).to(mean1.device)
    # The metric keeps Σx and Σxxᵀ. Two points at a mean have no spread, so what is added to Σxxᵀ is the covariance.
    # Moving both means by μ₂ leaves the distance as it is, and keeps large means from rounding the covariances.
    metric.update((mean1 - mean2).expand(2, -1), real=False)
    metric.update(torch.zeros_like(mean2).expand(2, -1), real=True)
    metric.fake_features_cov_sum += cov1
    metric.real_features_cov_sum += cov2
    return max(float(metric.compute()), 0.0)
