"""What training takes for the truth, as the networks see it: real images, or else the teacher's own samples."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from ...models.autoencoder import from_uint8
from ...models.model import Model
from ...storage.artifacts import Artifact
from ...storage.images import ImageStore
from ...storage.trajectories import TrajectoryStore


class Examples(ABC):
    pictured: int
    """How many, from the first on, `pixels` can give."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: np.ndarray, mirrored: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """States (n, C, H, W) and labels. `mirrored` counts only where the config asks for flips."""

    @abstractmethod
    def pixels(self, indices: np.ndarray, mirrored: np.ndarray | None = None) -> Tensor:
        """The images of those states, from −1 to 1."""


class RealData(Examples):
    def __init__(self, artifact: Artifact, flip: bool, classes: int, first_caption: int | None = None) -> None:
        """For a text-conditioned model, `first_caption` is where the images' captions start among its prompts."""
        self.store, self.flip, self.classes = ImageStore.open(artifact.folder), flip, classes
        self.first_caption = first_caption
        self.pictured = self.store.image_count

    def __len__(self) -> int:
        return len(self.store)

    def read(self, indices: np.ndarray, mirrored: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        if self.store.layout.latent_shape is None:
            states, labels = self._images(indices, mirrored)
        else:
            views, labels = self.store.read_latents(indices)
            states = torch.from_numpy(
                views[np.arange(len(indices)), self._flips(indices, mirrored).astype(int)]
            ).float()
        if self.first_caption is not None:
            return states, torch.from_numpy(labels + self.first_caption)
        return states, torch.from_numpy(labels if self.classes > 1 else np.zeros_like(labels))

    def pixels(self, indices: np.ndarray, mirrored: np.ndarray | None = None) -> Tensor:
        return self._images(indices, mirrored)[0]

    def _images(self, indices: np.ndarray, mirrored: np.ndarray | None) -> tuple[Tensor, np.ndarray]:
        (images, labels), flips = self.store.read_images(indices), self._flips(indices, mirrored)
        return from_uint8(torch.from_numpy(np.where(flips[:, None, None, None], images[..., ::-1], images))), labels

    def _flips(self, indices: np.ndarray, mirrored: np.ndarray | None) -> np.ndarray:
        return mirrored if self.flip and mirrored is not None else np.zeros(len(indices), bool)


class TeacherSamples(Examples):
    """The last states of some stored trajectories. Pixels are clamped, as the student's are."""

    def __init__(self, store: TrajectoryStore, rows: range, student: Model) -> None:
        self.store, self.rows, self.pictured = store, rows, len(rows)
        self.autoencoder, self.in_pixels = student.autoencoder, student.in_pixels

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: np.ndarray, mirrored: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        states, labels = self.store.read(self.rows.start + indices)
        samples = torch.from_numpy(states[:, -1]).float()
        return samples.clamp(-1, 1) if self.in_pixels else samples, torch.from_numpy(labels)

    def pixels(self, indices: np.ndarray, mirrored: np.ndarray | None = None) -> Tensor:
        states, _ = self.read(indices)
        return states if self.autoencoder is None else self.autoencoder.decode(states)
