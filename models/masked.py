"""The block-causal training pass: every block at once, under the mask that the context gives."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .context import Block, Context
from .transformer import Attend, Transformer


def masked_pass(
    network: Transformer,
    states: Tensor,
    labels: Tensor,
    times: Tensor,
    blocks: tuple[Block, ...],
    context: Context,
    features: list[Tensor] | None = None,
) -> Tensor:
    """Velocities at `states`, (batch, block, token, channel)."""
    attend = _attention(context, blocks, network.grid.patch_tokens, network.device)
    return network(states, [block.patch for block in blocks], network.modulations(labels, times), attend, features)


def patch_causal_pass(
    network: Transformer, patches: Tensor, labels: Tensor, times: Tensor, features: list[Tensor] | None = None
) -> Tensor:
    """The teacher's pass: one block a patch, which sees itself and the patches before it."""
    blocks = tuple(Block(patch, 0, finished=True) for patch in range(network.grid.patches))
    return masked_pass(network, patches, labels, times, blocks, Context(), features)


@lru_cache(maxsize=8)
def _attention(context: Context, blocks: tuple[Block, ...], tokens: int, device: torch.device) -> Attend:
    with torch.inference_mode(False):  # the mask is kept, and may be used for training later
        mask = context.mask(blocks).repeat_interleave(tokens, 0).repeat_interleave(tokens, 1).to(device)
    return lambda _, queries, keys, values: scaled_dot_product_attention(queries, keys, values, mask)
