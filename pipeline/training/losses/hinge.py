"""What tells the student how its own samples differ from real data. Both look at the frozen teacher's features."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ....models.critics.discriminator import Discriminator
from ....models.critics.population import Population
from ....models.losses import discriminator_hinge_loss, generator_hinge_loss
from ...config.method import Adversarial
from ..objectives.base import Figures, Stateful
from ..optimiser import Optimiser
from .feature_space import FeatureSpace, pooled


class Critic(ABC):
    unit = 1
    """Samples that must be judged together."""

    @abstractmethod
    def judge(self, fake: list[Tensor], real: Tensor, labels: Tensor, share: float) -> tuple[Tensor, Figures]:
        """The student's loss, from its samples' features. They are `share` of the global batch."""

    @abstractmethod
    def learn(self) -> None:
        """From all that the ranks have judged in this step."""

    @abstractmethod
    def state(self) -> dict[str, Stateful]: ...


class Heads(Critic):
    """The paper's discriminator (Appendix A)."""

    def __init__(self, space: FeatureSpace, example: tuple[Tensor, Tensor], settings: Adversarial) -> None:
        self.teacher, self.ranks, self.lr = space.teacher, space.ranks, settings.discriminator_lr
        self.unit = min(settings.norm_group, settings.batch_size)
        states, labels = (part.to(self.ranks.device) for part in example)
        with torch.no_grad():
            widths = [features.shape[-1] for features in self.teacher.features(states, labels)]
            self.discriminator = Discriminator(widths, self.teacher.condition(labels).shape[-1], self.unit)
        self.optimiser = Optimiser(self.discriminator.to(self.ranks.device), self.ranks, beta1=0.0)

    def judge(self, fake: list[Tensor], real: Tensor, labels: Tensor, share: float) -> tuple[Tensor, Figures]:
        with torch.no_grad():
            features, condition = self.teacher.features(real, labels), self.teacher.condition(labels)
        with self.ranks.autocast():
            real_logits, fake_logits = self.discriminator(features, condition), self.discriminator(fake, condition)
        own = share * discriminator_hinge_loss(real_logits, fake_logits)
        own.backward(inputs=self.optimiser.parameters, retain_graph=fake[0].requires_grad)
        return share * generator_hinge_loss(fake_logits), {"discriminator_loss": own.detach()}

    def learn(self) -> None:
        self.optimiser.step(self.lr, clip=math.inf)
        self.discriminator.update_spectral_norms()

    def state(self) -> dict[str, Stateful]:
        return {"heads": self.discriminator, "heads_optimiser": self.optimiser}


class Matching(Critic):
    """The Fréchet distance between a running population of the student's samples and real data."""

    def __init__(self, space: FeatureSpace, settings: Adversarial) -> None:
        self.space, self.ranks, self.decay = space, space.ranks, settings.population_decay
        self.population = self._real()

    def judge(self, fake: list[Tensor], real: Tensor, labels: Tensor, share: float) -> tuple[Tensor, Figures]:
        points = self.space.whiten(pooled(fake))
        self.population.add(points, share)
        return share * self.population.loss(points), {}

    def learn(self) -> None:
        self.ranks.sum(self.population.newcomers)
        self.population.update()

    def state(self) -> dict[str, Stateful]:
        return {"population": self}

    def state_dict(self) -> dict[str, Tensor]:
        return self.population.state_dict()

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.population = self._real()  # the space has been restored before it
        self.population.load_state_dict(tensors)

    def _real(self) -> Population:
        return Population(self.space.mean, self.space.covariance, self.decay).to(self.ranks.device)
