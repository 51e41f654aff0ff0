"""Distillation from stored trajectories (Eq. 8)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ...models.losses import regression_loss
from ...models.model import Model
from ...models.sampling import Trajectory, result
from ...models.schedule import Schedule, snap
from ...storage.trajectories import TrajectoryStore
from ..config import Config
from ..config.method import Training
from ..ranks import Ranks
from .objective import Batch, Figures, Objective


def held_out_count(config: Config) -> int:
    """The store's first trajectories are never trained on."""
    return min(config.distill.held_out, config.generate.count // 8)


class Regression(Objective):
    def __init__(self, model: Model, store: TrajectoryStore, settings: Training, config: Config, ranks: Ranks) -> None:
        super().__init__(model, settings, config, ranks)
        self.store, self.count, self.held_out = store, config.generate.count, held_out_count(config)
        self.teacher_steps = config.generate.steps
        self.schedules = [model.schedule, *map(model.schedule_of, config.student.schedules[1:])]
        self.schedule = model.schedule  # that of the step under way

    def step(self, step: int, batch: Batch) -> Figures:
        self.schedule = self.schedules[step % len(self.schedules)]
        return self.learn(step, batch)

    def learn(self, step: int, batch: Batch) -> Figures:
        return super().step(step, batch)

    def batch(self, step: int) -> Batch:
        return self._read(self.held_out + self.indices(step, self.count - self.held_out))

    def loss(self, batch: Batch) -> Tensor:
        taught = self._trajectory(batch, self.schedule)
        return regression_loss(self.network, taught, batch["labels"], self.schedule, self.model.context)

    @torch.no_grad()
    def validate(self, model: Model) -> dict[str, float]:
        """Eq. 8 from the teacher's states, and the error that is left when the student goes on from its own."""
        totals = torch.zeros(2, device=self.ranks.device)
        mine, size = self.ranks.share(self.held_out), self.micro_batch or self.settings.batch_size
        for start in mine[::size]:
            batch = self._read(np.arange(start, min(start + size, mine.stop)))
            batch = {name: rows.to(self.ranks.device) for name, rows in batch.items()}
            taught, labels = self._trajectory(batch, model.schedule), batch["labels"]
            with self.ranks.autocast():
                loss = regression_loss(model.network, taught, labels, model.schedule, model.context)
                own = model.trajectory(labels, batch["states"][:, 0])
            totals += len(labels) * torch.stack([loss, mse_loss(result(own), result(taught))])
        means = (self.ranks.sum(totals) / self.held_out).tolist()
        return dict(zip(("held_out_loss", "rollout_error"), means, strict=True)) if self.held_out else {}

    def _read(self, indices: np.ndarray) -> Batch:
        states, labels = self.store.read(indices)
        return {"states": torch.from_numpy(states), "labels": torch.from_numpy(labels)}

    def _trajectory(self, batch: Batch, schedule: Schedule) -> Trajectory:
        states = self.model.grid.split(batch["states"].float())  # (batch, state, patch, token, channel)
        columns = [map(self.store.layout.steps.index, snap(steps, self.teacher_steps)) for steps in schedule.steps]
        return [[states[:, column, patch] for column in own] for patch, own in enumerate(columns)]
