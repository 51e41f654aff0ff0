"""One network for teacher and student, able to hold xAR's weights at any size and grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from ..errors import ModelError
from ..fast.compilation import LEAST_VALUES, compiled
from ..fast.hardware import can_fuse
from ..grid import Grid
from .layers import EPS, Layer, TimeEmbedding, rotary_table

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Attention in the layer of that index, from queries, keys and values: through a mask, or through a cache.

In the last layer it may answer for the last block alone, and the other blocks then end there.
"""


@dataclass(frozen=True)
class Size:
    width: int
    depth: int
    heads: int

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            nearest = max(1, round(self.width / (4 * self.heads))) * 4 * self.heads
            raise ModelError(f"With {self.heads} heads the width must divide by {4 * self.heads}. Try {nearest}.")


SIZES = {"B": Size(768, 16, 12), "L": Size(1024, 32, 16), "H": Size(1280, 40, 16)}


class Transformer(nn.Module):
    """Maps blocks, (batch, block, token, channel), to their velocities: noise − data.

    As in xAR, a norm, a projection and a second position table stand halfway up. Label `classes` is "no class".
    The position tables are row-major over the whole latent, so the same weights fit every cell size.
    xAR lacks two parts. `history_bias` is what each head of each layer adds to its attention scores on history, and
    `step_embedding` tells a student of several schedules how long its step is, which its state does not show.
    """

    positions: Tensor
    rotary: Tensor

    def __init__(
        self, size: Size, grid: Grid, classes: int, history_bias: bool = False, step_embedding: bool = False
    ) -> None:
        super().__init__()
        self.size, self.grid, self.classes = size, grid, classes
        self.recompute = False  # activation checkpointing, for the masked pass
        self.float8 = False  # for sampling on a GPU
        width = size.width
        self.class_embedding = nn.Embedding(classes + 1, width)
        self.time_embedding = TimeEmbedding(width)
        self.input = nn.Linear(grid.token_channels, width)
        self.input_position = nn.Parameter(torch.empty(grid.side**2, width))
        self.input_norm = nn.RMSNorm(width, eps=EPS)
        self.layers = nn.ModuleList(Layer(width, size.heads) for _ in range(size.depth))
        self.middle_norm = nn.RMSNorm(width, eps=EPS)
        self.middle = nn.Linear(width, width)
        self.middle_position = nn.Parameter(torch.empty(grid.side**2, width))
        self.output_norm = nn.RMSNorm(width, eps=EPS)
        self.output = nn.Linear(width, grid.token_channels)
        self.history_bias = nn.Parameter(torch.empty(size.depth, size.heads)) if history_bias else None
        self.step_embedding = TimeEmbedding(width) if step_embedding else None
        self.register_buffer("positions", grid.positions(), persistent=False)
        self.register_buffer("rotary", rotary_table(grid, width // size.heads), persistent=False)
        self._initialise()

    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("bias") or "adaln" in name or name in ("output.weight", "step_embedding.second.weight"):
                nn.init.zeros_(parameter)  # every layer starts as the identity
            elif "embedding" in name or "position" in name:
                nn.init.normal_(parameter, std=0.02)
            elif parameter.ndim == 2:
                nn.init.xavier_uniform_(parameter)

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.output.weight.dtype

    def products(self) -> list[Tensor]:
        """The matrices that every token passes through in the layers."""
        return [weight for name, weight in self.layers.named_parameters() if weight.ndim == 2 and "adaln" not in name]

    def modulations(self, labels: Tensor, times: Tensor, steps: Sequence[int] = ()) -> list[Tensor]:
        """Each layer's adaLN output, from labels (batch) and times (block) or (batch, block).

        `steps` holds, for each block, the number of steps that its patch takes.
        """
        condition = self.class_embedding(labels)[:, None] + self.time_embedding(times)
        if self.step_embedding is not None and steps:
            condition = condition + self.step_embedding(torch.stack([times.new_full((), 1 / n) for n in steps]))
        condition = silu(condition)
        return [layer.adaln(condition)[:, :, None] for layer in self.layers]  # type: ignore[operator]

    def forward(
        self,
        blocks: Tensor,
        patches: Sequence[int],
        modulations: Sequence[Tensor],
        attend: Attend,
        features: list[Tensor] | None = None,
    ) -> Tensor:
        """`patches` says where each block lies. Every layer's output is appended to `features`, if given."""
        x, positions = self.enter(blocks, patches)
        rotary = torch.stack([self.rotary[patch] for patch in patches])
        for index, modulation in enumerate(modulations):
            if index == self.size.depth // 2:
                x = self.halfway(x, positions)
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(self._layer, index, x, modulation, rotary, attend, use_reentrant=False)
            else:
                x = self._layer(index, x, modulation, rotary, attend)
            if features is not None:
                features.append(x)
        return self.leave(x)

    def enter(self, blocks: Tensor, patches: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The first layer's input, and the tokens' positions."""
        positions = torch.stack([self.positions[patch] for patch in patches])
        return self.input_norm(self.input(blocks.to(self.dtype)) + self.input_position[positions]), positions

    def halfway(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.middle(self.middle_norm(x)) + self.middle_position[positions]

    def leave(self, x: Tensor) -> Tensor:
        return self.output(self.output_norm(x)).float()

    def compiles(self, blocks: Tensor) -> bool:
        """Whether a pass over `blocks` goes through compiled layers."""
        large = blocks.shape[:-1].numel() * self.size.width >= LEAST_VALUES
        return large and torch.is_grad_enabled() and can_fuse(blocks.device)

    def _layer(self, index: int, x: Tensor, modulation: Tensor, rotary: Tensor, attend: Attend) -> Tensor:
        layer = self.layers[index]
        assert isinstance(layer, Layer)
        before, after = Layer.before_attention, Layer.after_attention
        if self.compiles(x):
            before, after, modulation = compiled(before), compiled(after), modulation.contiguous()
        attended = attend(index, *before(layer, x, modulation, rotary))
        if attended.shape[2] < x.shape[1] * x.shape[2]:
            x, modulation = x[:, -1:], modulation[:, -1:]
        return after(layer, x, modulation, attended)
