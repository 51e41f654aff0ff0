"""Attention, by the fastest route for its device. Tensors are (batch, head, token, channel)."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .hardware import AMX

MOST_KEYS = 2048
"""Up to here a CPU is faster with two plain matmuls than with torch's fused kernel, and the scores fit its memory."""
CHUNK_VALUES = 2**20
"""Keys that a CPU takes at a time when sampling, so that they and their scores stay in its cache."""


def attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """`bias`, which broadcasts to (head, query, key), is added to the scores. It is −∞ where a key is not seen."""
    # With AMX the fused kernel is faster at sampling large patches.
    tiled = AMX and queries.dtype == torch.bfloat16 and queries.shape[2] >= 64 and bias is None
    if queries.device.type != "cpu" or keys.shape[2] > MOST_KEYS or tiled or torch.compiler.is_exporting():
        return scaled_dot_product_attention(queries, keys, values, None if bias is None else bias.to(queries.dtype))
    queries, rows = queries * queries.shape[-1] ** -0.5, max(1, CHUNK_VALUES // keys[0].numel())
    if torch.is_grad_enabled() or rows >= len(keys):
        return _by_matmuls(queries, keys, values, bias)
    chunks = zip(queries.split(rows), keys.split(rows), values.split(rows), strict=True)
    return torch.cat([_by_matmuls(*chunk, bias).transpose(1, 2) for chunk in chunks]).transpose(1, 2)


def _by_matmuls(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and queries.shape[2] >= 64:
        return (keys @ queries.mT).softmax(2).mT @ values  # as the left factor, the keys need no repacking
    scores = queries @ keys.mT
    return (scores if bias is None else scores.add_(bias.to(scores.dtype))).softmax(3) @ values
