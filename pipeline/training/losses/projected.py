"""A projected GAN (Sauer et al., 2021): the hinge loss, with heads on the perceptual loss's frozen networks."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ....models.critics.projected_heads import ProjectedHeads
from ....models.losses import discriminator_hinge_loss, generator_hinge_loss
from ..optimiser import Metrics, Optimiser, Stateful
from ..seeding import seeded
from .base import Setup
from .feature_loss import FeatureLoss, FeatureSettings
from .hinge import DiscriminatorSettings


class ProjectedSettings(FeatureSettings, DiscriminatorSettings):
    pass


class ProjectedLoss(FeatureLoss):
    Settings = ProjectedSettings
    rates: ClassVar = {"lr": 1e-4, "muon_lr": 1.5e-3}
    momentum = 0.5

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.first = int(self.classifier_layers > 1)  # the classifier's first layer is little more than the pixels
        with seeded(setup.seed):
            self.heads = ProjectedHeads([len(it.covariance) for it in self.populations[self.first :]], self.classes)
        self.optimiser = Optimiser(self.heads.to(self.ranks.device), self.ranks, beta1=0.0)
        self.own_loss: Tensor | float = 0.0

    def __call__(self, fake: Tensor, real: Tensor, labels: Tensor, share: float) -> Tensor:
        """Real latents are decoded too, or the heads would learn the autoencoder's own faults."""
        real_logits, fake_logits = self._logits(real, labels), self._logits(fake, labels)
        own = share * torch.stack([*map(discriminator_hinge_loss, real_logits, fake_logits)]).mean()
        self.optimiser.gradients.backward(
            own, self.last, inputs=self.optimiser.parameters, retain_graph=fake.requires_grad
        )
        self.own_loss += own.detach()
        return torch.stack([*map(generator_hinge_loss, fake_logits)]).mean()

    def update(self) -> Metrics:
        self.optimiser.step(self.settings.discriminator_lr, clip=math.inf)
        loss, self.own_loss = self.own_loss, 0.0
        return {"discriminator_loss": loss}

    def state(self) -> dict[str, Stateful]:
        return super().state() | {"heads": self.heads, "heads_optimiser": self.optimiser}

    def _logits(self, states: Tensor, labels: Tensor) -> list[Tensor]:
        projected = self._projected(self._features(states, self._decoded(states)))
        with self.ranks.autocast():
            return self.heads(projected[self.first :], labels % self.classes)
