"""What a fine-tuning loss is given, and what it implements. Subclass `Loss` to bring your own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ....models.model import Guidance, Model
from ....models.teachers.base import Teacher
from ....storage.trajectories import TrajectoryStore
from ...config.adversarial import BalancedSettings
from ...config.section import Section
from ...memory import Cost
from ...ranks import Ranks
from ..footprint import Footprint, Step
from ..optimiser import Metrics, Stateful
from ..real import Examples
from .feature_space import FeatureSpace


@dataclass(frozen=True)
class Setup:
    settings: Any  # the config's `adversarial` section
    student: Model
    load_teacher: Callable[[], Teacher]  # frozen, on the device
    data: Examples  # real images, or the teacher's samples for a loss that can do without
    store: TrajectoryStore
    trajectories: int  # how many of the store's may be read
    seed: int
    ranks: Ranks
    guidance: Guidance = 1.0  # the teacher's


class Loss(ABC):
    """Compares the student's own samples with real data. Only `__call__` must be written."""

    Settings: ClassVar[type[Section]] = BalancedSettings
    """Its own keys in the config's `adversarial` section, with their defaults."""
    rates: ClassVar[dict[str, float | None]] = {"lr": 1e-4, "muon_lr": None}
    """What suits it, unless a config gives others."""
    tuned_width: ClassVar[int | None] = None
    """If the rates are for one width. A step of one size changes a wider network more, so that gets lower rates."""
    needs_teacher_features = needs_teacher_score = False
    builds_guidance_in = False
    """If so, a student that took two passes a call now takes one."""
    needs_real_data = True
    with_regression = True
    """If so, Eq. 8 stays on and the gradient reaches each step's velocity. If not, it passes through the rollout."""
    bounded = False
    """Whether it sees only clamped pixels, so that a student in pixels must be clamped too."""
    slack = 1.0
    """Above 1, `distance` only guards against a collapse: the stage keeps the latest weights within this factor."""
    momentum = 0.9
    unit = 1
    """Samples that must stay together when a batch is shared out."""
    last = False
    """During a call: whether its rows end the step on every rank, as `Gradients.backward` asks."""
    part: dict[str, Tensor]
    """During a call: its rows of the batch, with their "real_conditions" and all that `draw` gave."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings, self.ranks = setup, setup.settings, setup.ranks

    @abstractmethod
    def __call__(self, fake: Tensor, real: Tensor, labels: Tensor, share: float) -> Tensor:
        """The student's mean loss on some rows, (n, C, h, w), which are `share` of the step's batch over all ranks."""

    def begin(self) -> None:  # noqa: B027
        """Work before the first step. A resumed run finds the result in its `state`."""

    def draw(self, random: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        """Any random numbers of its own, with a row for each sample of a step."""
        return {}

    def update(self) -> Metrics:
        """Learn from the rows of the step that has ended. Each metric is this rank's term of a sum over ranks."""
        return {}

    def state(self) -> dict[str, Stateful]:
        """What a checkpoint must hold, by names of your choice."""
        return {"feature_space": self.space}

    def distance(self, model: Model) -> float:
        """How far the model's samples are from real data. The stage keeps the weights at which this is lowest."""
        return self.space.distance(model)

    @cached_property
    def space(self) -> FeatureSpace:
        setup = self.setup
        return FeatureSpace(setup.load_teacher(), setup.data, self.settings.validation_samples, setup.seed, self.ranks)

    @classmethod
    def build(cls, setup: Setup) -> "Loss":
        return cls(setup)

    @classmethod
    def rates_at(cls, width: int) -> dict[str, float | None]:
        """`rates`, for a transformer of this width."""
        factor = min(1, (cls.tuned_width or width) / width)
        return {key: rate and float(f"{rate * factor:.2g}") for key, rate in cls.rates.items()}

    @classmethod
    def memory(cls, settings: Any, footprint: Footprint) -> Step:
        """What it holds on the device. By default the teacher, with a gradient through its features."""
        return Step(lambda recompute: [Cost(0, footprint.teacher.features(recompute).peak)], footprint.teacher_beside)

    @classmethod
    def setup_samples(cls, config: Any) -> int:
        """About how many samples' forward passes the loss costs before its first step, for `xyzflow plan`."""
        return int(config.adversarial.validation_samples)

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        """Raise ValueError for settings that do not fit together."""
        if "start_step" in cls.Settings.model_fields and settings.steps <= settings.start_step:
            raise ValueError(
                f"adversarial.start_step is {settings.start_step:,}, so in adversarial.steps={settings.steps:,} the "
                "student would never learn from its critic. Lower it, or set adversarial.start_step=null to follow "
                "the run's length."
            )

    @classmethod  # noqa: B027
    def check(cls, settings: Any, pixels: bool, classes: int) -> None:
        """Before any stage runs, refuse what the loss cannot serve. `pixels` is false for latents."""

    @classmethod
    def key(cls, settings: Any) -> dict[str, Any]:
        """What determines the loss, for the stage's key. A file counts by its content."""
        return settings.model_dump(mode="json", include={"loss", *cls.Settings.model_fields})
