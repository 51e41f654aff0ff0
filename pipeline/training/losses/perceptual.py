"""Fine-tuning in pixels: the student's samples take on real images' statistics, in two convolutional networks."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from ....models.critics.feature_networks import AuxiliaryClassifier, ResNetStages, resnet_fingerprint
from ....models.critics.population import LayerPopulation, class_moments
from ....models.model import Model
from ....models.noise import generator, starting_noise
from ....storage.order import batch_indices
from ...config.section import Section
from ...errors import PipelineError
from ..classifier import train_classifier
from ..optimiser import Metrics, Stateful
from ..seeding import seeded
from .base import Loss, Setup

MOST_CLASSES = 100
FITTED_ON = 8192
RESNET_WEIGHT = 1.4  # the two networks' gradients are then about equal
CHUNK_PIXELS = 2**16

MEAN_RATE = 0.3  # a running mean that lags behind the student makes it oscillate
CLASS_RATE = 0.05
POINTS_PER_DIMENSION, FASTEST = 16, 0.4  # behind a running covariance, and its highest rate

MOST_STEPS, EPOCHS = 1500, 8  # of the auxiliary classifier
REAL, GENERATED = 48, 16  # in its batch
NOISE = 0.1  # without it, faint noise in the background would give every generated image away


class PerceptualSettings(Section):
    resnet: str = Field("microsoft/resnet-18", description="A ResNet's hub name or folder")


class PerceptualLoss(Loss):
    Settings = PerceptualSettings
    rates: ClassVar = {"lr": 2e-4, "muon_lr": 4e-3}
    with_regression, bounded = False, True
    momentum = 0.75  # with more, the student overshoots the running statistics

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        grid, device = setup.student.grid, self.ranks.device
        self.data, self.samples, self.classes = setup.data, self.settings.validation_samples, len(setup.student.classes)
        self.chunk = max(1, CHUNK_PIXELS // max(32, grid.size) ** 2)
        self.order = batch_indices(setup.seed, 0, max(FITTED_ON, self.samples), len(self.data))
        with seeded(setup.seed):
            self.classifier = AuxiliaryClassifier(grid.shape, self.classes).requires_grad_(False)
        self.networks = [self.classifier.to(device), ResNetStages(self.settings.resnet).to(device)]
        own, pretrained = (network(torch.zeros(1, *grid.shape, device=device)) for network in self.networks)
        self.weights = [1.0] * len(own) + [RESNET_WEIGHT] * len(pretrained)
        self.populations = [LayerPopulation(x.shape[1], x.shape[2], self.classes).to(device) for x in own + pretrained]

    def __call__(self, fake: Tensor, real: Tensor, labels: Tensor, share: float) -> Tensor:
        layers = zip(self.weights, self.populations, self._features(fake), strict=True)
        return torch.stack([weight * p.loss(p.project(x), labels) for weight, p, x in layers]).sum()

    def begin(self) -> None:
        if self.ranks.first:
            steps = min(MOST_STEPS, math.ceil(EPOCHS * len(self.data) / REAL))
            train_classifier("classifier", self.classifier.requires_grad_(), self._examples, steps, lr=2e-3, warmup=20)
        self._agree(self.classifier.requires_grad_(False))
        chunks = self.ranks.chunks(min(FITTED_ON, len(self.data)), self.chunk)
        real = (self.data.read(self.order[rows], mirrored=rows % 2 == 1) for rows in chunks)
        for population, moments in zip(self.populations, self._moments(real, projected=False), strict=True):
            population.fit(moments)
            self._agree(population)  # an eigenvector's sign may differ between machines

    def update(self) -> Metrics:
        for population in self.populations:
            self.ranks.sum(population.newcomers)
            points, width = self.settings.batch_size * population.positions, len(population.covariance)
            population.update(MEAN_RATE, CLASS_RATE, min(FASTEST, points / (POINTS_PER_DIMENSION * width)))
        return {}

    def state(self) -> dict[str, Stateful]:
        return {"sorter": self.classifier, "populations": nn.ModuleList(self.populations)}  # as checkpoints name them

    def distance(self, model: Model) -> float:
        samples = (self._sampled(model, rows) for rows in self.ranks.chunks(self.samples, self.chunk))
        layers = zip(self.weights, self.populations, self._moments(samples, projected=True), strict=True)
        return sum(weight * population.distance(moments) for weight, population, moments in layers)

    @classmethod
    def check(cls, settings: Any, pixels: bool, classes: int) -> None:
        if not pixels or classes > MOST_CLASSES:
            raise PipelineError(
                f"The perceptual loss needs grey or RGB pixels, with no autoencoder, in up to {MOST_CLASSES} "
                "classes. Set adversarial.loss=frechet."
            )
        resnet_fingerprint(settings.resnet)

    @classmethod
    def key(cls, settings: Any) -> dict[str, Any]:
        return super().key(settings) | {"resnet": resnet_fingerprint(settings.resnet)}

    def _examples(self, step: int) -> tuple[Tensor, Tensor]:
        """Real images, and the teacher's stored ones as classes of their own."""
        seed, random = self.setup.seed, generator("sorter", self.setup.seed, step)
        real, labels = self.data.read(batch_indices(seed, step, REAL, len(self.data)), random.random(REAL) < 0.5)
        states, generated = self.setup.store.read(batch_indices(seed, step, GENERATED, self.setup.trajectories))
        pixels = torch.cat([real, torch.from_numpy(states[:, -1]).float().clamp(-1, 1)])
        pixels += NOISE * torch.from_numpy(random.standard_normal(pixels.shape, np.float32))
        kinds = torch.cat([labels, torch.from_numpy(generated) + self.classes])
        return self.classifier.logits(pixels.to(self.ranks.device)), kinds.to(self.ranks.device)

    def _agree(self, module: nn.Module) -> None:
        module.load_state_dict(
            self.ranks.broadcast({name: tensor.cpu() for name, tensor in module.state_dict().items()})
        )

    def _features(self, pixels: Tensor) -> list[Tensor]:
        """Of the images as users will get them."""
        return [x for network in self.networks for x in network(pixels.clamp(-1, 1))]

    @torch.no_grad()
    def _moments(self, batches: Iterable[tuple[Tensor, Tensor]], projected: bool) -> list[Tensor]:
        """Each layer's, over all ranks."""
        sizes = [p.basis.shape[projected] + self.classes for p in self.populations]
        totals = [torch.zeros(size, size, dtype=torch.float64, device=self.ranks.device) for size in sizes]
        for pixels, labels in batches:
            for total, p, x in zip(totals, self.populations, self._features(pixels.to(self.ranks.device)), strict=True):
                total += class_moments(p.project(x) if projected else x, labels.to(x.device), self.classes)
        return [self.ranks.sum(total) for total in totals]

    def _sampled(self, model: Model, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        _, labels = self.data.read(self.order[rows])
        noise = starting_noise("validate", self.setup.seed, rows.tolist(), model.grid.shape)
        with self.ranks.autocast():
            return model.sample_latents(labels, noise), labels
