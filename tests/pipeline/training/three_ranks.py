"""One of three real ranks. It trains a few weights, and saves what it then holds in the folder that it is given."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from xyzflow.models.context import Context
from xyzflow.models.grid import Grid
from xyzflow.models.losses import flow_matching_loss
from xyzflow.models.model import PatchwiseModel
from xyzflow.models.networks.base import Network
from xyzflow.models.networks.transformer import Size, Transformer
from xyzflow.models.schedule import Schedule
from xyzflow.pipeline.config.compute import Compute
from xyzflow.pipeline.ranks import Ranks
from xyzflow.pipeline.training.ema import EMA
from xyzflow.pipeline.training.optimiser import Optimiser

STEPS, LR, MUON_LR, DECAY, CLIP = 6, 0.01, 0.02, 0.1, 13.0


class Branching(Network):
    velocities = None

    def __init__(self):
        super().__init__(grid=None, classes=1)
        torch.manual_seed(0)
        self.first, self.rare, self.never, self.last = (nn.Linear(4, 4) for _ in range(4))

    def loss(self, step, row):
        """Only one row of every other step uses `rare`. The size of the gradient is on both sides of `CLIP`."""
        x = self.first(torch.randn(4, generator=torch.Generator().manual_seed(10 * step + row))).tanh()
        return self.last(self.rare(x) if (step % 2, row) == (1, 4) else x).square().sum() * (1 + step % 3)


def rows(step):
    """Two micro-batches for each rank, or none for the first."""
    return range(6) if step < 4 else range(2, 6)


def model_of(network):
    return PatchwiseModel(network, Schedule.uniform([1]), Context(), ("one",))


def train(ranks):
    network = Branching()
    optimiser = Optimiser(network, ranks, DECAY, muon=[network.first.weight, network.rare.weight])
    ema, norms = EMA(model_of(network), 0.2, ranks, optimiser.owners), []
    for step in range(STEPS):
        for row in rows(step):
            if row // 2 == ranks.index:
                optimiser.gradients.backward(network.loss(step, row), last=row % 2 == 1 and 0 in rows(step))
        norms.append(optimiser.step(LR, CLIP, MUON_LR))
        ema.update(step)
    with ema.whole() as model:
        average = {name: tensor.clone() for name, tensor in model.network.state_dict().items()}
    return {
        "weights": network.state_dict(),
        "average": average,
        "norms": torch.stack(norms),
        "state": optimiser.state_dict(),
        "averaged_here": [index for index, it in enumerate(ema.averages) if it.untyped_storage().nbytes()],
        "optimised_here": [i for i, it in enumerate(network.parameters()) for r in optimiser.rules if it in r.state],
    }


def exchanges_before_the_first_layer(ranks):
    """How many collectives have begun when the backward pass gets there, in an earlier micro-batch and in the last."""
    network, data = Transformer(Size(96, 4, 2), Grid(1, 2, 1), 1), torch.zeros(1, 4, 1, 1)
    gradients, count = Optimiser(network, ranks).gradients, distributed.group.WORLD._get_sequence_number_for_group
    before, seen = count(), []
    network.hidden_matrices()[0].register_post_accumulate_grad_hook(lambda _: seen.append(count() - before))
    for last in False, True:
        gradients.backward(flow_matching_loss(network, data, data, torch.tensor([0]), torch.ones(1, 4)), last)
    return seen


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(folder / "store"), 3), rank=rank, world_size=3
    )
    ranks = Ranks(Compute(device="cpu", precision="float32"))
    torch.save(train(ranks) | {"exchanges": exchanges_before_the_first_layer(ranks)}, folder / f"{rank}.pt")
    distributed.destroy_process_group()
