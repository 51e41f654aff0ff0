"""The student that is the teacher's own network: a few calls of it, with fitted steps between them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..context import Block, Context
from ..errors import ModelError
from ..fitted_scheduler import call_tensors, next_state
from ..grid import Grid
from ..schedule import Schedule
from ..text.condition import TextCondition
from .base import Network, Stepper
from .denoiser import Denoiser
from .plan import Call, Plan, plan


class FittedCall(NamedTuple):
    state: int  # the teacher's state that it stands in for
    timestep: float
    scale: float  # from a state on the flow to the network's input
    guess: Sequence[float] | None  # as in `call_tensors`


class FittedNetwork(Network):
    trains_on_rollouts = True

    def __init__(
        self,
        denoiser: Denoiser,
        grid: Grid,
        classes: int,
        calls: Sequence[FittedCall],
        weights: Sequence[Tensor],
        guidance: float,
    ) -> None:
        """`weights` are those of the step after each call. `guidance` is applied at every call, with two passes."""
        super().__init__(grid, classes)
        self.denoiser, self.calls, self.guidance = denoiser, tuple(calls), guidance
        self.steps = nn.ParameterList(weight.clone() for weight in weights)
        self.lora_rank: int | None = None

    @classmethod
    def restore(
        cls, record: dict[str, Any], denoiser: Denoiser, grid: Grid, classes: int, tensors: dict[str, Tensor]
    ) -> Self:
        """`tensors` are a MODEL's, or only those of the diffusers network, as an export holds them."""
        calls, weights = [FittedCall(**call) for call in record["calls"]], list(map(torch.tensor, record["weights"]))
        network = cls(denoiser, grid, classes, calls, weights, record["guidance"])
        if record["lora_rank"]:
            network.add_lora(record["lora_rank"])
        (network if "steps.0" in tensors else network.denoiser.module).load_state_dict(tensors, assign=True)
        return network

    def record(self) -> dict[str, Any]:
        own = {"denoiser": self.denoiser.record(), "guidance": self.guidance, "lora_rank": self.lora_rank}
        steps = {"calls": [call._asdict() for call in self.calls], "weights": [step.tolist() for step in self.steps]}
        return {"teacher_network": own | steps}

    def get_extra_state(self) -> Tensor:
        """A checkpoint holds its calls, since a fit on another machine might choose others."""
        return torch.tensor(list(json.dumps(self.calls).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.calls = tuple(FittedCall(*call) for call in json.loads(bytes(state.tolist())))

    @property
    def text_condition(self) -> TextCondition | None:
        return self.denoiser.text

    def stepper(self, plan: Plan, labels: Tensor) -> Stepper:
        history, conditions = list[Tensor](), self.denoiser.conditions(labels)
        (times,) = plan.schedule.times
        scales = [1.0, *(call.scale for call in self.calls[1:]), 1.0]  # noise and data need none
        if self.recompute:
            self.denoiser.module.enable_gradient_checkpointing()

        def step(call: Call, states: Tensor) -> Tensor:
            k, state = call.blocks[-1].step, states[:, -1:]
            x = scales[k] * self.grid.join(state)
            prediction = self.denoiser(x, self.calls[k].timestep, conditions, self.guidance)
            history.extend(call_tensors(x, prediction, self.calls[k].guess))
            following = self.grid.split(next_state(history, self.steps[k], self.denoiser.filter_side) / scales[k + 1])
            return (following - state)[:, 0] / (times[k + 1] - times[k])

        return step

    def velocities(
        self, states: Tensor, labels: Tensor, blocks: tuple[Block, ...], schedule: Schedule, context: Context
    ) -> Tensor:
        step = self.stepper(whole := plan(schedule, context), labels)
        return torch.stack([step(call, state) for call, state in zip(whole.calls, states.split(1, 1), strict=True)], 1)

    def teacher_states(self, steps: int, teacher_steps: int) -> tuple[int, ...]:
        if steps != len(self.calls):
            raise ModelError(
                f"This student's steps were fitted for {len(self.calls)} calls, not {steps}. Leave the schedule out, "
                f"or distil another student with student.schedule={steps}."
            )
        return 0, *(call.state for call in self.calls[1:]), teacher_steps

    def add_lora(self, rank: int) -> None:
        """Adapters on every linear layer and convolution. They start at zero, and the other weights are frozen."""
        from peft import LoraConfig, get_peft_model

        module = self.denoiser.module
        layers = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        self.denoiser.module = get_peft_model(module, LoraConfig(r=rank, lora_alpha=rank, target_modules=layers)).eval()
        self.lora_rank = rank

    def merge_lora(self) -> None:
        if self.lora_rank:
            self.denoiser.module, self.lora_rank = self.denoiser.module.merge_and_unload(), None

    def frozen(self) -> set[str]:
        names = self.denoiser.state_dict(prefix="denoiser.") if self.lora_rank else ()
        return {name for name in names if ".lora_" not in name}

    def place(self, device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
        if dtype is not None and dtype.itemsize == 1:
            return super().place(device, dtype)  # which refuses
        self.merge_lora()
        self.to(device).denoiser.place(device, dtype)
        return dtype

    def activations(self, tokens: int) -> int:
        return self.denoiser.activations(tokens * self.denoiser.passes(self.guidance))
