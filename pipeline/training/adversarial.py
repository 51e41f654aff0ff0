"""Fine-tuning against real data, with the regression loss still on (Appendix A)."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ...models.cache import DifferentiableCache
from ...models.discriminator import Discriminator
from ...models.losses import adaptive_weight, discriminator_hinge_loss, generator_hinge_loss
from ...models.model import Model
from ...models.noise import generator
from ...models.plan import plan
from ...models.sampling import result, rollout
from ...models.teachers.base import Teacher
from ...storage.trajectories import TrajectoryStore
from ..config import Config
from ..ranks import Ranks
from .feature_space import FeatureSpace
from .objective import Batch, Figures, Stateful
from .optimiser import Optimiser
from .real import RealData
from .regression import Regression
from .seeding import seeded


class FineTuning(Regression):
    score = "validation_distance"

    def __init__(
        self, model: Model, teacher: Teacher, store: TrajectoryStore, data: RealData, config: Config, ranks: Ranks
    ) -> None:
        super().__init__(model, store, config.adversarial, config, ranks)
        self.adversarial, self.teacher, self.data = config.adversarial, teacher, data
        self.unit = min(self.adversarial.norm_group, self.adversarial.batch_size)
        self.space = FeatureSpace(teacher, data, self.adversarial.validation_samples, self.seed, ranks)

        states, labels = (part.to(ranks.device) for part in data.read(np.arange(1)))
        with torch.no_grad(), seeded(self.seed):
            widths = [features.shape[-1] for features in teacher.features(states, labels)]
            self.discriminator = Discriminator(widths, teacher.condition(labels).shape[-1], self.unit)
        self.discriminator_optimiser = Optimiser(self.discriminator.to(ranks.device), ranks, beta1=0.0)

    def state(self) -> dict[str, Stateful]:
        heads: dict[str, Stateful] = {"heads": self.discriminator, "heads_optimiser": self.discriminator_optimiser}
        return super().state() | heads

    def batch(self, step: int) -> Batch:
        size, random = self.settings.batch_size, generator("adversarial", self.seed, step)
        real, labels = self.data.read(self.indices(step, len(self.data)), random.random(size)[self.rows] < 0.5)
        noise = torch.from_numpy(random.standard_normal((size, *self.model.grid.shape), np.float32)[self.rows])
        return super().batch(step) | {"real": real, "real_labels": labels, "noise": noise}

    def step(self, step: int, batch: Batch) -> Figures:
        started = step >= self.adversarial.start_step
        gradient = self.optimiser.gradient
        figures = self.backward(batch)
        regression, regression_pull = gradient.clone(), self._pull()
        gradient.zero_()
        figures |= self._contest(batch, started)

        weight = self.adversarial.weight * adaptive_weight(regression_pull, self._pull()) * started
        gradient.mul_(weight).add_(regression)
        self.discriminator_optimiser.step(self.adversarial.discriminator_lr, clip=math.inf)
        return figures | self.apply(step) | self.once(adversarial_weight=weight)

    def validate(self, model: Model) -> dict[str, float]:
        return super().validate(model) | {"validation_distance": self.space.distance(model)}

    def _pull(self) -> Tensor:
        """The whole batch's gradient at the output layer, so that every rank finds the same weight."""
        gradient = self.network.output.weight.grad
        assert gradient is not None
        return self.ranks.sum(gradient.clone())

    def _contest(self, batch: Batch, started: bool) -> Figures:
        """Gradients for both players, from the student's own rollout."""
        grid, calls = self.model.grid, plan(self.model.schedule, self.model.context)
        figures: Figures = defaultdict(float)
        self.discriminator.update_spectral_norms()
        for share, part in self.parts(batch):
            labels, noise = part["real_labels"], grid.split(part["noise"])
            with torch.set_grad_enabled(started):
                with self.ranks.autocast():
                    drawn = grid.join(result(rollout(self.network, calls, DifferentiableCache(), noise, labels)))
                fake = self.teacher.features(drawn, labels)
            with torch.no_grad():
                real, condition = self.teacher.features(part["real"], labels), self.teacher.condition(labels)
            with self.ranks.autocast():
                real_logits, fake_logits = self.discriminator(real, condition), self.discriminator(fake, condition)
            student_loss = share * generator_hinge_loss(fake_logits)
            heads_loss = share * discriminator_hinge_loss(real_logits, fake_logits)
            heads_loss.backward(inputs=self.discriminator_optimiser.parameters, retain_graph=started)
            if started:
                student_loss.backward(inputs=self.optimiser.parameters)
            figures["generator_loss"] += student_loss.detach()
            figures["discriminator_loss"] += heads_loss.detach()
        return figures
