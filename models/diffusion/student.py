"""The student that is the teacher's own network: a few calls of it, with learned steps between them."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..autoencoder import Autoencoder
from ..condition import Condition
from ..context import Context
from ..errors import ModelError
from ..fast.allocator import release_freed_memory
from ..files.component import Component
from ..files.weights import Copy
from ..model import FORMAT, NETWORK
from ..networks.trainable import Trainable
from ..portable.eight_bits import use_8_bits
from ..portable.learned_steps import LearnedSteps, Plan
from ..portable.plans import Learned, call_counts, encoded, nearest_count, plan_from_noise
from .denoiser import Denoiser
from .solver_model import DiffusionModel, Extent

WEIGHTS_APART = "teachers_weights"
"""In the description of a student whose frozen weights lie in its `NETWORK` folder."""


class NetworkCall(NamedTuple):
    state: int  # the teacher's state that it stands in for
    timestep: float
    scale: float  # from a state on the flow to the network's input
    guess: Sequence[float] | None  # as in `call_tensors`


class FusedLora(NamedTuple):
    """One of a teacher's."""

    name: str
    scale: float
    checksum: float | None  # by which an export knows it again


class Origin(NamedTuple):
    """What a student knows of its teacher. Those of 0.3 know none of it."""

    weights: str | None = None  # the fingerprint of its network and autoencoder
    scheduler: dict[str, Any] | None = None  # the config that it was saved with
    guidance: float | None = None  # that of the trajectories
    tuned_base: bool = False  # whether the weights under the student's LoRA may differ from the teacher's
    loras: Sequence[Sequence[Any]] = ()  # each a `FusedLora`
    dtype: str = "float32"  # in which its network is stored
    variant: str | None = None


class StudentNetwork(Trainable):
    """All that training may change: the denoiser, and the weights of the step after each call."""

    base: Component | None = None
    """The teacher's network, as long as the denoiser has its weights, under any LoRA."""
    tuned_whole = False

    def __init__(
        self,
        denoiser: Denoiser,
        calls: Sequence[NetworkCall],
        weights: Sequence[Tensor],
        learned: Learned | None = None,
    ) -> None:
        super().__init__()
        self.denoiser, self.calls = denoiser, tuple(calls)
        self.steps = nn.ParameterList(weight.clone() for weight in weights)
        self.take(learned or Learned())

    def take(self, learned: Learned) -> None:
        self.learned = learned
        if learned.ranges:
            use_8_bits(self.denoiser.bare(), learned.ranges)

    def get_extra_state(self) -> Tensor:
        """A checkpoint holds its whole fit, since one on another machine might choose other calls."""
        fit = {"calls": self.calls, "learned": self.learned.record()} if any(self.learned) else self.calls
        return torch.frombuffer(bytearray(json.dumps(fit).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        fit = json.loads(state.cpu().numpy().tobytes())
        if isinstance(fit, dict):
            self.take(Learned.of(fit["learned"]))
            fit = fit["calls"]
        self.calls = tuple(NetworkCall(*call) for call in fit)

    def add_lora(self, rank: int) -> None:
        """Adapters on the linear layers and convolutions, with the other weights frozen. They change no output yet.

        An adapter that it has already, of this rank or less, becomes a part of the new one.
        """
        earlier = {name: weight for name, weight in self.named_parameters() if ".lora_" in name}
        if self.lora_rank:
            self.denoiser.module = self.denoiser.module.unload()
        self.denoiser.add_adapters(rank)
        self.lora_rank = rank
        for name, weight in earlier.items():
            self.get_parameter(name).data[: weight.shape[0], : weight.shape[1]] = weight.data

    def thaw(self) -> None:
        """From now on all its weights are trained."""
        self.denoiser.float()
        self.base, self.tuned_whole = None, True

    def merge_lora(self) -> None:
        """Into new tensors, since others may share the frozen ones."""
        if not self.lora_rank:
            return
        random = torch.Generator(self.device).manual_seed(0)
        with torch.no_grad():
            for layer in self.denoiser.module.modules():
                if hasattr(layer, "base_layer"):
                    weight = layer.base_layer.weight
                    merged = _rounded(weight.float() + layer.get_delta_weight("default"), weight.dtype, random)
                    layer.base_layer.weight = nn.Parameter(merged, requires_grad=False)
                    if weight.is_cpu and weight.nbytes > 2**20:
                        release_freed_memory()
        self.denoiser.module = self.denoiser.module.unload()
        self.lora_rank = self.base = None

    def frozen(self) -> set[str]:
        names = () if self.tuned_whole else self.denoiser.state_dict(prefix="denoiser.")
        return {name for name in names if ".lora_" not in name}

    def hidden_matrices(self) -> list[Tensor]:
        """Those of convolutions too, which hold most of a UNet."""
        trained, layers = set(self.trained()), self.denoiser.modules()
        return [it.weight for it in layers if isinstance(it, nn.Linear | nn.Conv2d) and it.weight in trained]

    def stored_apart(self) -> set[str]:
        return self.frozen() if self.base else set()


@dataclass
class DiffusionStudent(DiffusionModel):
    network: StudentNetwork
    grid: Extent
    condition: Condition
    autoencoder: Autoencoder | None
    guidance: float  # applied at every call; 1 where it is built into the weights
    teacher_times: tuple[float, ...]
    own_history: bool
    origin: Origin
    bounded: bool = False

    def __post_init__(self) -> None:
        self.classes = self.condition.classes
        self._told: set[int] = set()

    @property
    def denoiser(self) -> Denoiser:
        return self.network.denoiser

    @property
    def steps(self) -> int:
        return len(self.network.calls)

    @property
    def plans(self) -> list[Plan]:
        network, learned = self.network, self.network.learned
        calls = [call._asdict() for call in network.calls]
        return [
            Plan(calls, [*network.steps], learned.readouts, self.guidance, self.image_shape[1:]),
            *learned.more_plans,
        ]

    @property
    def counts(self) -> list[int]:
        return call_counts(self.plans)

    @property
    def guidances(self) -> list[float]:
        return sorted({plan.guidance for plan in self.plans if plan.start is None})

    def states(self, conditions: Tensor, noise: Tensor, steps: int, guidance: float) -> Iterator[Tensor]:
        from ..portable.class_pipeline import solve  # it imports diffusers

        network, denoiser = self.network, self.denoiser
        if network.recompute:
            denoiser.module.enable_gradient_checkpointing()
        downscale = self.image_shape[1] // self.shape[1]
        plan = plan_from_noise(self.plans, steps, guidance, [downscale * side for side in noise.shape[2:]])
        reader = network.learned.reader
        scheduler = LearnedSteps(plan, denoiser.filter_side, self.own_history, reader, denoiser.bare(), guidance)
        inputs = solve(lambda x, t: denoiser(x, t, conditions, guidance), scheduler, noise)
        scales = [call["scale"] for call in plan.calls[1:]] + [1.0]
        return (x / scale for x, scale in zip(islice(inputs, 1, None), scales, strict=True))

    def record(self) -> dict[str, Any]:
        network, (channels, height, width) = self.network, self.shape
        own = {
            "denoiser": self.denoiser.record(),
            "guidance": self.guidance,
            "lora_rank": network.lora_rank,
            "calls": [call._asdict() for call in network.calls],
            "weights": [step.tolist() for step in network.steps],
        }
        newer: dict[str, Any] = {"learned": network.learned.record()} if any(network.learned) else {}
        if network.base:
            newer[WEIGHTS_APART] = True
        return {
            "format": FORMAT,
            "version": 4 if newer else 3,
            "teacher_network": own,
            "grid": {"channels": channels, "size": height, "cell": height, "token": 1, "width": width},
            "context": asdict(Context(self.own_history)),
            "times": [[1.0, *(self.teacher_times[call.state] for call in network.calls[1:]), 0.0]],
            "teacher_times": self.teacher_times,
            "guidance": 1.0,
            "autoencoder": self.autoencoder is not None,
            "classes": self.classes,
            "origin": self.origin._asdict(),
            **newer,
            **({"ranges": encoded({"decoder": self.decoder_ranges()})} if self.decoder_ranges() else {}),
            **({"bounded": True} if self.bounded else {}),
        }

    def save_fixed_parts(self, folder: Path, copy: Copy = shutil.copyfile) -> None:
        super().save_fixed_parts(folder, copy)
        if self.network.base:
            self.network.base.save(folder / NETWORK, copy)

    def _taken(self, steps: int, guidance: float | None) -> tuple[int, float]:
        count, fitted = nearest_count(self.plans, steps, self._told), self.guidances
        if guidance in (None, self.origin.guidance):
            return count, self.guidance
        if guidance is not None and fitted[0] <= guidance <= fitted[-1]:
            return count, guidance
        if len(fitted) > 1:
            raise ModelError(f"This student takes a guidance from {fitted[0]:g} to {fitted[-1]:g}, not {guidance:g}.")
        raise ModelError(
            "This student has its teacher's guidance built in, and takes no other. Leave guidance out, or distil one "
            "with a list as generate.guidance."
        )

    def _place(self, device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
        if self.network.learned.ranges or self.decoder_ranges():
            dtype = self._dtype_beside_8_bits(device, dtype)
        self.network.merge_lora()
        self.network.base = None  # its files may go, and its user may change the weights
        self.denoiser.place(device, dtype)
        self.network.steps.to(device)
        return dtype


def _rounded(exact: Tensor, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """Up or down by chance, without bias. To the nearest, every change under half a step of 16 bits would be lost."""
    nearest = exact.to(dtype)
    if dtype == exact.dtype:
        return nearest
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance = error / (other.float() - nearest)
    return torch.where(torch.rand(exact.shape, generator=random, device=exact.device) < chance, other, nearest)
