"""A student network of your own, in full: an MLP on each patch, which also reads a summary of the blocks that it sees.

xyzflow run digits --workdir runs/digits --set student.network=examples/mlp_network.py:build
"""

import torch
from torch import Tensor, nn

from xyzflow.models.context import Block, Context
from xyzflow.models.grid import Grid
from xyzflow.models.networks.base import Network
from xyzflow.models.schedule import Schedule


class PatchMLP(Network):
    def __init__(self, grid: Grid, classes: int, width: int) -> None:
        super().__init__(grid, classes)
        values = grid.patch_tokens * grid.token_channels
        self.label, self.patch = nn.Embedding(classes + 1, width), nn.Embedding(grid.patches, width)
        self.time, self.input = nn.Linear(1, width), nn.Linear(values, width)
        self.encoder = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.decoder = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.output = nn.Linear(width, values)

    def velocities(
        self, states: Tensor, labels: Tensor, blocks: tuple[Block, ...], schedule: Schedule, context: Context
    ) -> Tensor:
        times = states.new_tensor([[block.time(schedule)] for block in blocks])
        patches = labels.new_tensor([block.patch for block in blocks])
        x = self.input(states.flatten(2)) + self.time(times) + self.patch(patches) + self.label(labels)[:, None]
        x = self.encoder(x)  # (batch, block, width)
        sees = context.mask(blocks).to(x)  # the one rule that a network must keep
        seen = sees / sees.sum(1, keepdim=True) @ x
        return self.output(self.decoder(torch.cat([x, seen], dim=2))).view(states.shape)


def build(grid: Grid, classes: int, width: int = 256) -> Network:
    """`student.options` arrive as keyword arguments."""
    return PatchMLP(grid, classes, width)
