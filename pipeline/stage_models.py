"""The teacher and the student of a config: opened from an earlier stage, or built anew."""

import json
import logging
from typing import Any

import torch

from ..models.files.model_folder import DESCRIPTION
from ..models.files.weights import weight_shapes
from ..models.labels import misplaced, numbered
from ..models.model import Model
from ..models.networks.base import Network
from ..models.networks.plugin import build_network
from ..models.networks.transformer import Transformer
from ..models.teachers.base import Teacher
from ..models.teachers.opening import open_teacher
from ..models.teachers.patchwise import PatchwiseTeacher
from ..models.teachers.whole_image import WholeImageTeacher
from ..models.text.condition import PromptTable
from ..storage.artifacts import Artifact
from .config.schema import Config
from .errors import PipelineError
from .geometry import outside_teacher, parameter_count, student_design, text_encoders, training_bytes
from .sources import open_source
from .sources.class_names import read_class_names
from .training.seeding import seeded

log = logging.getLogger(__name__)


def load_model(config: Config, artifact: Artifact, prompts: PromptTable | None = None) -> Model:
    """A network of the user's own is built by the code that the config names, never by the work directory's copy."""
    with artifact.folder.local() as path:
        return with_prompts(Model.load(path, config.student.network), config, prompts)


def with_prompts(model: Model, config: Config, prompts: PromptTable | None) -> Model:
    """The model, whose labels now index `prompts`. It takes the teacher's encoders: its own files may not last."""
    if (text := model.network.text_condition) and (encoders := text_encoders(config)):
        text.encoders, text.table = encoders, prompts
    return model


def student_network(config: Config) -> Network:
    """With random weights, or on the meta device where it takes all of them from another model."""
    student, design, classes = config.student, student_design(config), len(class_names(config))
    several = len(student.schedules) > 1
    with seeded(config.seed):
        if design.size is None:
            return build_network(student.network, student.options, design.grid, classes)
        with torch.device("cpu" if design.start == "scratch" or several else "meta"):
            return Transformer(design.size, design.grid, classes, design.history_bias is not None, several)


def student_parameters(config: Config) -> int:
    if config.student.fitted:
        return sum(shape.numel() for shape in _teacher_shapes(config))
    size = student_design(config).size
    return parameter_count(size) if size else sum(weight.numel() for weight in student_network(config).parameters())


def student_bytes(config: Config, steps: int) -> int:
    """The disk that the student's training takes. The teacher's own network also keeps its best weights."""
    parameters, rank = student_parameters(config), config.student.lora_rank
    if not config.student.fitted:
        return training_bytes(parameters)
    trained = parameters if steps else 0
    if rank and steps:
        trained = sum(rank * (shape[0] + shape[1:].numel()) for shape in _teacher_shapes(config) if len(shape) > 1)
    copied = encoders.disk() if (encoders := text_encoders(config)) else 0
    return training_bytes(trained) + 4 * 3 * trained + 4 * 2 * parameters * (not steps or bool(rank)) + 2 * copied


def _teacher_shapes(config: Config) -> list[torch.Size]:
    teacher = outside_teacher(config)
    assert teacher and teacher.weights
    return weight_shapes(teacher.weights)


def describe_anew(artifact: Artifact, **facts: Any) -> None:
    """Update those entries of a finished model's description that its weights do not depend on."""
    manifest = artifact.manifest()
    if manifest is None or artifact.folder.problem(DESCRIPTION, manifest.files[DESCRIPTION]):
        return  # whoever reads the model reports the damage
    record = artifact.folder.read_json(DESCRIPTION)
    if facts["classes"] == numbered(len(record["classes"])):
        del facts["classes"]  # a config without names takes none away
    updated = record | json.loads(json.dumps({name: value for name, value in facts.items() if value}))
    if renamed := [pair for pair in zip(record["classes"], updated["classes"], strict=True) if pair[0] != pair[1]]:
        log.info("%s: classes renamed: %d, such as %r to %r.", artifact.stage, len(renamed), *renamed[0])
    if updated != record:
        artifact.amend(DESCRIPTION, json.dumps(updated, indent=1).encode())


def load_teacher(config: Config, artifact: Artifact, prompts: PromptTable | None = None) -> Teacher:
    """A text-to-image teacher's labels index `prompts`."""
    if config.teacher.source is None:
        return PatchwiseTeacher(load_model(config, artifact))
    teacher = open_teacher(config.teacher.source, config.teacher.options, config.teacher.scheduler)
    if isinstance(teacher, WholeImageTeacher) and teacher.denoiser.text:
        teacher.denoiser.text.table = prompts
    return teacher


def class_names(config: Config) -> tuple[str, ...]:
    """The teacher's own, unless it has only numbers and the data has names. Refuses its names in another order."""
    facts, data = outside_teacher(config), config.data
    if facts is None:
        return open_source(data).classes
    if data.source is not None:
        names = open_source(data).classes
    else:
        names = tuple(name for name, _ in read_class_names(data.class_names)) if data.class_names else facts.classes
    if len(names) != len(facts.classes):
        if data.source is None:
            raise PipelineError(
                f"data.class_names lists {len(names):,} classes, but the teacher has {len(facts.classes):,}. "
                "List all of them, in the order of its labels."
            )
        return facts.classes
    if moved := misplaced(names, facts.classes):
        label, own = moved
        raise PipelineError(
            f"The teacher's classes are in another order: {names[label]!r} is its label {own}, and the data's {label}. "
            "Set data.class_names to a list or file of the teacher's classes, in the order of its labels."
        )
    return names if facts.classes == numbered(len(names)) else facts.classes
