"""Next Shortcut Prediction (Eq. 6 and 7). The teacher samples through the same loop, with more steps."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from .cache import Cache
from .context import Block
from .plan import Plan
from .transformer import Transformer

Trajectory = list[list[Tensor]]
"""For each patch its states, from noise to data, each (batch, token, channel) in float32."""


def rollout(
    network: Transformer,
    plan: Plan,
    cache: Cache,
    noise: Tensor,
    labels: Tensor,
    guidance: Sequence[float] | None = None,
) -> Trajectory:
    """Draw `noise`, (batch, patch, token, channel), patch by patch. `guidance`, one a patch, doubles the batch."""
    schedule = plan.schedule
    trajectory = [[patch] for patch in noise.float().unbind(1)]
    if guidance is not None:
        labels = torch.cat([labels, torch.full_like(labels, network.classes)])

    for patch, group in groupby(plan.calls, key=lambda call: call.blocks[-1].patch):
        calls = list(group)
        # adaLN is a third of the weights and does not depend on the state: run it once for the whole patch.
        times = torch.tensor([block.time(schedule) for call in calls for block in call.blocks], device=noise.device)
        sizes = [len(call.blocks) for call in calls]
        modulations = zip(*(m.split(sizes, dim=1) for m in network.modulations(labels, times)), strict=True)

        for step, (call, modulation) in enumerate(zip(calls, modulations, strict=True)):
            states = gather(trajectory, call.blocks)
            if guidance is not None:
                states = torch.cat([states, states])
            patches = [block.patch for block in call.blocks]
            velocity = network(states, patches, modulation, partial(cache.attend, call))[:, -1]
            if guidance is not None:
                conditional, unconditional = velocity.chunk(2)
                velocity = unconditional + guidance[patch] * (conditional - unconditional)
            dt = schedule.times[patch][step + 1] - schedule.times[patch][step]
            trajectory[patch].append(trajectory[patch][step] + dt * velocity)  # Eq. 7
    return trajectory


def gather(trajectory: Trajectory, blocks: Sequence[Block]) -> Tensor:
    """The states of `blocks`, as (batch, block, token, channel)."""
    return torch.stack([trajectory[block.patch][max(block.step, 0)] for block in blocks], dim=1)


def result(trajectory: Trajectory) -> Tensor:
    """The finished patches, as (batch, patch, token, channel)."""
    return torch.stack([states[-1] for states in trajectory], dim=1)
