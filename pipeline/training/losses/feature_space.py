"""A small space of the frozen teacher's features, in which to compare a student's samples with real data."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from ....models.critics.frechet import frechet_distance, moments
from ....models.model import Model
from ....models.noise import starting_noise
from ....models.teachers.base import Teacher
from ...ranks import Ranks
from ..real import Examples

DIMENSIONS = 96
REGIONS = 4  # the paper's patches
FITTED_ON = 2048
CHUNK_VALUES = 2**17


class FeatureSpace:
    """Whitened on real data. The evaluation uses other features, so choosing by these does not flatter its metrics."""

    def __init__(self, teacher: Teacher, data: Examples, samples: int, seed: int, ranks: Ranks) -> None:
        self.teacher, self.samples, self.seed, self.ranks = teacher, samples, seed, ranks
        self.chunk = min(chunk_size(teacher.shape), ranks.batches.sampled)
        count = min(samples, len(data))
        fitted = torch.cat(ranks.gather(self._real(data, min(count, FITTED_ON))[0]))
        self.centre, self.basis = (part.to(ranks.device) for part in ranks.broadcast(_whitening(fitted)))
        features, labels = self._real(data, count, whiten=True)
        self.labels = torch.cat(ranks.gather(labels))
        self.mean, self.covariance = moments(torch.cat(ranks.gather(features)))

    def state_dict(self) -> dict[str, Tensor]:
        """On another machine the whitening may come out with other signs, to which no running statistics would fit."""
        return {"centre": self.centre, "basis": self.basis, "mean": self.mean, "covariance": self.covariance}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            setattr(self, name, tensor.to(getattr(self, name).device, copy=True))

    def features(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Each block's, averaged over each quarter of its tokens. For a teacher that has none, small latents serve."""
        latents, labels = latents.to(self.ranks.device), labels.to(self.ranks.device)
        if not self.teacher.has_features:
            return adaptive_avg_pool2d(latents, min(16, latents.shape[-1])).flatten(1)
        blocks = self.teacher.features(latents, labels)
        return torch.cat([adaptive_avg_pool1d(x.float().transpose(1, 2), REGIONS).flatten(1) for x in blocks], dim=1)

    def whiten(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return (features - self.centre) @ self.basis

    @torch.no_grad()
    def distance(self, model: Model) -> float:
        """The Fréchet distance of the model's samples, from validation noise, to real data."""
        parts = [torch.empty(0, self.basis.shape[1])]
        for indices in self.ranks.chunks(self.samples, self.chunk):
            labels = self.labels[indices % len(self.labels)]
            noise = starting_noise("validate", self.seed, indices.tolist(), self.teacher.shape)
            with self.ranks.autocast():
                latents = model.sample_latents(labels, noise)
            latents = latents.clamp(-1, 1) if model.in_pixels else latents  # as the images will be
            parts.append(self.whiten(self.features(latents, labels)).cpu())
        samples = torch.cat(self.ranks.gather(torch.cat(parts)))
        return frechet_distance(*moments(samples), self.mean, self.covariance)

    @torch.no_grad()
    def _real(self, data: Examples, count: int, whiten: bool = False) -> tuple[Tensor, Tensor]:
        features, labels = [torch.empty(0)], [torch.empty(0, dtype=torch.long)]
        for indices in self.ranks.chunks(count, self.chunk):
            states, classes = data.read(indices, mirrored=indices % 2 == 1)
            part = self.features(states, classes)
            features.append((self.whiten(part) if whiten else part).cpu())
            labels.append(classes)
        return torch.cat(features), torch.cat(labels)


def chunk_size(shape: tuple[int, int, int]) -> int:
    return max(1, min(256, CHUNK_VALUES // int(np.prod(shape))))


def _whitening(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and a basis in which the leading principal components of the standardised features have variance 1."""
    centre, spread = features.mean(0), features.std(0).clamp_min(1e-6)
    standard = (features - centre) / spread
    # There are far more features than samples, so decompose the samples' Gram matrix.
    energy, vectors = torch.linalg.eigh((standard @ standard.T).double())
    keep = max(1, min(DIMENSIONS, len(features) // 4, int((energy > 1e-6 * energy[-1]).sum())))
    scaled = vectors[:, -keep:] / energy[-keep:].clamp_min(1e-12) * (len(features) - 1) ** 0.5
    return centre, standard.T @ scaled.float() / spread[:, None]
