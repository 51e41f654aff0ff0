"""Distillation from stored trajectories (Eq. 8)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ....models.losses import regression_loss, rollout_loss
from ....models.model import Model
from ....models.sampling import Trajectory, result
from ....models.schedule import Schedule
from ....storage.trajectories import TrajectoryStore
from ...config.method import Training
from ...config.schema import Config
from ...ranks import Ranks
from ..optimiser import Metrics
from .base import Batch, Objective


def held_out_count(config: Config) -> int:
    """The store's first trajectories are never trained on."""
    return min(config.distill.held_out, config.generate.count // 8)


class Regression(Objective):
    tolerance = 1.05  # a run that starts from a finished student ends near its start, on either side

    def __init__(self, model: Model, store: TrajectoryStore, settings: Training, config: Config, ranks: Ranks) -> None:
        super().__init__(model, settings, config, ranks)
        self.store, self.count, self.held_out = store, config.generate.count, held_out_count(config)
        self.teacher_steps = config.generate.steps
        self.schedules = [model.schedule, *map(model.schedule_of, config.student.schedules[1:])]
        self.schedule = model.schedule  # that of the step under way
        self.error = "mean_" * (len(self.schedules) > 1) + "training_" * (not self.held_out) + "rollout_error"
        self.formula = regression_loss
        if self.network.trains_on_rollouts:  # it starts nearly right, so a step can only be kept if it gains
            self.formula, self.score = rollout_loss, self.score or self.error

    def step(self, step: int, batch: Batch) -> Metrics:
        self.schedule = self.schedules[step % len(self.schedules)]
        return self.learn(step, batch)

    def learn(self, step: int, batch: Batch) -> Metrics:
        return super().step(step, batch)

    def batch(self, step: int) -> Batch:
        return self._read(self.held_out + self.indices(step, self.count - self.held_out))

    def loss(self, batch: Batch) -> Tensor:
        taught = self._trajectory(batch, self.schedule)
        return self.formula(self.network, taught, batch["labels"], self.schedule, self.model.context)

    def validate(self, model: Model) -> dict[str, float]:
        """One schedule may gain at another's cost, so the run is judged by their mean."""
        losses, errors = zip(*(self._errors(model, schedule) for schedule in self.schedules), strict=True)
        held_out = {"held_out_loss": losses[0], "rollout_error": errors[0]} if self.held_out else {}
        return held_out | {self.error: sum(errors) / len(errors)}

    @torch.no_grad()
    def _errors(self, model: Model, schedule: Schedule) -> list[float]:
        """The training loss, and the error that is left when the student goes on from its own."""
        totals = torch.zeros(2, device=self.ranks.device)
        count = self.held_out or min(self.count, self.settings.batch_size)
        mine, size = self.ranks.share(count), self.micro_batch or self.settings.batch_size
        for start in mine[::size]:
            batch = self._read(np.arange(start, min(start + size, mine.stop)))
            batch = {name: rows.to(self.ranks.device) for name, rows in batch.items()}
            taught, labels = self._trajectory(batch, schedule), batch["labels"]
            with self.ranks.autocast():
                loss = self.formula(model.network, taught, labels, schedule, model.context)
                own = model.trajectory(labels, batch["states"][:, 0], schedule)
            totals += len(labels) * torch.stack([loss, mse_loss(result(own), result(taught))])
        return (self.ranks.sum(totals) / count).tolist()

    def _read(self, indices: np.ndarray) -> Batch:
        states, labels = self.store.read(indices)
        text, own = self.network.text_condition, torch.from_numpy(labels)
        return {"states": torch.from_numpy(states), "labels": text.of_labels(own) if text else own}

    def _trajectory(self, batch: Batch, schedule: Schedule) -> Trajectory:
        states = self.model.grid.split(batch["states"].float())  # (batch, state, patch, token, channel)
        taught = (self.network.teacher_states(steps, self.teacher_steps) for steps in schedule.steps)
        columns = [map(self.store.layout.steps.index, patch) for patch in taught]
        return [[states[:, column, patch] for column in own] for patch, own in enumerate(columns)]
