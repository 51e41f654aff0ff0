"""attention.c as a differentiable function. Activations are (unit, channel, LANES tokens), in float32."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...context import Block, Context
from .library import LANES, Arguments, address, aligned, empty, fields

UNSEEN, SEEN, HISTORY = range(3)


def layout(context: Context, blocks: tuple[Block, ...], held: Mapping[int, Block], slots: int) -> Tensor:
    """For each block: its patch, its slot, and how it sees each slot. `held` has the block in each, these included."""

    def sight(block: Block, other: Block | None) -> int:
        if other is None or not context.sees(block, other):
            return UNSEEN
        return HISTORY if other.is_history_of(block) else SEEN

    slot_of = {block: slot for slot, block in held.items()}
    rows = [[block.patch, slot_of[block], *(sight(block, held.get(slot)) for slot in range(slots))] for block in blocks]
    return torch.tensor(rows, dtype=torch.int32, device="cpu")


class PackedCache:
    """One layer's keys and values, as the kernel's matmuls take them. With gradients, no slot may be written twice."""

    def __init__(self, dtype: torch.dtype, batch: int, heads: int, slots: int, rotary: Tensor) -> None:
        """`rotary` is (patch, unit, cosine or sine, channel, LANES tokens)."""
        _, units, _, channels, _ = rotary.shape
        self.rotary, forms = rotary, 4 if torch.is_grad_enabled() else 2
        self.entries = torch.empty(batch, heads, slots, units, forms, channels, LANES, dtype=dtype, device="cpu")
        # It has no content. Each call takes it and makes the next, so that autograd visits the calls in reverse,
        # and its gradient is that of the keys and values.
        self.link = empty().expand(batch, heads, slots, units, 2, channels, LANES)

    def attend(self, qkv: Tensor, layout: Tensor, bias: Tensor | None) -> Tensor:
        """Store some blocks' keys and values, and answer their queries. `bias` is each head's, on history."""
        batch, _, _, units, forms, _, _ = self.entries.shape
        if qkv.shape[0] != batch * layout.shape[0] * units:
            raise ValueError(f"This rollout began with {batch} labels, and needs as many states.")
        if qkv.requires_grad and forms < 4:
            raise ValueError("This rollout began without gradients, so its cache cannot pass them on.")
        if not torch.is_grad_enabled():
            return _forward(self.entries, self.rotary, layout, qkv, bias)
        y, self.link = _Attention.apply(self.entries, self.rotary, layout, qkv, bias, self.link)
        return y


class _Arguments(Arguments):
    _fields_ = fields(
        "batch blocks units heads channels slots forms layout rotary bias qkv cache y dy dqkv dcache dbias"
    )

    def __init__(self, entries: Tensor, rotary: Tensor, layout: Tensor, qkv: Tensor, bias: Tensor | None) -> None:
        self.batch, self.heads, self.slots, self.units, self.forms, self.channels, _ = entries.shape
        self.cache, self.rotary, self.layout, self.qkv, self.bias = map(address, (entries, rotary, layout, qkv, bias))
        self.blocks = layout.shape[0]


def _forward(entries: Tensor, rotary: Tensor, layout: Tensor, qkv: Tensor, bias: Tensor | None) -> Tensor:
    op = _Arguments(entries, rotary, layout, qkv, bias)
    y = empty(qkv.shape[0], op.heads * op.channels, LANES)
    op.y = y.data_ptr()
    op.run("attention_forward", entries.dtype, op.slots * op.units * LANES)
    return y


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> tuple[Tensor, Tensor]:
        entries, rotary, layout, qkv, bias, link = tensors
        y, ctx.constants = _forward(entries, rotary, layout, qkv, bias), (rotary, layout)
        ctx.save_for_backward(entries, qkv, bias, y)
        return y, empty().expand_as(link)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dcache: Tensor) -> tuple[Tensor | None, ...]:
        (entries, qkv, bias, y), (rotary, layout) = ctx.saved_tensors, ctx.constants
        op, dy, dcache = _Arguments(entries, rotary, layout, qkv, bias), aligned(dy), aligned(dcache)
        dqkv, dbias = torch.empty_like(qkv), empty(op.batch, op.heads)
        op.y, op.dy, op.dqkv, op.dcache, op.dbias = map(address, (y, dy, dqkv, dcache, dbias))
        op.run("attention_backward", entries.dtype, op.slots * op.units * LANES)
        return None, None, None, dqkv, None if bias is None else dbias.sum(0), dcache
