"""Distillation from stored trajectories (Eq. 8)."""

import numpy as np
import torch
from torch import Tensor

from ...models.losses import regression_loss
from ...models.model import Model
from ...models.schedule import snap
from ...storage.trajectories import TrajectoryStore
from ..config import Config
from ..config.method import Training
from ..ranks import Ranks
from .objective import Batch, Objective


def held_out_count(config: Config) -> int:
    """The store's first trajectories are never trained on."""
    return min(config.distill.held_out, config.generate.count // 8)


class Regression(Objective):
    def __init__(self, model: Model, store: TrajectoryStore, settings: Training, config: Config, ranks: Ranks) -> None:
        super().__init__(model, settings, config, ranks)
        self.store, self.count, self.held_out = store, config.generate.count, held_out_count(config)
        self.columns = [
            [store.layout.steps.index(state) for state in snap(steps, config.generate.steps)]
            for steps in model.schedule.steps
        ]

    def batch(self, step: int) -> Batch:
        return self._read(self.held_out + self.indices(step, self.count - self.held_out))

    def loss(self, batch: Batch) -> Tensor:
        return self._loss(self.model, batch)

    @torch.no_grad()
    def validate(self, model: Model) -> dict[str, float]:
        total = torch.zeros((), device=self.ranks.device)
        mine, size = self.ranks.share(self.held_out), self.micro_batch or self.settings.batch_size
        for start in mine[::size]:
            batch = self._read(np.arange(start, min(start + size, mine.stop)))
            with self.ranks.autocast():
                loss = self._loss(model, {name: rows.to(self.ranks.device) for name, rows in batch.items()})
            total += len(batch["labels"]) * loss
        return {"held_out_loss": self.ranks.sum(total).item() / self.held_out} if self.held_out else {}

    def _read(self, indices: np.ndarray) -> Batch:
        states, labels = self.store.read(indices)
        return {"states": torch.from_numpy(states), "labels": torch.from_numpy(labels)}

    def _loss(self, model: Model, batch: Batch) -> Tensor:
        states = model.grid.split(batch["states"].float())  # (batch, state, patch, token, channel)
        trajectory = [[states[:, column, patch] for column in columns] for patch, columns in enumerate(self.columns)]
        return regression_loss(model.network, trajectory, batch["labels"], model.schedule, model.context)
