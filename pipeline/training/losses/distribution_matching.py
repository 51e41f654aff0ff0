"""DMD2 (Yin et al., 2024): the student's samples move along the teacher's score, less their own."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ....models.losses import distribution_matching_loss
from ...config.adversarial import DistributionMatchingSettings
from ...memory import Cost
from ..footprint import Footprint, Step
from ..optimiser import Metrics, Optimiser, Stateful
from ..real import TeacherSamples
from ..weights import TrainedWeights
from .base import Loss, Setup
from .projected import ProjectedLoss

SLACK = 2.0
"""It follows the teacher's score, so a better student may lie further from the samples that regression has copied."""


class DistributionMatchingLoss(Loss):
    Settings = DistributionMatchingSettings
    rates: ClassVar = {"lr": 2e-4, "muon_lr": 2e-3}
    tuned_width = 64
    momentum = 0.5
    needs_real_data = with_regression = False
    needs_teacher_score = builds_guidance_in = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.teacher = setup.load_teacher().score(setup.guidance)
        self.learner = self.teacher.learner(setup.student.network.lora_rank)
        muon = self.learner.hidden_matrices() if self.settings.muon_lr else []
        self.optimiser = Optimiser(self.learner, self.ranks, beta1=self.momentum, muon=muon)
        self.gan = ProjectedLoss(setup) if self.settings.gan_weight else None
        if isinstance(setup.data, TeacherSamples):
            self.slack = SLACK
        self.seen: list[tuple[Tensor, dict[str, Tensor], float, bool]] = []

    def draw(self, random: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        """For the student's step, and then for each of the second network's."""
        noisings = size, 1 + self.settings.score_steps
        noise = random.standard_normal((*noisings, *self.setup.student.shape), np.float32)
        levels = random.random((*noisings, self.teacher.patches), np.float32)
        return {"score_noise": noise, "score_levels": self.settings.max_noise * levels}

    def __call__(self, fake: Tensor, real: Tensor, labels: Tensor, share: float) -> Tensor:
        self.seen.append((fake.detach(), self.part, share, self.last))
        with torch.no_grad():
            errors = [self._errors(score, fake.detach(), self.part, 0) for score in (self.teacher, self.learner)]
        loss = distribution_matching_loss(fake, *errors)
        if self.gan is None:
            return loss
        self.gan.last = self.last
        return loss + self.settings.gan_weight * self.gan(fake, real, labels, share)

    def update(self) -> Metrics:
        """The second network learns to denoise this step's samples, under other noise each time."""
        settings, total = self.settings, torch.zeros((), device=self.ranks.device)
        self.learner.recompute = self.setup.student.network.recompute
        for noising in range(1, 1 + settings.score_steps):
            for samples, part, share, last in self.seen:
                loss = share * self._errors(self.learner, samples, part, noising).square().mean()
                self.optimiser.gradients.backward(loss, last)
                total += loss.detach()
            ratio = settings.score_lr_ratio
            self.optimiser.step(ratio * settings.lr, settings.clip, ratio * (settings.muon_lr or 0))
        self.seen = []
        return {"score_loss": total / settings.score_steps} | (self.gan.update() if self.gan else {})

    def begin(self) -> None:
        if self.gan:
            self.gan.begin()

    def state(self) -> dict[str, Stateful]:
        others = self.gan.state() if self.gan else super().state()
        return others | {"score": TrainedWeights(self.learner), "score_optimiser": self.optimiser}

    def distance(self, model: Any) -> float:
        return self.gan.distance(model) if self.gan else super().distance(model)

    def _errors(self, score: Any, samples: Tensor, part: dict[str, Tensor], noising: int) -> Tensor:
        noise, levels = part["score_noise"][:, noising], part["score_levels"][:, noising]
        with self.ranks.autocast():
            return score(samples, noise, levels, part["real_conditions"])

    @classmethod
    def check(cls, settings: Any, pixels: bool, classes: int) -> None:
        if settings.gan_weight:
            ProjectedLoss.check(settings, pixels, classes)

    @classmethod
    def memory(cls, settings: Any, footprint: Footprint) -> Step:
        """The teacher runs beside the student's passes, and the second network learns once those are freed."""
        teacher, student, has_lora = footprint.teacher, footprint.student, footprint.frozen > 0

        def passes(recompute: bool) -> list[Cost]:
            learning = (student if has_lora else teacher).call(recompute).peak - student.call(recompute).peak
            gan = ProjectedLoss.memory(settings, footprint).passes(recompute) if settings.gan_weight else []
            return [Cost(0, max(teacher.sampling(), learning)), *gan]

        return Step(passes, footprint.teacher_beside, footprint.trained if has_lora else teacher.parameters)

    @classmethod
    def setup_samples(cls, config: Any) -> int:
        return ProjectedLoss.setup_samples(config) if config.adversarial.gan_weight else super().setup_samples(config)

    @classmethod
    def key(cls, settings: Any) -> dict[str, Any]:
        return (ProjectedLoss.key(settings) if settings.gan_weight else {}) | super().key(settings)
