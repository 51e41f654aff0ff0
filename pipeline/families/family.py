"""What the stages ask of a family of students."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ...models.condition import Condition
from ...models.diffusion.text.stored_text import StoredTextPipeline
from ...models.files.component import Component
from ...models.files.weights import Placement
from ...models.formats.model_folder import StoredModel
from ...models.model import Model
from ...models.schedule import teacher_states
from ...models.teachers.base import Teacher
from ...storage.artifacts import Artifact
from ...storage.documents import content_hash
from .. import migration
from ..cache import ATTEMPT
from ..config.evaluate import ModelName
from ..config.schema import Config
from ..memory import Cost, Device
from ..metrics.comparison import Comparison
from ..metrics.image_sets import ImageSet
from ..metrics.sampling import EvaluatedModel, SamplingRun
from ..training.checkpoint_model import kept_model
from ..training.footprint import Footprint, Passes
from ..training.losses.table import loss_class
from ..training.objectives.regression import Imitation, Regression
from ..work import ORIGIN, Inputs, Work, content
from .conditioning import ByClass, ByPrompt, Conditioning
from .passes import AutoencoderPasses
from .serving import Serving
from .teacher_setup import Space, TeacherSetup, teacher_setup

ROW_STAGES: dict[ModelName, str] = {
    "teacher": "teacher",
    "undistilled": "teacher",
    "dpm-solver++": "generate",
    "unipc": "generate",
    "fitted": "generate",
    "regression": "distill",
    "adversarial": "adversarial",
}
"""The last stage that each row of the evaluation needs."""
TRAINED_ROWS = ("regression", "adversarial")
STUDENT_ROWS = ("fitted", *TRAINED_ROWS)


class Allowance(NamedTuple):
    """How `xyzflow init` may set one count."""

    weight: float  # of the time
    least: int
    most: int


class Budget(NamedTuple):
    shares: dict[str, Allowance]  # by the count's key
    enough_trajectories: int  # with fewer, the teacher takes fewer steps
    validations: int  # the fewest in a training stage
    validation_samples: int  # for each step of fine-tuning


class Family(ABC):
    """Resolved once from a config. It opens the teacher and the prompts once, and every stage works on those."""

    name: ClassVar[str]
    imitation: Imitation
    budget: ClassVar[Budget]
    least_trajectories: ClassVar[int] = 1
    miniature_overrides: ClassVar[dict[str, Any]] = {}
    """For timing a run whose teacher takes only as many steps as the student."""
    always_compared: ClassVar[bool] = False
    """Whether every row of the evaluation gets its error and its perceptual error against the teacher."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @cached_property
    def teacher(self) -> TeacherSetup:
        return teacher_setup(self.config)

    @cached_property
    def conditioning(self) -> Conditioning:
        stored = self.teacher.stored
        if isinstance(stored, StoredTextPipeline):
            return ByPrompt(self.config, stored.encoders, lambda: not self.why_not_fine_tuned)
        return ByClass(self.config, self.teacher)

    @property
    def space(self) -> Space:
        return self.teacher.space

    @cached_property
    def serving(self) -> Serving:
        return Serving(self.config, self.space, None)

    @cached_property
    def start(self) -> StoredModel | None:
        """The model that `student.init_from` names."""
        name = self.config.student.init_from
        if name is None or name in ("teacher", "scratch"):
            return None
        return migration.current_model(StoredModel.open(kept_model(name)), name).serving({})

    def opened(self) -> tuple[str | None, ...]:
        """The content of the teacher and of the prompts, as this process read them."""
        stored, trains = self.teacher.stored, self.config.generate.prompts or self.config.data.source
        return stored.fingerprint if stored else None, self.conditioning.digest("training") if trains else None

    @property
    def why_not_fine_tuned(self) -> str | None:
        if self.config.adversarial.steps == 0:
            return "adversarial.steps is 0"
        loss = loss_class(self.config.adversarial.loss)
        if self.config.data.source is None and loss.needs_real_data:
            return f"there is no real data for the loss {self.config.adversarial.loss} (data.source is not set)"
        if loss.needs_teacher_features and not self.teacher.has_features:
            return (
                "the teacher computes no features for the discriminator "
                "(add `features`, or set adversarial.loss=perceptual)"
            )
        return None

    # Trajectories

    @property
    @abstractmethod
    def schedules(self) -> list[tuple[int, ...]]:
        """Those whose states the student needs."""

    @property
    def stored_states(self) -> tuple[int, ...]:
        return teacher_states([*self.schedules, *self.config.generate.schedules], self.config.generate.steps)

    @abstractmethod
    def why_states_are_needed(self, states: Sequence[int]) -> str: ...

    def trajectory_settings(self, inputs: Inputs) -> dict[str, Any]:
        """All that determines the trajectories' content, without their count and how they are stored."""
        store, manifest = inputs["generate"].settings, inputs["generate"].manifest()
        first_made = manifest.info.get(ORIGIN, store) if manifest else store
        return {
            **{key: store[key] for key in ("seed", "teacher", "generate.steps", "generate.guidance")},
            **{key: store.get(key) for key in ("generate.calls", "exact trajectories", "generate.prompts")},
            **self.teacher.step_settings(self.config.generate.steps),
            f"generate.{ATTEMPT}": first_made.get(ATTEMPT),
        }

    # The student

    @abstractmethod
    def check_student(self) -> None:
        """Refuses one that cannot be built, before days of trajectories are made for it."""

    @abstractmethod
    def check_start(self, start: StoredModel) -> None:
        """Refuses a model that cannot start this student."""

    @abstractmethod
    def distill_settings(self) -> dict[str, Any]:
        """The key of `distill`, but for the trajectories."""

    @abstractmethod
    def regression(self, work: Work) -> Regression:
        """The objective of `distill`, with the student as it starts."""

    def finish(self, student: Model, work: Work) -> None:  # noqa: B027
        """The first rank calls it on the weights that a stage keeps, before it saves them."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """The entries of a student's `model.json` that its weights do not depend on."""

    @abstractmethod
    def parameters(self) -> int: ...

    def trained_parameters(self) -> int:
        """In a stage that has steps."""
        return self.parameters()

    @abstractmethod
    def student_bytes(self, steps: int) -> int:
        """The disk that its training takes."""

    def frozen_bytes(self) -> int:
        """The disk that its teacher's weights take, once for all the students in a work directory."""
        return 0

    @abstractmethod
    def sample_tokens(self) -> int:
        """Those that pass through the network for one image."""

    @abstractmethod
    def unused_keys(self) -> set[str]:
        """Those of the section `student` that have no effect."""

    def setup_calls(self, stage: str) -> int:
        """Calls of the teacher's network, on one image each, that the stage makes whatever its length."""
        return 0

    def load_student(self, artifact: Artifact, condition: Condition, placement: Placement, served: bool) -> Model:
        """A network of the user's own is built by the code that the config names, never by the artifact's copy."""
        with artifact.folder.local() as path:
            stored = StoredModel.open(path).serving(self.serving.settings if served else {})
            return stored.load(self.config.student.network, condition, placement, self._base())

    @property
    def drops_second_pass(self) -> bool:
        """Whether fine-tuning takes the guidance from the regression student, to build it into the weights."""
        return False

    def trainee(self, distilled: Artifact | Model, condition: Condition, placement: Placement) -> Model:
        """The student to be fine-tuned. What is trained is in float32."""
        if isinstance(distilled, Model):
            return distilled
        return self.load_student(distilled, condition, placement.in_float32(), served=False)

    def fine_tunings_lora(self) -> int | None:
        """The rank of one that `distill` has not made."""
        return None

    def teacher_beside(self, student: Model, work: Work) -> Teacher:
        """On the student's own weights, where those are the teacher's."""
        return self.teacher.load(work.inputs, work.ranks.placement, student.condition)

    def _base(self) -> Component | None:
        """As in `StoredModel.load`."""
        return None

    def _start_setting(self, otherwise: str) -> str:
        if self.start is None:
            return otherwise
        digest, size = self.start.weights_file()
        return content_hash({"sha256": digest, "bytes": size})

    # Memory

    def footprint(self, device: Device, with_teacher: bool) -> Footprint:
        """Without the student."""
        space, teacher = self.space, self.teacher.passes(device) if with_teacher else Passes()
        autoencoder = AutoencoderPasses(space.autoencoder, space.shape, device) if space.autoencoder else Passes()
        return Footprint(device, space.image_shape, autoencoder, teacher, Passes())

    @abstractmethod
    def with_student(self, footprint: Footprint, steps: int) -> Footprint:
        """As a stage of that many steps holds it."""

    def fitting(self, footprint: Footprint) -> list[Cost]:
        """What it fits before and after training takes this, beside the network."""
        return []

    def savings(self) -> list[dict[str, Any]]:
        """Changes of the config that may save memory, the mildest first."""
        config, changes = self.config, list[dict[str, Any]]()
        if config.compute.precision == "float32":
            changes.append({"compute.precision": "bfloat16"})
        if not self.why_not_fine_tuned:
            if config.adversarial.loss == "hinge" and config.adversarial.norm_group > 1:
                changes.append({"adversarial.norm_group": 2 - config.adversarial.batch_size % 2})
            changes.append({"adversarial.steps": 0})
        return changes

    # The evaluation

    @abstractmethod
    def lacking_rows(self) -> set[str]: ...

    def rows(self) -> list[ModelName]:
        """Those asked for, less those that this config lacks."""
        lacking = self.lacking_rows() | ({"adversarial"} if self.why_not_fine_tuned else set())
        return [name for name in self.config.evaluate.models if name not in lacking]

    def row_needs(self, name: ModelName) -> set[str]:
        return {ROW_STAGES[name]}

    def row_settings(self, name: ModelName, inputs: Inputs) -> dict[str, Any]:
        """All that determines the row's samples, but for their noise and their conditions."""
        config = self.config
        settings: dict[str, Any] = {"model": content(inputs[ROW_STAGES[name]])}
        if ROW_STAGES[name] == "teacher":
            settings |= {"generate.steps": config.generate.steps, "generate.guidance": self.teacher.guidance}
            settings |= self.teacher.step_settings(self._teacher_steps(name))
        if name == "undistilled":
            settings["student.schedule"] = config.evaluate.schedule or config.student.schedule
        elif name != "teacher" and config.evaluate.schedule not in (None, config.student.schedule):
            settings["evaluate.schedule"] = config.evaluate.schedule
        return settings | (self.serving.settings if name in STUDENT_ROWS else {})

    @abstractmethod
    def load_row(self, name: ModelName, work: Work) -> EvaluatedModel:
        """On the device."""

    def sampling(self, name: ModelName, work: Work, offset: int = 0, purpose: str | None = None) -> SamplingRun:
        """With an `offset` to their noise, the samples serve as the reference. With a `purpose` they are kept apart."""
        settings, prompts = self.row_settings(name, work.inputs), self.conditioning.digest("evaluation")
        if prompts:
            settings["prompts"] = prompts
        if purpose:
            settings["purpose"] = purpose
        load = partial(self.load_row, name, work)
        title = "reference" if offset else name
        return SamplingRun(title, settings, load, self.space.image_shape, self.config, work, offset)

    def more_runs(self, work: Work, purpose: str | None = None) -> list[SamplingRun]:
        """Rows for the last student's other numbers of calls."""
        return []

    def row_notes(self, name: ModelName, work: Work) -> list[str]:
        """The first rank calls it before any row is sampled."""
        if name not in TRAINED_ROWS:
            return []
        student = work.inputs[ROW_STAGES[name]]
        place = f"The model of the row {name} is {student.stage}/{student.key} in the work directory."
        return [place, *untrained_notes(name, student)]

    def row_metrics(self, name: ModelName, steps: int) -> dict[str, float]:
        """What follows from the config alone."""
        return {}

    def compare_with_solvers(self, comparison: Comparison | None, teacher: ImageSet, work: Work) -> None:  # noqa: B027
        """Adds to the students' rows. All ranks call it, and the first has the `comparison`."""

    def has_open_patches(self, name: ModelName) -> bool:
        """Whether the row's earlier patches leave the later ones open, as §3.2's probes need."""
        return False

    def probes(self, name: ModelName, work: Work) -> dict[str, list[float]]:
        """For a row that `has_open_patches`, each probe's value for each patch."""
        return {}

    def _teacher_steps(self, name: ModelName) -> int:
        config = self.config
        return config.generate.steps if name == "teacher" else max(config.evaluate.schedule or config.student.schedule)

    def _teacher_row(self, teacher: Any, steps: int, labels: int, work: Work) -> EvaluatedModel:
        teacher = teacher.to(work.ranks.device, work.ranks.dtype)
        if teacher.autoencoder is not None:
            teacher.autoencoder.to(work.ranks.device, work.ranks.dtype)

        def latents(noise: Tensor, labels: Tensor) -> Tensor:
            return teacher.trajectories(noise, labels, steps, self.teacher.guidance, [steps])[:, 0]

        return EvaluatedModel(latents, teacher.shape, labels, teacher.autoencoder, steps)


def untrained_notes(name: str, student: Artifact) -> list[str]:
    """Says so if the row's student has the weights that its stage began with."""
    if student.info.get("step") != 0:
        return []
    if student.settings[f"{student.stage}.steps"] == 0:
        return [f"{name} was not tuned, since {student.stage}.steps is 0."]
    return [f"{name} kept its starting weights, since no training step validated better."]
