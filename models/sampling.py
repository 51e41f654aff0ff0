"""Next Shortcut Prediction (Eq. 6 and 7). The teacher samples through the same loop, with more steps."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .context import Block
from .networks.cache import Slots, Visit
from .networks.plan import Plan
from .networks.transformer import Transformer

Trajectory = list[list[Tensor]]
"""For each patch its states, from noise to data, each (batch, token, channel) in float32."""

CONDITIONS, CUDA_CONDITIONS = 256, 1024
"""Pairs of a label and a time that pass through adaLN together: enough to pay for reading its weights."""


def rollout(
    network: Transformer,
    plan: Plan,
    cache: Slots,
    noise: Tensor,
    labels: Tensor,
    guidance: Sequence[float] | None = None,
) -> Trajectory:
    """Draw `noise`, (batch, patch, token, channel), patch by patch. `guidance`, one a patch, doubles the batch."""
    schedule = plan.schedule
    trajectory = [[patch] for patch in noise.float().unbind(1)]
    if guidance is not None:
        labels = torch.cat([labels, torch.full_like(labels, network.classes)])

    for call, modulation in zip(plan.calls, _modulations(network, plan, labels), strict=True):
        patch, step, _ = call.blocks[-1]
        states = gather(trajectory, call.blocks)
        if guidance is not None:
            states = torch.cat([states, states])
        velocity = network(states, [block.patch for block in call.blocks], modulation, Visit(cache, call))[:, -1]
        if guidance is not None:
            conditional, unconditional = velocity.chunk(2)
            velocity = unconditional + guidance[patch] * (conditional - unconditional)
        dt = schedule.times[patch][step + 1] - schedule.times[patch][step]
        trajectory[patch].append(trajectory[patch][step] + dt * velocity)  # Eq. 7
    return trajectory


def _modulations(network: Transformer, plan: Plan, labels: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each call's. adaLN is a third of the weights and does not depend on the state, so it runs for many at once."""
    ahead, steps = max(1, (CUDA_CONDITIONS if labels.is_cuda else CONDITIONS) // len(labels)), plan.schedule.steps
    for start in range(0, len(plan.calls), ahead):
        calls = plan.calls[start : start + ahead]
        blocks = [block for call in calls for block in call.blocks]
        # Filled on the device: a copy from the host would wait for it, and cannot be part of a CUDA graph.
        times = torch.stack([labels.new_full((), block.time(plan.schedule), dtype=torch.float32) for block in blocks])
        modulations = network.modulations(labels, times, [steps[block.patch] for block in blocks])
        yield from zip(*(m.split([len(call.blocks) for call in calls], dim=1) for m in modulations), strict=True)


def gather(trajectory: Trajectory, blocks: Sequence[Block]) -> Tensor:
    """The states of `blocks`, as (batch, block, token, channel)."""
    return torch.stack([trajectory[block.patch][max(block.step, 0)] for block in blocks], dim=1)


def result(trajectory: Trajectory) -> Tensor:
    """The finished patches, as (batch, patch, token, channel)."""
    return torch.stack([states[-1] for states in trajectory], dim=1)
