"""The Fréchet distance between two Gaussians. On Inception's features, and only there, it is FID."""

import torch
from torch import Tensor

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
    # With Σ₁ = R Rᵀ, the symmetric Rᵀ Σ₂ R has the eigenvalues of Σ₁ Σ₂, so no complex root is needed.
    values, vectors = torch.linalg.eigh(cov1)
    root = vectors * values.clamp(min=0).sqrt()
    cross = torch.linalg.eigvalsh(root.T @ cov2 @ root).clamp(min=0).sqrt().sum()
    return float(((mean1 - mean2).square().sum() + cov1.trace() + cov2.trace() - 2 * cross).clamp(min=0))
