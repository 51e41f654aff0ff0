"""Fine-tuning against real data (Appendix A). A `Loss` judges the student's own samples, made as at inference."""

from copy import copy

import numpy as np
import torch
from torch import Tensor

from ....models.losses import adaptive_weight
from ....models.model import Model
from ....models.noise import generator
from ...config.schema import Config
from ..gradients import gradients_of
from ..losses.base import Setup
from ..losses.table import loss_named
from ..optimiser import Metrics, Stateful
from ..seeding import seeded
from .base import Batch
from .regression import Imitation, Regression


class FineTuning(Regression):
    score = "validation_distance"

    def __init__(self, setup: Setup, imitation: Imitation, config: Config) -> None:
        self.adversarial, self.data = config.adversarial, setup.data
        with seeded(config.seed):
            self.critic = critic = loss_named(config.adversarial.loss).build(setup)
        self.unit, self.momentum, self.slack = critic.unit, critic.momentum, critic.slack
        student = copy(setup.student)
        student.bounded = critic.bounded and student.in_pixels
        super().__init__(student, imitation, setup.store, config.adversarial, config, setup.ranks)

    def state(self) -> dict[str, Stateful]:
        return super().state() | self.critic.state()

    def begin(self) -> None:
        self.critic.begin()

    def batch(self, step: int) -> Batch:
        size, random = self.settings.batch_size, generator("adversarial", self.seed, step)
        balanced = self.critic.with_regression
        flips = random.random(size) if balanced else None  # the order of these numbers is part of every result
        noise = torch.from_numpy(random.standard_normal((size, *self.model.shape), np.float32)[self.rows])
        mirrored = (random.random(size) if flips is None else flips)[self.rows] < 0.5
        real, labels = self.data.read(self.indices(step, len(self.data)), mirrored)
        own = {"real": real, "real_labels": labels, "real_conditions": self.model.condition.of_labels(labels)}
        own |= {name: torch.from_numpy(drawn[self.rows]) for name, drawn in self.critic.draw(random, size).items()}
        return (super().batch(step) if balanced else {}) | own | {"noise": noise}

    def learn(self, step: int, batch: Batch) -> Metrics:
        if not self.critic.with_regression:
            # At the first step a loss has seen no sample, and the optimisers would make a whole step of rounding error.
            metrics: Metrics = {"loss": self._judge(batch, learning=step > 0)}
            return metrics | self.critic.update() | self.apply(step)

        metrics = self.backward(batch)
        if step < self.adversarial.start_step:
            metrics |= {"generator_loss": self._judge(batch, learning=False)} | self.once(adversarial_weight=0.0)
        else:
            metrics |= self._add_balanced_gradient(batch)
        return metrics | self.critic.update() | self.apply(step)

    def validate(self, model: Model) -> dict[str, float]:
        return super().validate(model) | {self.score: self.critic.distance(model)}

    def _add_balanced_gradient(self, batch: Batch) -> Metrics:
        """The weight needs both losses' gradients over the whole batch. Each rank then mixes only its own shard."""
        own, regression_at_output = gradients_of(self.optimiser.own), self._gradient_at_output()
        regression = [gradient.clone() for gradient in own]
        self.optimiser.gradients.clear()
        loss = self._judge(batch, learning=True)
        weight = self.adversarial.weight * adaptive_weight(regression_at_output, self._gradient_at_output())
        if own:
            torch._foreach_mul_(own, weight)
            torch._foreach_add_(own, regression)
        return {"generator_loss": loss} | self.once(adversarial_weight=weight)

    def _gradient_at_output(self) -> Tensor:
        """Of the whole batch, so that every rank finds the same weight."""
        self.optimiser.gradients.average()
        (mean,) = gradients_of([self.network.output_weight()])
        return self.ranks.count * mean

    def _judge(self, batch: Batch, learning: bool) -> Tensor | float:
        """The critic's loss, whose gradient is added to the student's if that is `learning`."""
        total: Tensor | float = 0.0
        for share, part, last in self.parts(batch):
            with self.ranks.autocast():
                fake = self._samples(part["real_conditions"], part["noise"], learning)
            self.critic.part, self.critic.last = part, last
            loss = share * self.critic(fake, part["real"], part["real_labels"], share)
            if learning:
                self.optimiser.gradients.backward(loss, last, inputs=self.optimiser.parameters)
            total += loss.detach()
        return total

    def _samples(self, conditions: Tensor, noise: Tensor, learning: bool) -> Tensor:
        if not self.critic.with_regression:
            return self.variant.rollout(conditions, noise)
        if learning:
            return self.imitation.samples(self.variant, conditions, noise)
        return self.variant.sampler()(conditions, noise)
