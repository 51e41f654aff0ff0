"""Fine-tuning in pixels: the student's samples take on real images' statistics, in two convolutional networks."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ....models.critics.feature_networks import ResNetStages, Sorter
from ....models.critics.population import ClassPopulation, class_moments
from ....models.model import Model
from ....models.networks.cache import Tape
from ....models.networks.plan import plan
from ....models.noise import generator, starting_noise
from ....models.sampling import result, rollout
from ....storage.order import batch_indices
from ....storage.trajectories import TrajectoryStore
from ...config.schema import Config
from ...ranks import Ranks
from ..classifier import train_sorter
from ..objectives.base import Batch, Figures, Stateful
from ..objectives.regression import Regression
from ..real import RealData
from ..seeding import seeded

MOST_CLASSES = 100
FITTED_ON = 8192
RESNET_WEIGHT = 1.4  # the two networks then pull about equally hard
CHUNK_PIXELS = 2**16


class Perceptual(Regression):
    """It has no regression loss, but takes the schedules in turn and validates as regression does."""

    score = "validation_distance"
    momentum = 0.75  # with more, the student overshoots the running statistics

    def __init__(self, model: Model, store: TrajectoryStore, data: RealData, config: Config, ranks: Ranks) -> None:
        super().__init__(replace(model, bounded=True), store, config.adversarial, config, ranks)
        self.network.recompute = False  # a layer that ran again would find other blocks in its slots
        self.data, self.samples, self.classes = data, config.adversarial.validation_samples, len(model.classes)
        self.chunk = max(1, CHUNK_PIXELS // max(32, model.grid.size) ** 2)
        self.order = batch_indices(self.seed, 0, max(FITTED_ON, self.samples), len(data))
        with seeded(self.seed):
            self.sorter = Sorter(model.grid.channels, model.grid.size, self.classes).requires_grad_(False)
        self.observers = [self.sorter.to(ranks.device), ResNetStages(config.adversarial.resnet).to(ranks.device)]
        blank = torch.zeros(1, *model.grid.shape, device=ranks.device)
        own, pretrained = (observer(blank) for observer in self.observers)
        self.weights = [1.0] * len(own) + [RESNET_WEIGHT] * len(pretrained)
        layers = [x.shape for x in own + pretrained]
        self.populations = [ClassPopulation(n, width, self.classes).to(ranks.device) for _, n, width in layers]

    def state(self) -> dict[str, Stateful]:
        return super().state() | {"sorter": self.sorter, "populations": nn.ModuleList(self.populations)}

    def begin(self) -> None:
        train_sorter(self.sorter, self.data, self.store, self.count, self.seed, self.ranks)
        chunks = self.ranks.chunks(min(FITTED_ON, len(self.data)), self.chunk)
        real = (self.data.read(self.order[rows], mirrored=rows % 2 == 1) for rows in chunks)
        for population, moments in zip(self.populations, self._moments(real, projected=False), strict=True):
            population.fit(moments)
        for tensor in nn.ModuleList(self.populations).buffers():
            tensor.copy_(self.ranks.agree(tensor.cpu()))  # an eigenvector's sign may differ between machines

    def batch(self, step: int) -> Batch:
        random = generator("adversarial", self.seed, step)
        noise = random.standard_normal((self.settings.batch_size, *self.model.grid.shape), np.float32)
        _, labels = self.data.read(self.indices(step, len(self.data)))
        return {"noise": torch.from_numpy(noise[self.rows]), "labels": labels}

    def loss(self, batch: Batch) -> Tensor:
        """Its gradient passes through every call of the rollout."""
        grid, calls, labels = self.model.grid, plan(self.schedule, self.model.context), batch["labels"]
        drawn = grid.join(result(rollout(self.network, calls, Tape(self.network), grid.split(batch["noise"]), labels)))
        with torch.autocast(drawn.device.type, enabled=False):
            layers = zip(self.weights, self.populations, self._features(drawn), strict=True)
            return torch.stack([weight * p.loss(p.project(x), labels) for weight, p, x in layers]).sum()

    def learn(self, step: int, batch: Batch) -> Figures:
        figures = self.backward(batch)
        if step == 0:
            # The populations hold no sample yet, and the optimisers would make a whole step of the rounding error.
            self.optimiser.gradient.zero_()
        figures |= self.apply(step)
        for population in self.populations:
            self.ranks.sum(population.newcomers)
            population.update()
        return figures

    def validate(self, model: Model) -> dict[str, float]:
        drawn = (self._drawn(model, rows) for rows in self.ranks.chunks(self.samples, self.chunk))
        moments = self._moments(drawn, projected=True)
        layers = zip(self.weights, self.populations, moments, strict=True)
        return super().validate(model) | {self.score: sum(weight * p.distance(m) for weight, p, m in layers)}

    def _features(self, pixels: Tensor) -> list[Tensor]:
        """Of the images as users will get them."""
        return [x for observer in self.observers for x in observer(pixels.clamp(-1, 1))]

    @torch.no_grad()
    def _moments(self, batches: Iterable[tuple[Tensor, Tensor]], projected: bool) -> list[Tensor]:
        """Each layer's, over all ranks."""
        sizes = [p.basis.shape[projected] + self.classes for p in self.populations]
        totals = [torch.zeros(size, size, dtype=torch.float64, device=self.ranks.device) for size in sizes]
        for pixels, labels in batches:
            for total, p, x in zip(totals, self.populations, self._features(pixels.to(self.ranks.device)), strict=True):
                total += class_moments(p.project(x) if projected else x, labels.to(x.device), self.classes)
        return [self.ranks.sum(total) for total in totals]

    def _drawn(self, model: Model, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        _, labels = self.data.read(self.order[rows])
        noise = starting_noise("validate", self.seed, rows.tolist(), model.grid.shape)
        with self.ranks.autocast():
            return model.sample_latents(labels, noise), labels
