"""The metrics of the steps since the last point of the curves. They add up on the device, and are read once."""

from collections import Counter
from typing import Any

import torch

from ..ranks import Ranks
from .optimiser import Metrics


class MetricWindow:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.steps = ranks, 0
        self.totals: Metrics = {}

    @torch.no_grad()
    def add(self, terms: Metrics) -> None:
        """One step's. Each is this rank's term of a sum over ranks."""
        self.steps += 1
        for name, term in terms.items():
            self.totals[name] = self.totals.get(name, 0.0) + term

    def read(self) -> dict[str, float]:
        """The means over the steps, after which a new window begins. All ranks must ask."""
        sums: Any = Counter()
        for totals in self.ranks.gather({name: float(total) for name, total in self.totals.items()}):
            sums.update(totals)
        means = {name: total / self.steps for name, total in sums.items()}
        self.totals, self.steps = {}, 0
        return means
