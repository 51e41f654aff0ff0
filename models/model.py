"""A network with all that it needs to generate images: what both families share, and then the paper's."""

import inspect
import json
import logging
import math
import shutil
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import save_file
from torch import Tensor

from .autoencoder import Autoencoder, decoded_shape, to_uint8
from .condition import Classes, Condition, Labels
from .context import Context
from .errors import ModelError
from .fast.hardware import best_dtype
from .files.weights import Copy
from .grid import Grid
from .networks.base import Network
from .networks.trainable import Trainable
from .noise import starting_noise
from .portable.eight_bits import calibrate, ranges_in, use_8_bits
from .portable.plans import encoded
from .portable.rounded_layers import why_not_8_bits
from .sampling import Trajectory, plan, result, rollout
from .schedule import Schedule

log = logging.getLogger(__name__)

Ranges = dict[str, dict[str, Tensor]]
"""For the `network` and the `decoder`, those of the inputs of each layer that runs in 8 bits."""
Guidance = float | Sequence[float]
Steps = int | str | Sequence[int] | Schedule
Sampler = Callable[[Tensor, Tensor], Tensor]
"""From one batch's conditions and noise to its latents."""

FORMAT = "xyzflow-model"
DESCRIPTION, WEIGHTS, AUTOENCODER, TEXT = "model.json", "model.safetensors", "autoencoder", "text"
NETWORK = "network"
"""The folder of the teacher's weights, in a student that has not changed them."""
BATCH_TOKENS = 16384
"""Unless told otherwise, sampling goes in batches of this many tokens: 64 images at the paper's size."""
CALIBRATED_TOKENS = 2048


class Frame(NamedTuple):
    """A batch's latents after one step of their sampling."""

    latents: Tensor
    caption: str
    patch: tuple[int, int] | None = None  # the one that moved, and how many a row has


class Model(ABC):
    """A student or a teacher."""

    network: Trainable
    autoencoder: Autoencoder | None
    teacher_times: tuple[float, ...] | None  # a student's steps start and end on these; a teacher has none
    bounded: bool  # its loss let it overshoot black and white, so its results are clamped to ±1
    guidance: Guidance
    grid: Any  # it has the `shape` of a state
    condition: Condition
    classes: tuple[str, ...]

    @property
    @abstractmethod
    def steps(self) -> int:
        """For one image, by default."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """Of one image."""

    @abstractmethod
    def sampler(self, schedule: Steps | None = None, guidance: Guidance | str | None = None) -> Sampler:
        """Checks what a user asks for. The sampler keeps no gradients."""

    @abstractmethod
    def rollout(self, conditions: Tensor, noise: Tensor) -> Tensor:
        """One batch's latents, with gradients through all steps."""

    @abstractmethod
    def frames(self, conditions: Tensor, noise: Tensor, guidance: Guidance | str | None) -> Iterator[Frame]:
        """One for each step."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """The content of `model.json`."""

    @abstractmethod
    def _place(self, device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
        """Moves the network, and returns the dtype that suits the other parts."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W) of a state."""
        return self.grid.shape

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return decoded_shape(self.shape, self.autoencoder.downscale if self.autoencoder else None)

    def shape_at(self, height: int | None, width: int | None) -> tuple[int, int, int]:
        """That of a state for images of the size that a user asks for."""
        _, *own = self.image_shape
        asked = [own_side if side is None else side for side, own_side in zip((height, width), own, strict=True)]
        return self.shape if asked == own else self._other_shape(*(whole_number(side, "size") for side in asked))

    def _other_shape(self, height: int, width: int) -> tuple[int, int, int]:
        raise ModelError(f"This model makes images of {self.image_shape[2]}×{self.image_shape[1]}. Leave the size out.")

    @property
    def is_student(self) -> bool:
        return self.teacher_times is not None

    @property
    def in_pixels(self) -> bool:
        """Whether its states are grey or RGB images, and not latents."""
        return self.autoencoder is None and self.shape[0] in (1, 3)

    def use_8_bits(self, ranges: Ranges) -> None:
        use_8_bits(self.network, ranges.get("network", {}))
        if self.autoencoder is not None:
            use_8_bits(self.autoencoder.module, ranges.get("decoder", {}))

    def decoder_ranges(self) -> dict[str, Tensor]:
        return ranges_in(self.autoencoder.module) if self.autoencoder else {}

    def _dtype_beside_8_bits(self, device: torch.device, dtype: torch.dtype | None) -> torch.dtype:
        """That of the residual stream. It says so if the device has no 8 bits."""
        cause = why_not_8_bits(device)
        if cause:
            log.warning("This student runs in floats, since %s.", cause)
        if dtype is None or dtype.itemsize == 1:
            return torch.float32 if cause else best_dtype(device)
        return dtype

    def to(self, device: str | torch.device, dtype: torch.dtype | None = None) -> Self:
        dtype = self._place(torch.device(device), dtype)
        self.condition.place(torch.device(device), dtype)
        if self.autoencoder is not None:
            self.autoencoder.to(device, dtype)
        return self

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.save_fixed_parts(folder)
        self.save_weights(folder)

    def save_fixed_parts(self, folder: Path, copy: Copy = shutil.copyfile) -> None:
        """All that training leaves as it is. `copy` takes the weights that stay in the teacher's own files."""
        if self.autoencoder is not None:
            self.autoencoder.save(folder / AUTOENCODER)
        self.condition.save(folder / TEXT, copy)

    def save_weights(self, folder: Path) -> None:
        weights, apart = self.network.state_dict(), self.network.stored_apart()
        save_file({name: it.contiguous() for name, it in weights.items() if name not in apart}, folder / WEIGHTS)
        (folder / DESCRIPTION).write_text(json.dumps(self.record(), indent=1), "utf-8")  # last: it makes this a model

    def sample(
        self,
        labels: Labels,
        seed: int = 0,
        *,
        schedule: Steps | None = None,
        guidance: Guidance | str | None = None,
        batch_size: int | None = None,
        height: int | None = None,
        width: int | None = None,
    ) -> Tensor:
        """One uint8 image a label or prompt, (N, C, H, W), on the CPU. Image i follows from it, i and the seed."""
        options: Any = {"schedule": schedule, "guidance": guidance, "height": height, "width": width}
        return torch.cat(list(self.batches(labels, seed, batch_size=batch_size, **options)))

    def batches(
        self,
        labels: Labels,
        seed: int = 0,
        *,
        count: int | None = None,
        start: int = 0,
        schedule: Steps | None = None,
        guidance: Guidance | str | None = None,
        batch_size: int | None = None,
        height: int | None = None,
        width: int | None = None,
    ) -> Iterator[Tensor]:
        """The images of `sample`, a batch at a time. With `count`, the labels repeat in turn for that many images.

        Those before `start` are left out.
        """
        items = self.condition.checked(labels)
        seed, shape = whole_number(seed, "seed"), self.shape_at(height, width)
        size = self._batch_size(batch_size)
        sampler = self.sampler(schedule, guidance)
        images = range(len(items) if count is None else whole_number(count, "count"))

        def sampled(rows: range) -> Tensor:
            conditions = self.condition.of_items([items[row % len(items)] for row in rows])
            noise = starting_noise("sample", seed, rows, shape)
            return self.decode(self._bound(sampler(conditions, noise)))

        return (sampled(images[first : first + size]) for first in images[start::size])

    def sample_latents(
        self,
        labels: Labels,
        noise: Tensor,
        *,
        schedule: Steps | None = None,
        guidance: Guidance | str | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """From `noise` to latents, both (N, C, h, w)."""
        items = self.condition.checked(labels)
        noise = torch.as_tensor(noise)
        expected = (len(items), *self.shape)
        if noise.shape != expected:
            raise ModelError(
                f"For {len(items)} {self.condition.noun} the noise must be {expected}, not {tuple(noise.shape)}."
            )
        size = self._batch_size(batch_size)
        sampler = self.sampler(schedule, guidance)
        batches = []
        for start in range(0, len(items), size):
            conditions = self.condition.of_items(items[start : start + size])
            batches.append(sampler(conditions, noise[start : start + size]))
        return self._bound(torch.cat(batches))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Latents to uint8 images on the CPU."""
        pixels = latents if self.autoencoder is None else self.autoencoder.decode(latents)
        if not (latents.isfinite().all() and pixels.isfinite().all()):  # a VQ decoder gives NaN a finite code
            raise ModelError("The model's images are not finite. Load it in float32, or else check its weights.")
        return to_uint8(self.condition.screened(pixels)).cpu()

    def _bound(self, latents: Tensor) -> Tensor:
        return latents.clamp(-1, 1) if self.bounded else latents

    def _batch_size(self, asked: int | None) -> int:
        if asked is None:
            return max(1, BATCH_TOKENS // self.tokens)
        size = whole_number(asked, "batch size")
        if size < 1:
            raise ModelError(f"The batch size must be at least 1, not {asked}.")
        return size


@dataclass
class PatchwiseModel(Model):
    network: Network
    schedule: Schedule
    context: Context
    classes: tuple[str, ...]
    guidance: Guidance = 1.0
    teacher_times: tuple[float, ...] | None = None
    autoencoder: Autoencoder | None = None
    bounded: bool = False
    more_schedules: tuple[tuple[int, ...], ...] = ()  # what a student was trained for, besides `schedule`
    unguided: bool = False  # a teacher that never saw the "no class" label, which guidance needs

    def __post_init__(self) -> None:
        self.grid: Grid = self.network.grid
        self.condition = Classes(self.classes)

    @property
    def steps(self) -> int:
        return sum(self.schedule.steps)

    @property
    def tokens(self) -> int:
        return self.grid.side**2

    def sampler(self, schedule: Steps | None = None, guidance: Guidance | str | None = None) -> Sampler:
        chosen = self._asked_schedule(schedule)
        return lambda labels, noise: self.grid.join(result(self.trajectory(labels, noise, chosen, guidance)))

    def rollout(self, conditions: Tensor, noise: Tensor) -> Tensor:
        calls = plan(self.schedule, self.context)
        return self.grid.join(result(rollout(self.network, calls, self.grid.split(noise), conditions)))

    @torch.no_grad()
    def trajectory(
        self,
        labels: Tensor,
        noise: Tensor,
        schedule: Sequence[int] | Schedule | None = None,
        guidance: Guidance | str | None = None,
    ) -> Trajectory:
        """Every state of one batch."""
        calls = plan(self.schedule_of(schedule), self.context)
        device = self.network.device
        patches = self.grid.split(noise.to(device))
        return self.network.sample(calls, patches, labels.to(device), self.guidance_of(guidance))

    def frames(self, conditions: Tensor, noise: Tensor, guidance: Guidance | str | None) -> Iterator[Frame]:
        grid, trajectory = self.grid, self.trajectory(conditions, noise, None, guidance)
        canvas = torch.stack([states[0] for states in trajectory], dim=1)
        for patch, count in enumerate(self.schedule.steps):
            for step in range(1, count + 1):
                canvas[:, patch] = trajectory[patch][step]
                caption = f"step {step} of {count}"
                if grid.patches == 1:
                    yield Frame(grid.join(canvas), caption)
                else:
                    yield Frame(grid.join(canvas), f"patch {patch + 1}: {caption}", (patch, grid.side // grid.cell))

    def record(self) -> dict[str, Any]:
        """The keys' order is that of stored models, whose digests are of these bytes."""
        own = self.network.record()
        kind = next(iter(own))
        optional = {"bounded": self.bounded, "more_schedules": self.more_schedules, "unguided": self.unguided}
        ranges = {"network": ranges_in(self.network), "decoder": self.decoder_ranges()}
        if any(ranges.values()):
            optional["ranges"] = encoded(ranges)
        return {
            "format": FORMAT,
            "version": 1 if kind == "size" else 2,  # the lowest that can hold it, so that older releases read it
            kind: own[kind],
            "grid": asdict(self.grid),
            "context": asdict(self.context),
            **own,
            "times": self.schedule.times,
            "teacher_times": self.teacher_times,
            "guidance": self.guidance,
            "autoencoder": self.autoencoder is not None,
            "classes": self.classes,
            **{key: value for key, value in optional.items() if value},
        }

    def save_fixed_parts(self, folder: Path, copy: Copy = shutil.copyfile) -> None:
        super().save_fixed_parts(folder, copy)
        if self.network.plugin is not None:
            self.network.plugin.save(folder)

    @property
    def calibrated_images(self) -> int:
        return max(4, CALIBRATED_TOKENS // self.tokens)

    def input_ranges(self, labels: Tensor, noise: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The network's, on the way from `noise` at each schedule; and the latents. A teacher goes in 4 steps."""
        schedules = [*self.more_schedules, self.schedule.steps if self.is_student else (4,) * self.grid.patches]
        latents: list[Tensor] = []

        def sample() -> None:
            latents.extend(self.sampler(steps)(labels, noise) for steps in schedules)

        ranges = calibrate(self.network, sample)
        return {name: extremes for name, extremes in ranges.items() if self.network.in_8_bits(name)}, latents[-1]

    def schedule_of(self, asked: Sequence[int] | Schedule | None) -> Schedule:
        if asked is None:
            return self.schedule
        steps = asked.steps if isinstance(asked, Schedule) else asked
        if len(steps) != self.grid.patches:
            raise ModelError(
                f"The schedule has {len(steps)} entries and this model {self.grid.patches} patches. "
                f"Give one count a patch, like its own: {self.schedule}."
            )
        if isinstance(asked, Schedule):
            return asked
        if self.teacher_times is None:
            return Schedule.uniform(asked)
        return Schedule.snapped(asked, self.teacher_times)

    def guidance_of(self, asked: Guidance | str | None) -> tuple[float, ...] | None:
        """One weight a patch, or None for no guidance."""
        weights = per_patch(self.guidance if asked is None else asked, self.grid.patches)
        if all(weight == 1 for weight in weights):
            return None
        if self.is_student:
            raise ModelError("A student has its teacher's guidance built in, and takes no other. Leave guidance out.")
        if self.unguided:
            raise ModelError(
                "This teacher was trained without label dropout, so it cannot be guided. Leave guidance out."
            )
        return weights

    def _place(self, device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
        if dtype == torch.int8 and not ranges_in(self.network):
            cause = why_not_8_bits(device) if device.type == "cpu" else "that is for a CPU"
            if cause:
                raise ModelError(f"This model cannot run in int8, since {cause}. Use torch.bfloat16.")
            self.to(device, best_dtype(device))
            self.use_8_bits(self._ranges_of_own_samples())
        if dtype == torch.int8 or ranges_in(self.network):
            if self.network.takes_float8(device):
                return self.network.place(device, torch.float8_e4m3fn)
            dtype = self._dtype_beside_8_bits(device, dtype)
        return self.network.place(device, dtype)

    def _ranges_of_own_samples(self) -> Ranges:
        rows = range(self.calibrated_images)
        labels = torch.tensor(rows) * len(self.classes) // len(rows)
        ranges, latents = self.input_ranges(labels, starting_noise("sample", 0, rows, self.shape))
        return {"network": ranges, "decoder": self.autoencoder.input_ranges(latents) if self.autoencoder else {}}

    def _asked_schedule(self, asked: Steps | None) -> Schedule:
        """A user's schedule. One number applies to every patch, unless it is the total of a student's training."""
        trained = [self.schedule.steps, *self.more_schedules] if self.is_student else []
        if not (asked is None or isinstance(asked, Schedule)):
            asked = step_counts(asked)
            if len(asked) == 1:
                totals = [steps for steps in trained if sum(steps) == asked[0]]
                asked *= self.grid.patches
                if totals and asked not in trained:
                    asked = totals[0]
        schedule = self.schedule_of(asked)
        if trained and schedule.steps not in trained:
            known = " and ".join(",".join(map(str, steps)) for steps in trained)
            if self.network.record().get("has_step_embedding") and not self.more_schedules:
                known += " and for further schedules that it does not record"
            warnings.warn(
                f"Sampling at {schedule}, {sum(schedule.steps)} steps in all, but this student was trained for "
                f"{known}. Another schedule may give worse images. To train for one, set student.more_schedules.",
                stacklevel=_callers_level(),
            )
        return schedule


def numbers(given: Any, name: str) -> tuple[float, ...]:
    """As users give them: `2`, `"2,3"`, `"[2, 3]"` and `np.array([2, 3])` are all lists."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(items, str):
        items = items.strip().strip("[]()").split(",")
    try:
        found = tuple(map(float, items if isinstance(items, Iterable) else [items]))
    except (OverflowError, TypeError, ValueError):
        found = ()
    if not found or not all(map(math.isfinite, found)):
        raise ModelError(f"Cannot read {given!r} as the {name}. Give a number.")
    return found


def whole_number(given: Any, name: str) -> int:
    try:
        if float(given).is_integer():
            return int(float(given))
    except (OverflowError, TypeError, ValueError):
        pass
    raise ModelError(f"The {name} must be a whole number, not {given!r}.")


def step_counts(given: Any) -> tuple[int, ...]:
    return tuple(whole_number(count, "number of steps") for count in numbers(given, "schedule"))


def per_patch(guidance: Guidance | str, patches: int) -> tuple[float, ...]:
    weights = numbers(guidance, "guidance")
    if len(weights) not in (1, patches):
        raise ModelError(f"Guidance is one number, or one for each of the {patches} patches, not {guidance}.")
    return weights * (patches // len(weights))


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this file, for a warning."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(level for level, file in enumerate(files) if file != __file__)
