"""The paper's GAN (Appendix A): heads on the features of the frozen teacher."""

import math
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ....models.critics.discriminator import Discriminator
from ....models.losses import discriminator_hinge_loss, generator_hinge_loss
from ...config.section import BatchSize, Rate, Section
from ..optimiser import Metrics, Optimiser, Stateful
from ..seeding import seeded
from .base import BalancedSettings, Loss, Setup


class DiscriminatorSettings(Section):
    discriminator_lr: Rate = Field(1e-3, description="The heads' learning rate")


class HingeSettings(BalancedSettings, DiscriminatorSettings):
    norm_group: BatchSize = Field(6, description="Samples that the heads' batch norm groups; divides the batch")


class HingeLoss(Loss):
    Settings = HingeSettings
    needs_teacher_features = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.teacher, self.unit = self.space.teacher, min(self.settings.norm_group, self.settings.batch_size)
        states, labels = (part.to(self.ranks.device) for part in setup.data.read(np.arange(1)))
        with torch.no_grad(), seeded(setup.seed):
            widths = [features.shape[-1] for features in self.teacher.features(states, labels)]
            self.discriminator = Discriminator(widths, self.teacher.condition(labels).shape[-1], self.unit)
        self.optimiser = Optimiser(self.discriminator.to(self.ranks.device), self.ranks, beta1=0.0)
        self.own_loss: Tensor | float = 0.0

    def __call__(self, fake: Tensor, real: Tensor, labels: Tensor, share: float) -> Tensor:
        fake_features = self.teacher.features(fake, labels)
        with torch.no_grad():
            real_features, condition = self.teacher.features(real, labels), self.teacher.condition(labels)
        with self.ranks.autocast():
            real_logits, fake_logits = (self.discriminator(x, condition) for x in (real_features, fake_features))
        own = share * discriminator_hinge_loss(real_logits, fake_logits)
        self.optimiser.gradients.backward(
            own, self.last, inputs=self.optimiser.parameters, retain_graph=fake.requires_grad
        )
        self.own_loss += own.detach()
        return generator_hinge_loss(fake_logits)

    def update(self) -> Metrics:
        self.optimiser.step(self.settings.discriminator_lr, clip=math.inf)
        self.discriminator.update_spectral_norms()
        loss, self.own_loss = self.own_loss, 0.0
        return {"discriminator_loss": loss}

    def state(self) -> dict[str, Stateful]:
        return super().state() | {"heads": self.discriminator, "heads_optimiser": self.optimiser}

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        super().check_settings(settings)
        batch, group = settings.batch_size, settings.norm_group
        if batch % min(group, batch):
            nearest = min((n for n in range(1, batch + 1) if batch % n == 0), key=lambda n: abs(n - group))
            raise ValueError(
                f"adversarial.norm_group {group} must divide adversarial.batch_size {batch}. "
                f"Try adversarial.norm_group={nearest}."
            )
