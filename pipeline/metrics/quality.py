"""From features to the figures of one row."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.special import entr

from ...models.critics.frechet import frechet_distance, moments
from .extractor import Features, Head
from .neighbours import Manifold, precision_recall

MIN_IMAGES = 4
"""A point and its three neighbours."""
REAL_POINTS = 10_000  # behind precision and recall, as in ADM's protocol
SCORE_CHUNK = 5000
KID_SUBSET = 1000


@dataclass(frozen=True)
class Target:
    """What samples are compared with. It has no points when only its statistics are known."""

    mean: Tensor
    cov: Tensor
    points: Tensor | None = None
    manifold: Manifold | None = None

    @classmethod
    def of(cls, points: Tensor, device: torch.device, statistics: tuple[Tensor, Tensor] | None = None) -> Self:
        some = points[shuffled(len(points))[:REAL_POINTS]]
        return cls(*(statistics or moments(points)), points, Manifold.of(some.to(device)))


def scores(features: Features, target: Target, head: Head | None = None, labelled: bool = False) -> dict[str, float]:
    """Only the figures that can be had. `labelled` says that the labels number the head's classes."""
    points = features.points
    figures = {"frechet_distance": frechet_distance(*moments(points), target.mean, target.cov)}
    if head is not None:
        figures["inception_score"] = inception_score(points, head)
        if labelled:
            seen = torch.cat([logits.argmax(1) for logits in head.logits(points)])
            figures["class_accuracy"] = float((seen == features.labels).double().mean())
    if target.points is not None and target.manifold is not None:
        device = target.manifold.points.device
        figures["kid"] = kernel_distance(points, target.points, device)
        figures["precision"], figures["recall"] = precision_recall(Manifold.of(points.to(device)), target.manifold)
    return figures


def shuffled(count: int) -> Tensor:
    """One fixed order for each count. Files often come sorted by class."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def inception_score(points: Tensor, head: Head) -> float:
    """exp E[KL(p(y|x) ‖ p(y))], averaged over even, shuffled chunks of about 5,000."""
    values = []
    for rows in shuffled(len(points)).tensor_split(max(1, round(len(points) / SCORE_CHUNK))):
        # The mean KL is the entropy of p(y), less the mean entropy of p(y|x). Both add up over blocks.
        marginal, entropy = torch.zeros(len(head.weight), dtype=torch.float64), 0.0
        for logits in head.logits(points[rows]):
            p = logits.double().softmax(1)
            marginal += p.sum(0) / len(rows)
            entropy += float(entr(p).sum()) / len(rows)
        values.append((entr(marginal).sum() - entropy).exp())
    return float(torch.stack(values).mean())


def kernel_distance(generated: Tensor, real: Tensor, device: torch.device) -> float:
    """KID: the unbiased squared MMD under a cubic kernel, averaged over random subsets."""
    from torchmetrics.image.kid import poly_mmd

    size = min(KID_SUBSET, len(generated), len(real))
    # Enough subsets to see each point about twice: torchmetrics' 100 for 50,000 images.
    subsets = min(100, -(-2 * max(len(generated), len(real)) // size))
    generator = torch.Generator().manual_seed(0)

    def subset(points: Tensor) -> Tensor:
        return points[torch.randperm(len(points), generator=generator)[:size]].to(device, torch.float64)

    return float(torch.stack([poly_mmd(subset(real), subset(generated)) for _ in range(subsets)]).mean())
