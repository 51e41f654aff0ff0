"""The student's steps as a diffusers scheduler."""

import json
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers import ConfigMixin, DiffusionPipeline, SchedulerMixin
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor

# diffusers loads only the files that this one names, so it also names those that they import.
from .blocks import use_fast_blocks  # noqa: F401
from .class_pipeline import StudentDiTPipeline, StudentUNetPipeline
from .cpu_layers import use_cpu_layers  # noqa: F401
from .eight_bits import use_8_bits
from .learned_steps import LearnedSteps, Plan
from .noise_levels import CLEAN, Level, between, has_raw_noise, level_at, moved_call
from .own_teacher import architecture, check_architecture, holds_lora, lora_checksum, merge_lora
from .plans import Learned, decoded, nearest_count, plan_from_image, plan_from_noise
from .rounded_layers import why_not_8_bits
from .student_call import network_of, with_student_defaults

STUDENT = "_student"
"""Our key in the scheduler's config. The others are the teacher's, so `from_config` gives any of its solvers."""
RANGES = "_input_ranges"
"""In the config of an autoencoder that decodes in 8 bits."""
LORA_FILE = "pytorch_lora_weights.safetensors"
_MODULES = """blocks class_pipeline cpu_layers eight_bits learned_scheduler learned_steps noise_levels own_teacher plans
rounded_layers student_call"""


@dataclass
class _Batch:
    """One thread's way through the steps."""

    network: Any
    arguments: dict[str, Any] | None = None  # of the pipeline's call, if there is one
    shifts: dict[str, Any] = field(default_factory=dict)  # what the pipeline passed to `set_timesteps`
    timesteps: Tensor = field(default_factory=lambda: torch.empty(0))
    steps: LearnedSteps | None = None
    start: float | None = None  # the teacher's timestep, if it is not that of pure noise
    end: Level | None = None
    input_scale: float = 1.0  # of the first state, if another scheduler made it

    def given(self, name: str, default: Any = None) -> Any:
        value = (self.arguments or {}).get(name)
        return default if value is None else value


class LearnedScheduler(SchedulerMixin, ConfigMixin):
    """Takes the steps that were fitted to one network: those whose count is nearest to `num_inference_steps`."""

    __module__ = Path(__file__).stem  # a saved pipeline names it, and looks for that file beside the config
    order, init_noise_sigma = 1, 1.0
    config: Any

    def __init__(self, **config: Any) -> None:
        if STUDENT not in config:
            raise ValueError("This config holds no learned steps. Load the scheduler from the student's export.")
        self.register_to_config(**config)
        self.student = student = config[STUDENT]
        self.learned = Learned.of(student["learned"])
        filters = [*map(torch.tensor, student["weights"])]
        own = Plan(student["calls"], filters, self.learned.readouts, student["guidance"], student["size"])
        self.plans = [own, *self.learned.more_plans]
        self.lora: dict[str, Tensor] = {}  # the student's, if it comes without its network
        self._pipeline: Any = lambda: None
        self._told: set[int] = set()
        self._batches: dict[int, _Batch] = {}  # by thread, since a server may call one pipeline from several

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **_: Any) -> tuple[dict[str, Any], ...]:
        return dict(config_dict), {}, {}

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any = None, subfolder: Any = None, **options: Any) -> Any:
        place = pretrained_model_name_or_path
        scheduler = super().from_pretrained(place, subfolder, **options)
        if scheduler.student.get("with_lora"):
            path = Path(place, subfolder or "", LORA_FILE)
            hub: Any = {name: options.get(name) for name in ("revision", "token", "cache_dir")}
            found = path if Path(place).is_dir() else hf_hub_download(place, LORA_FILE, subfolder=subfolder, **hub)
            scheduler.lora = load_file(found)
        return scheduler

    def save_config(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """With its code, so that diffusers' `AutoModel` loads the folder on its own."""
        super().save_config(save_directory, *args, **kwargs)
        for name in _MODULES.split():
            Path(save_directory, f"{name}.py").write_bytes(Path(__file__).with_stem(name).read_bytes())
        entry = {"_class_name": type(self).__name__, "auto_map": {"AutoModel": "learned_scheduler.LearnedScheduler"}}
        Path(save_directory, "config.json").write_text(json.dumps(entry, indent=1), "utf-8")
        if self.lora:
            save_file(self.lora, Path(save_directory, LORA_FILE), metadata={"format": "pt"})

    def speed_up(self, pipeline: Any) -> Any:
        """A pipeline with the components of the teacher's, and these steps. Any LoRA is merged into its network."""
        if self.student.get("tuned"):
            raise ValueError("These steps need their student's tuned weights. Save and load its whole pipeline.")
        return self.put_on(pipeline)

    def put_on(self, pipeline: Any) -> Any:
        """As `speed_up`, for a pipeline whose network is known to be the right one."""
        network, own = network_of(pipeline), self.student["class_pipeline"]
        predicts = {"prediction_type": self.config.get("prediction_type")}
        check_architecture(self.student["architecture"], architecture(network))
        check_architecture(predicts, dict(pipeline.scheduler.config) if all(predicts.values()) else {})
        if self.lora:
            merge_lora(getattr(network, "_orig_mod", network), self.lora)
        scheduler = type(self)(**self.config | {STUDENT: self.student | {"with_lora": False}})
        if own:
            kind: Any = StudentDiTPipeline if hasattr(pipeline, "transformer") else StudentUNetPipeline
            return kind(network, scheduler, getattr(pipeline, "vae", getattr(pipeline, "vqvae", None)), **own)
        fast = copy(pipeline)
        fast.scheduler = scheduler
        return fast

    def join_pipeline(self, pipeline: Any) -> None:
        """Gives the pipeline the defaults that the student was distilled with."""
        stock: Any = getattr(pipeline, "_stock_class", type(pipeline))
        pipeline.__class__ = with_student_defaults(stock)
        pipeline._student = self.student
        self._pipeline = weakref.ref(pipeline)

    @contextmanager
    def request(self, network: Any, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """During a pipeline's call, which has this network and these arguments. Yields those to pass on."""
        self._batches[threading.get_ident()] = batch = _Batch(network, arguments)
        try:
            passed = {name: value for name, value in arguments.items() if name != "denoising_end"}
            yield passed | {"num_inference_steps": self._count(batch)}
        finally:
            del self._batches[threading.get_ident()]

    @property
    def timesteps(self) -> Tensor:
        batch = self._batches.get(threading.get_ident())
        return batch.timesteps if batch else torch.tensor([call["timestep"] for call in self.plans[0].calls])

    @property
    def num_inference_steps(self) -> int:
        return len(self.timesteps)

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: Any = None,
        sigmas: Any = None,
        mu: float | None = None,
        timesteps: Any = None,
    ) -> None:
        batch = self._batches.get(threading.get_ident())
        if batch is None or batch.arguments is None:  # a loop of the user's own
            batch = self._batches[threading.get_ident()] = _Batch(network_of(self._pipeline()))
        autoencoder = getattr(self._pipeline(), "vae", None) or getattr(self._pipeline(), "vqvae", None)
        if autoencoder is not None and RANGES in autoencoder.config:
            _in_8_bits(autoencoder, decoded(autoencoder.config[RANGES]))
        batch.shifts, batch.timesteps = {"sigmas": sigmas, "mu": mu}, batch.timesteps.to(device)
        count = self._count(batch, num_inference_steps if batch.arguments is None else None)
        size = batch.given("height") and batch.given("width") and (batch.given("height"), batch.given("width"))
        self._take(batch, plan_from_noise(self.plans, count, self._guidance(batch), size))

    def start_late(self, get_timesteps: Any) -> tuple[Tensor, int]:
        """For image-to-image. `get_timesteps` is the pipeline's, given a scheduler and its number of steps."""
        batch = self._batch()
        handed_over = batch.given("denoising_start") is not None
        teachers, count = self._teachers_scheduler(batch, handed_over)
        remaining, _ = get_timesteps(SimpleNamespace(scheduler=teachers), count)
        if not len(remaining):
            return remaining, 0  # which the pipeline refuses
        batch.start, masked = float(remaining[0]), batch.given("mask_image") is not None
        batch.input_scale = self._level(batch.start).alpha if handed_over and has_raw_noise(teachers) else 1.0
        self._take(batch, plan_from_image(self.plans, self._count(batch), batch.start, masked))
        return batch.timesteps, len(batch.timesteps)

    def set_begin_index(self, begin_index: int = 0) -> None:
        if begin_index:
            raise ValueError(
                "To start from an image with these steps, call a pipeline such as AutoPipelineForImage2Image."
            )

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Any = None) -> Tensor:
        """To the level of the next call."""
        return self._next_level(self._batch()).noised(original_samples, noise)

    def scale_noise(self, sample: Tensor, timestep: Any, noise: Tensor) -> Tensor:
        return self.add_noise(sample, noise)

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        batch = self._batch()
        return sample * batch.input_scale if batch.steps and batch.steps.done == 0 else sample

    def step(
        self,
        model_output: Tensor,
        timestep: Any,
        sample: Tensor,
        generator: Any = None,
        return_dict: bool = True,
        **_: Any,
    ) -> SchedulerOutput | tuple[Tensor]:
        batch = self._batch()
        steps, given, output = batch.steps, self.scale_model_input(sample), model_output[:, : sample.shape[1]]
        if steps is None or steps.done == len(batch.timesteps):
            raise ValueError(_NOT_BEGUN)
        ends_early = batch.end is not None and steps.done + 1 == len(batch.timesteps)
        here = self._next_level(batch) if ends_early or batch.start is not None else None
        state = given
        if here and steps.done == 0 and steps.plan.start is not None:
            state, output = moved_call(given, output, here, self._level(steps.plan.start), str(self.learned.prediction))
        state = steps.step(output, timestep, state).prev_sample
        if here and batch.end and ends_early:
            state = between(given.float(), state.float(), (here, self._next_level(batch)), batch.end)
            state = state / batch.end.alpha if has_raw_noise(self._teachers_scheduler(batch, True)[0]) else state
        if batch.arguments is None and steps.done == len(batch.timesteps):
            del self._batches[threading.get_ident()]
        state = state.to(sample.dtype)
        return SchedulerOutput(prev_sample=state) if return_dict else (state,)

    def _take(self, batch: _Batch, plan: Plan) -> None:
        student, network = self.student, batch.network
        if network is not None:
            check_architecture(self.student["architecture"], architecture(network))
            if self.lora and not holds_lora(network, lora_checksum(self.lora)):
                raise ValueError("These steps come with a LoRA. Put both on with pipe = steps.speed_up(pipe).")
        if self.learned.ranges and network is not None:
            _in_8_bits(getattr(network, "_orig_mod", network), self.learned.ranges)
        options = student["filter_side"], student["own_history"], self.learned.reader
        batch.steps = LearnedSteps(plan, *options, network, self._guidance(batch))
        timesteps = batch.steps.timesteps.float()
        if batch.start is not None:
            timesteps[0] = batch.start
        if 0 < batch.given("denoising_end", 1) < 1:  # where the teacher would hand over to a refiner
            teachers, _ = self._teachers_scheduler(batch, True)
            cutoff = round(teachers.config.num_train_timesteps * (1 - batch.given("denoising_end")))
            later = [float(timestep) for timestep in teachers.timesteps if timestep < cutoff]
            if later:
                batch.end = self._level(later[0])
                timesteps = timesteps[: max(1, int((timesteps > later[0]).sum()))]
        batch.timesteps = timesteps.to(batch.timesteps.device)

    def _teachers_scheduler(self, batch: _Batch, as_called: bool) -> tuple[Any, int]:
        """And its steps: those that it was distilled at, or those of the call, which a refiner shares."""
        if not self.learned.levels:
            raise ValueError(
                "This student has steps only for the whole way from noise, as a checkpoint or one of XYZFlow 0.3 has. "
                "Export a finished one: `xyzflow distill --again` makes it from the stored trajectories."
            )
        count = len(self.learned.levels)
        count = batch.given("num_inference_steps", count) if as_called else count
        scheduler = getattr(diffusers, self.student["scheduler"]).from_config(self.config)
        shifts = batch.shifts | {"sigmas": None if batch.shifts["sigmas"] is None else np.linspace(1, 1 / count, count)}
        scheduler.set_timesteps(count, **{name: value for name, value in shifts.items() if value is not None})
        return scheduler, count

    def _batch(self) -> _Batch:
        if threading.get_ident() not in self._batches:
            raise ValueError(_NOT_BEGUN)
        return self._batches[threading.get_ident()]

    def _count(self, batch: _Batch, default: int | None = None) -> int:
        asked = batch.given("num_inference_steps", default or len(self.plans[0].calls))
        return nearest_count(self.plans, asked, self._told)

    def _guidance(self, batch: _Batch) -> float:
        return batch.given(self.student["guidance_name"], self.student["guidance"])

    def _level(self, timestep: float) -> Level:
        return level_at(self.learned.levels, timestep)

    def _next_level(self, batch: _Batch) -> Level:
        """That of the state which the next call takes. A first call on pure noise may be told a later timestep."""
        assert batch.steps is not None
        done, calls = batch.steps.done, batch.steps.plan.calls
        if done == 0:
            return self._level(self.learned.levels[0][0] if batch.start is None else batch.start)
        return self._level(calls[done]["timestep"]) if done < len(calls) else CLEAN


_NOT_BEGUN = "Call set_timesteps before each batch, on the thread that takes its steps."


def _in_8_bits(network: Any, ranges: Any) -> None:
    cause = why_not_8_bits(network.device)
    if cause:
        warnings.warn(f"This student runs in floats, since {cause}.", stacklevel=1)
    elif not getattr(network, "_in_8_bits", False):
        use_8_bits(network, ranges)
        network._in_8_bits = True


def _introduce_schedulers() -> None:
    """diffusers tells a scheduler nothing of its pipeline, and users build those in many ways, such as `from_pipe`.

    So a pipeline that is given a scheduler now calls its `join_pipeline`. No other scheduler has one.
    """
    assign = DiffusionPipeline.__setattr__
    if hasattr(assign, "introduces_schedulers"):
        return

    def assign_and_introduce(pipeline: Any, name: str, value: Any) -> None:
        assign(pipeline, name, value)
        if name == "scheduler" and hasattr(value, "join_pipeline"):
            value.join_pipeline(pipeline)

    vars(assign_and_introduce)["introduces_schedulers"] = True
    DiffusionPipeline.__setattr__ = assign_and_introduce


_introduce_schedulers()
