"""A fine-tuning loss of your own, in full: the energy distance between samples and real images.

xyzflow run digits --workdir runs/digits --set adversarial.loss=examples/energy_loss.py:build
"""

import torch
from torch import Tensor

from xyzflow.pipeline.training.losses.base import Loss, Setup


class EnergyLoss(Loss):
    def __init__(self, setup: Setup, group: int) -> None:
        super().__init__(setup)
        self.unit = group  # these samples stay together, so the result is the same on any number of processes

    def __call__(self, fake: Tensor, real: Tensor, labels: Tensor, share: float) -> Tensor:
        """2 E|x − y| − E|x − x′|, within each group, in the whitened features that the stage validates in."""
        x, y = (self.space.whiten(self.space.features(images, labels)) for images in (fake, real))
        x, y = x.unflatten(0, (-1, self.unit)), y.unflatten(0, (-1, self.unit))
        among_samples = torch.cdist(x, x).mean() * self.unit / (self.unit - 1)  # without each sample and itself
        return 2 * torch.cdist(x, y).mean() - among_samples


def build(setup: Setup, group: int = 4) -> Loss:
    """`adversarial.options` arrive as keyword arguments."""
    if group < 2 or setup.settings.batch_size % group:
        raise ValueError(f"group must be 2 or more, and divide adversarial.batch_size, unlike {group}")
    return EnergyLoss(setup, group)
