"""Real data as the networks see it."""

import numpy as np
import torch
from torch import Tensor

from ...models.autoencoder import from_uint8
from ...storage.artifacts import Artifact
from ...storage.images import ImageStore


class RealData:
    def __init__(self, artifact: Artifact, flip: bool, classes: int) -> None:
        self.store, self.flip, self.classes = ImageStore.open(artifact.folder), flip, classes

    def __len__(self) -> int:
        return len(self.store)

    def read(self, indices: np.ndarray, mirrored: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """States (n, C, H, W) and labels. `mirrored` counts only where the config asks for flips."""
        mirrored = mirrored if self.flip and mirrored is not None else np.zeros(len(indices), bool)
        if self.store.layout.latent_shape is None:
            images, labels = self.store.read_images(indices)
            states = from_uint8(torch.from_numpy(np.where(mirrored[:, None, None, None], images[..., ::-1], images)))
        else:
            views, labels = self.store.read_latents(indices)
            states = torch.from_numpy(views[np.arange(len(indices)), mirrored.astype(int)]).float()
        return states, torch.from_numpy(labels if self.classes > 1 else np.zeros_like(labels))
