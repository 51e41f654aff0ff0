"""One batch through `rollout`, by the fastest path that the device has."""

from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..fast.cuda.replay import Replay
from ..fast.hardware import can_fuse, compute_dtype, keep_freed_memory, tuned_cuda
from ..sampling import Trajectory, rollout
from .cache import KVCache
from .plan import Plan
from .transformer import Transformer

REPLAY_WORK = 4096 * 768**2
"""Tokens × width² of a call, up to which launching its kernels takes as long as running them: Base at batch 64."""
REPLAY_LAYERS = 16_384
"""A longer rollout would take too long to capture."""

_replays: WeakKeyDictionary[Transformer, Replay] = WeakKeyDictionary()


@torch.no_grad()
def draw(
    network: Transformer, plan: Plan, noise: Tensor, labels: Tensor, guidance: tuple[float, ...] | None
) -> Trajectory:
    rows, dtype = len(labels) * (1 if guidance is None else 2), compute_dtype(network.output.weight)
    if noise.is_cpu:
        keep_freed_memory()
    if not tuned_cuda(noise.device):
        return rollout(network, plan, KVCache(network, plan, rows), noise, labels, guidance)

    def states(noise: Tensor, labels: Tensor) -> Tensor:
        runner: Any = network
        if dtype.itemsize == 2 and network.history_bias is None and can_fuse(network.device):
            from ..fast.cuda.network import FusedNetwork

            runner = FusedNetwork(network, dtype)
        return torch.stack([*chain(*rollout(runner, plan, KVCache(network, plan, rows), noise, labels, guidance))])

    work = rows * network.grid.patch_tokens * network.size.width**2
    with torch.cuda.device(network.device):
        if work > REPLAY_WORK or len(plan.calls) * network.size.depth > REPLAY_LAYERS:
            drawn = states(noise, labels)
        else:
            # A graph reads the weights where they lie: it follows changes in place, and must be dropped if they move.
            places = tuple(tensor.data_ptr() for tensor in chain(network.parameters(), network.buffers()))
            key = plan, guidance, noise.shape, noise.dtype, network.dtype, dtype, network.float8, places
            drawn = _replays.setdefault(network, Replay())(key, states, noise, labels)
    remaining = iter(drawn)
    return [list(islice(remaining, steps + 1)) for steps in plan.schedule.steps]


def release(network: Transformer) -> None:
    """Free the network's graph, which holds a cache of keys and values."""
    _replays.pop(network, None)
