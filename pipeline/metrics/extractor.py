"""What a feature extractor is, and what it gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import PipelineError
from ..progress import progress
from .image_sets import ImageSet


@dataclass(frozen=True)
class Features:
    points: Tensor  # (N, D)
    labels: Tensor  # (N,), as the images came
    logits: Tensor | None = None

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Tensor) -> "Features":
        return Features(self.points[rows], self.labels[rows], None if self.logits is None else self.logits[rows])


class Extractor(ABC):
    name: str
    """Shown with every figure."""
    fingerprint: str
    """Of its weights."""
    distance = "FD"
    classes: tuple[str, ...] | None = None
    """What its logits stand for, where they can be matched with labels."""
    batch_size = 64

    @abstractmethod
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Points and logits of uint8 (n, C, H, W), in float32, on the images' device."""

    @torch.no_grad()
    def features(self, images: ImageSet, device: torch.device) -> Features:
        points, logits, labels = [], [], []
        with progress(f"features, {images.name}", images.count, shown=images.count > 1000) as bar:
            for batch, batch_labels in images.batches():
                labels.append(batch_labels)
                for part in batch.split(self.batch_size):
                    part_points, part_logits = self(part.to(device))
                    if not part_points.isfinite().all():
                        raise PipelineError(f"{self.name} gives features that are not finite. Check its weights.")
                    points.append(part_points.cpu())
                    logits += [] if part_logits is None else [part_logits.cpu()]
                    bar.advance(len(part))
        return Features(torch.cat(points), torch.cat(labels), torch.cat(logits) if logits else None)
