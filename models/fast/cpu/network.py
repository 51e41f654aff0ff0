"""The transformer's passes through the C kernels, five a layer, with gradients where they are enabled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...context import Block, Context
from ...networks.base import Stepper
from ...networks.plan import Call, Plan
from ...sampling import Trajectory, rollout
from ..hardware import AMX, compute_dtype
from ..matmul import is_int8
from .attention import PackedCache, layout
from .library import LANES, aligned, has_kernels
from .linear import Before, Matrix, linear

if TYPE_CHECKING:
    from ...networks.transformer import Transformer

AMX_WIDTH = 256
"""From this width on, a CPU with AMX is left to oneDNN, which uses those units."""

PART_VALUES, LEAST_SAMPLES = 2**17, 16
"""Tokens × width that a thread samples at once, and the samples that it takes to pay for reading large weights."""


def suits(network: Transformer) -> bool:
    """It depends on the network and the machine alone, so that every batch of a job takes the same route."""
    if torch.compiler.is_compiling() or not network.output.weight.is_cpu:
        return False
    size, dtype = network.size, compute_dtype(network.output.weight)
    if network.grid.patch_tokens % LANES or size.width // size.heads % LANES:
        return False
    if (AMX and dtype == torch.bfloat16 and size.width >= AMX_WIDTH) or is_int8(network.layers[0].qkv.weight):  # type: ignore[union-attr, arg-type]
        return False
    return has_kernels(dtype)


def rollout_in_parts(
    network: Transformer, plan: Plan, noise: Tensor, labels: Tensor, guidance: Sequence[float] | None
) -> Trajectory:
    """`rollout`, on as many samples at a time as the processor's cache holds."""
    values = network.grid.patch_tokens * network.size.width * (1 if guidance is None else 2)
    count = -(-len(labels) // (torch.get_num_threads() * max(LEAST_SAMPLES, PART_VALUES // values)))
    parts = zip(noise.tensor_split(count), labels.tensor_split(count), strict=True)
    patches = zip(*(rollout(network, plan, *part, guidance) for part in parts), strict=True)
    return [[torch.cat(states) for states in zip(*patch, strict=True)] for patch in patches]


class KernelNetwork:
    """Stands in for `Transformer.forward` in one pass or rollout. Its casts of the weights live only that long."""

    def __init__(self, network: Transformer) -> None:
        self.network, self.dtype = network, compute_dtype(network.output.weight)
        self.input, self.middle, self.output = map(self._matrix, (network.input, network.middle, network.output))
        names = "qkv", "attention_out", "mlp_in", "mlp_out"
        self.layers = [[self._matrix(getattr(layer, name)) for name in names] for layer in network.layers]
        self.input_norm, self.middle_norm, self.output_norm = map(
            _as_modulation, (network.input_norm, network.middle_norm, network.output_norm)
        )
        self.input_position, self.middle_position = (
            _to_lanes(table[network.positions]).unflatten(0, (network.grid.patches, -1)).unbind()
            for table in (network.input_position, network.middle_position)
        )
        channels = network.rotary.shape[-1]
        self.rotary = _to_lanes(network.rotary.flatten(2)).view(network.grid.patches, -1, 2, channels, LANES)
        bias = network.history_bias
        self.biases = [None] * len(self.layers) if bias is None else bias.float().contiguous().unbind()

    def masked_pass(
        self,
        states: Tensor,
        modulations: Sequence[Tensor],
        blocks: tuple[Block, ...],
        context: Context,
        features: list[Tensor] | None,
    ) -> Tensor:
        return self._pass(states, blocks, modulations, _masked_layout(context, blocks), None, features)

    def stepper(self, plan: Plan, rows: Tensor, modulations: Iterator[Sequence[Tensor]]) -> Stepper:
        """`modulations` has each call's for the distinct labels, and `rows` says which is each sample's."""
        layouts, slots = _rollout_layouts(plan, torch.is_grad_enabled())
        caches, ahead = [self._cache(len(rows), slots) for _ in self.layers], iter(layouts)

        def step(call: Call, states: Tensor) -> Tensor:
            own = [modulation.float().index_select(0, rows) for modulation in next(modulations)]
            return self._pass(states, call.blocks, own, next(ahead), caches, None)[:, -1]

        return step

    def _pass(
        self,
        states: Tensor,
        blocks: tuple[Block, ...],
        modulations: Sequence[Tensor],
        layout: Tensor,
        caches: list[PackedCache] | None,
        features: list[Tensor] | None,
    ) -> Tensor:
        dtype, shape, grid = self.dtype, states.shape[:3], self.network.grid
        if states.shape[1:] != (len(blocks), grid.patch_tokens, grid.token_channels):
            raise ValueError(f"States of shape {tuple(states.shape)} do not fit {len(blocks)} blocks of {grid}.")
        x = linear(dtype, _to_lanes(states), self.input, residual=_positions(self.input_position, blocks))
        x = linear(dtype, x, None, Before.NORM, *self.input_norm)
        for index, modulation in enumerate(modulations):
            if index == len(self.layers) // 2:
                positions = _positions(self.middle_position, blocks)
                x = linear(dtype, x, self.middle, Before.NORM, *self.middle_norm, residual=positions)
            modulation = modulation.float().expand(*shape[:2], 1, -1).flatten(0, 2)
            if caches is None and self.network.recompute and torch.is_grad_enabled():
                x = checkpoint(self._layer, index, x, modulation, layout, None, use_reentrant=False)
            else:
                x = self._layer(index, x, modulation, layout, caches[index] if caches else None)
            if features is not None:
                features.append(x.mT.reshape(*shape, -1))
        return linear(dtype, x, self.output, Before.NORM, *self.output_norm).mT.reshape(*shape, -1)

    def _layer(self, index: int, x: Tensor, modulation: Tensor, layout: Tensor, cache: PackedCache | None) -> Tensor:
        dtype, (qkv, attention_out, mlp_in, mlp_out) = self.dtype, self.layers[index]
        attention_gate, mlp_gate, scale, mlp_scale, shift, mlp_shift = modulation.chunk(6, dim=1)
        cache = cache or self._cache(len(modulation) // len(layout), len(layout))
        attended = cache.attend(linear(dtype, x, qkv, Before.NORM, scale, shift), layout, self.biases[index])
        x = linear(dtype, attended, attention_out, gate=attention_gate, residual=x)
        hidden = linear(dtype, x, mlp_in, Before.NORM, mlp_scale, mlp_shift)
        return linear(dtype, hidden, mlp_out, Before.GELU, gate=mlp_gate, residual=x)

    def _matrix(self, layer: nn.Linear) -> Matrix:
        return Matrix(layer, self.dtype)

    def _cache(self, batch: int, slots: int) -> PackedCache:
        return PackedCache(self.dtype, batch, self.network.size.heads, slots, self.rotary)


def _to_lanes(x: Tensor) -> Tensor:
    """(..., token, channel) to (unit, channel, LANES tokens)."""
    return aligned(x.float().reshape(-1, LANES, x.shape[-1]).mT)


def _as_modulation(norm: nn.RMSNorm) -> tuple[Tensor, Tensor]:
    scale = norm.weight.float()[None] - 1
    return scale, torch.zeros_like(scale)


def _positions(table: Sequence[Tensor], blocks: tuple[Block, ...]) -> Tensor:
    return table[blocks[0].patch] if len(blocks) == 1 else torch.cat([table[block.patch] for block in blocks])


@lru_cache(maxsize=32)
def _masked_layout(context: Context, blocks: tuple[Block, ...]) -> Tensor:
    return layout(context, blocks, dict(enumerate(blocks)), len(blocks))


@lru_cache(maxsize=32)
def _rollout_layouts(plan: Plan, training: bool) -> tuple[Sequence[Tensor], int]:
    """Each call's, and the number of slots. The backward pass needs every block's keys, so it reuses none."""
    if training:
        blocks = plan.context.blocks(plan.schedule)
        return _masked_layout(plan.context, blocks).split([len(call.blocks) for call in plan.calls]), len(blocks)
    held: dict[int, Block] = {}
    layouts = []
    for call in plan.calls:
        held.update(zip(call.slots, call.blocks, strict=True))
        layouts.append(layout(plan.context, call.blocks, held, plan.slots))
    return layouts, plan.slots
