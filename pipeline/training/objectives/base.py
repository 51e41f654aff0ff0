"""One training step. The trainer does the rest."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ....models.model import Model
from ....storage.order import batch_indices
from ...config.method import Training
from ...config.schema import Config
from ...errors import PipelineError
from ...ranks import Ranks
from ..optimiser import Metrics, Optimiser, Stateful, rate_factor
from ..weights import TrainedWeights

Batch = dict[str, Tensor]

GREY_LEVEL = 127.5**-2
"""A mean square error too small to show in an image."""


class Objective(ABC):
    unit = 1
    """Samples that must stay together when a batch is shared out."""
    score: str | None = None
    """The validation metric whose lowest value picks the weights to keep. Without one, the last are kept."""
    slack = 1.0
    """Above 1, the latest weights are kept whose `score` is less than this many times the lowest."""
    error: str
    """The validation metric that must not end above its start, where there is no `score`."""
    tolerance = 1.0
    """How many times its start that metric may end at."""
    why_not_the_start: str | None = None
    """If the starting weights must not be kept, the cause and the way out."""
    momentum = 0.9

    def __init__(self, model: Model, settings: Training, config: Config, ranks: Ranks) -> None:
        model.network.to(ranks.device).recompute = ranks.batches.recompute
        self.model, self.network, self.settings = model, model.network, settings
        self.seed, self.ranks = config.seed, ranks
        self.micro_batch = min(ranks.batches.trained, settings.batch_size)
        muon = self.network.hidden_matrices() if settings.muon_lr else []
        self.optimiser = Optimiser(self.network, ranks, settings.weight_decay, self.momentum, muon)

    def begin(self) -> None:  # noqa: B027
        """Work before the first step. A resumed run finds the result in its `state`."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """This rank's rows of the step's global batch, on the CPU. It runs ahead of time, on another thread."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """The mean over some rows."""

    def step(self, step: int, batch: Batch) -> Metrics:
        """Change the weights. Each metric is this rank's term of a sum over ranks."""
        metrics = self.backward(batch)
        return metrics | self.apply(step)

    @abstractmethod
    def validate(self, model: Model) -> dict[str, float]: ...

    def check_result(self, stage: str, first: float | None, kept: float) -> None:
        """Fails on the `error` of the weights that are to be kept, given that of the starting weights."""
        if self.score is None and first is not None and not kept <= self.tolerance * first + GREY_LEVEL:
            raise PipelineError(
                f"{stage} ended worse than it began: its {self.error} went from {first:.3g} to {kept:.3g}. Lower "
                f"{stage}.{'muon_lr' if self.settings.muon_lr else 'lr'}, or raise {stage}.steps if the run was very "
                "short."
            )
        if not math.isfinite(kept):
            raise PipelineError(
                f"The model of {stage} gives values that are not finite. Set compute.precision=float32."
            )

    def state(self) -> dict[str, Stateful]:
        return {"network": TrainedWeights(self.network), "optimiser": self.optimiser}

    def backward(self, batch: Batch) -> Metrics:
        metrics: Metrics = defaultdict(float)
        for share, part, last in self.parts(batch):
            with self.ranks.autocast():
                loss = share * self.loss(part)
            self.optimiser.gradients.backward(loss, last)
            metrics["loss"] += loss.detach()
        return metrics

    def apply(self, step: int) -> Metrics:
        settings, factor = self.settings, rate_factor(self.settings, step)
        norm = self.optimiser.step(factor * settings.lr, settings.clip, factor * (settings.muon_lr or 0))
        return self.once(gradient_norm=norm, lr=factor * settings.lr)

    def once(self, **metrics: Tensor | float) -> Metrics:
        """Metrics that all ranks hold alike, as terms of a sum."""
        return dict(metrics) if self.ranks.first else {}

    @property
    def rows(self) -> slice:
        """This rank's part of a global batch."""
        share = self.ranks.share(self.settings.batch_size, self.unit)
        return slice(share.start, share.stop)

    def indices(self, step: int, count: int) -> np.ndarray:
        return batch_indices(self.seed, step, self.settings.batch_size, count)[self.rows]

    def parts(self, batch: Batch) -> Iterator[tuple[float, Batch, bool]]:
        """Micro-batches on the device, each with its share of the global batch, and whether it is every rank's last.

        None is the last if some rank has no rows: that one runs no backward pass, during which it could communicate.
        """
        count, whole = self.rows.stop - self.rows.start, self.settings.batch_size
        size = max(1, self.micro_batch // self.unit) * self.unit
        all_have_rows = -(-whole // self.unit) >= self.ranks.count
        for start in range(0, count, size):
            part = {name: self.ranks.to_device(rows[start : start + size]) for name, rows in batch.items()}
            yield min(size, count - start) / whole, part, all_have_rows and start + size >= count
