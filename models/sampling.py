"""Next Shortcut Prediction (Eq. 6 and 7). The teacher samples through the same loop, with more steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .context import Block

if TYPE_CHECKING:
    from .networks.base import Network, Stepper
    from .networks.plan import Call, Plan

Trajectory = list[list[Tensor]]
"""For each patch its states, from noise to data, each (batch, token, channel) in float32."""


def rollout(
    network: Network, plan: Plan, noise: Tensor, labels: Tensor, guidance: Sequence[float] | None = None
) -> Trajectory:
    """From `noise`, (batch, patch, token, channel), patch by patch. `guidance`, one a patch, doubles the batch."""
    trajectory = [[patch] for patch in noise.float().unbind(1)]
    velocity_at = guided_stepper(network, plan, labels, guidance)
    for call in plan.calls:
        patch, step, _ = call.blocks[-1]
        velocity = velocity_at(call, gather(trajectory, call.blocks))  # Eq. 6
        dt = plan.schedule.times[patch][step + 1] - plan.schedule.times[patch][step]
        trajectory[patch].append(trajectory[patch][step] + dt * velocity)  # Eq. 7
    return trajectory


def guided_stepper(network: Network, plan: Plan, labels: Tensor, guidance: Sequence[float] | None) -> Stepper:
    """The network's stepper, with classifier-free guidance."""
    if guidance is None:
        return network.stepper(plan, labels)
    both = network.stepper(plan, torch.cat([labels, torch.full_like(labels, network.classes)]))

    def step(call: Call, states: Tensor) -> Tensor:
        conditional, unconditional = both(call, torch.cat([states, states])).chunk(2)
        return unconditional + guidance[call.blocks[-1].patch] * (conditional - unconditional)

    return step


def gather(trajectory: Trajectory, blocks: Sequence[Block]) -> Tensor:
    """The states of `blocks`, as (batch, block, token, channel)."""
    return torch.stack([trajectory[block.patch][max(block.step, 0)] for block in blocks], dim=1)


def result(trajectory: Trajectory) -> Tensor:
    """The finished patches, as (batch, patch, token, channel)."""
    return torch.stack([states[-1] for states in trajectory], dim=1)
