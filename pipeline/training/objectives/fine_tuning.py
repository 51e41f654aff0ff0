"""Fine-tuning against real data, with the regression loss still on (Appendix A)."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ....models.losses import adaptive_weight, retraced
from ....models.model import Model
from ....models.noise import generator
from ....models.sampling import result
from ....models.teachers.base import Teacher
from ....storage.trajectories import TrajectoryStore
from ...config.schema import Config
from ...ranks import Ranks
from ..losses.feature_space import FeatureSpace
from ..losses.hinge import Critic, Heads, Matching
from ..real import RealData
from ..seeding import seeded
from .base import Batch, Figures, Stateful
from .regression import Regression


class FineTuning(Regression):
    score = "validation_distance"

    def __init__(
        self, model: Model, teacher: Teacher, store: TrajectoryStore, data: RealData, config: Config, ranks: Ranks
    ) -> None:
        settings = config.adversarial
        super().__init__(model, store, settings, config, ranks)
        self.adversarial, self.teacher, self.data = settings, teacher, data
        self.space = FeatureSpace(teacher, data, settings.validation_samples, self.seed, ranks)
        with seeded(self.seed):
            self.critic: Critic = (
                Heads(self.space, data.read(np.arange(1)), settings)
                if settings.loss == "hinge"
                else Matching(self.space, settings)
            )
        self.unit = self.critic.unit

    def state(self) -> dict[str, Stateful]:
        return super().state() | {"feature_space": self.space} | self.critic.state()

    def batch(self, step: int) -> Batch:
        size, random = self.settings.batch_size, generator("adversarial", self.seed, step)
        real, labels = self.data.read(self.indices(step, len(self.data)), random.random(size)[self.rows] < 0.5)
        noise = torch.from_numpy(random.standard_normal((size, *self.model.grid.shape), np.float32)[self.rows])
        return super().batch(step) | {"real": real, "real_labels": labels, "noise": noise}

    def learn(self, step: int, batch: Batch) -> Figures:
        started = step >= self.adversarial.start_step
        gradient = self.optimiser.gradient
        figures = self.backward(batch)
        regression, regression_pull = gradient.clone(), self._pull()
        gradient.zero_()
        figures |= self._contest(batch, started)

        weight = self.adversarial.weight * adaptive_weight(regression_pull, self._pull()) * started
        gradient.mul_(weight).add_(regression)
        self.critic.learn()
        return figures | self.apply(step) | self.once(adversarial_weight=weight)

    def validate(self, model: Model) -> dict[str, float]:
        return super().validate(model) | {"validation_distance": self.space.distance(model)}

    def _pull(self) -> Tensor:
        """The whole batch's gradient at the output layer, so that every rank finds the same weight."""
        gradient = self.network.output.weight.grad
        assert gradient is not None
        return self.ranks.sum(gradient.clone())

    def _contest(self, batch: Batch, started: bool) -> Figures:
        """The critic judges the student's own rollout, as at inference."""
        model = self.model
        figures: Figures = defaultdict(float)
        for share, part in self.parts(batch):
            labels = part["real_labels"]
            with self.ranks.autocast():
                own = model.trajectory(labels, part["noise"], self.schedule)
                drawn = retraced(self.network, own, labels, self.schedule, model.context) if started else result(own)
            fake = self.teacher.features(model.grid.join(drawn), labels)
            loss, critics = self.critic.judge(fake, part["real"], labels, share)
            if started:
                loss.backward(inputs=self.optimiser.parameters)
            for name, value in {"generator_loss": loss.detach(), **critics}.items():
                figures[name] += value
        return figures
