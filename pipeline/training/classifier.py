"""Training the `Sorter`, on real images and the teacher's stored ones."""

import math

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ...models.critics.feature_networks import Sorter
from ...models.noise import generator
from ...storage.order import batch_indices
from ...storage.trajectories import TrajectoryStore
from ..ranks import Ranks
from ..reporting.progress import progress
from .real import RealData

MOST_STEPS = 1500
EPOCHS = 8
REAL, DRAWN = 48, 16  # in a batch
NOISE = 0.1  # without it, faint noise in the background would give every drawn image away
RATE, WARMUP = 2e-3, 20


def train_sorter(sorter: Sorter, data: RealData, store: TrajectoryStore, count: int, seed: int, ranks: Ranks) -> None:
    """On the first rank, which hands its weights to the others. `count` trajectories of the store may be read."""
    if ranks.first:
        _train(sorter.requires_grad_(), data, store, count, seed, ranks.device)
    sorter.load_state_dict(ranks.agree({name: weight.cpu() for name, weight in sorter.state_dict().items()}))
    sorter.requires_grad_(False)


def _train(sorter: Sorter, data: RealData, store: TrajectoryStore, count: int, seed: int, device: torch.device) -> None:
    steps, classes = min(MOST_STEPS, math.ceil(EPOCHS * len(data) / REAL)), sorter.output.out_features // 2
    optimizer = torch.optim.AdamW(sorter.parameters(), fused=True)
    with progress("sorter", steps) as bar:
        for step in range(steps):
            random = generator("sorter", seed, step)
            real, labels = data.read(batch_indices(seed, step, REAL, len(data)), random.random(REAL) < 0.5)
            states, drawn_labels = store.read(batch_indices(seed, step, DRAWN, count))
            pixels = torch.cat([real, torch.from_numpy(states[:, -1]).float().clamp(-1, 1)])
            pixels += NOISE * torch.from_numpy(random.standard_normal(pixels.shape, np.float32))
            kinds = torch.cat([labels, torch.from_numpy(drawn_labels) + classes])
            loss = cross_entropy(sorter.logits(pixels.to(device)), kinds.to(device))
            optimizer.param_groups[0]["lr"] = RATE * min(1, (step + 1) / WARMUP) * (1 - step / steps)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            bar.advance(loss=loss.item())
