"""Opening the models that earlier stages left."""

from ..models.labels import numbered
from ..models.model import Model
from ..models.teachers.base import Teacher
from ..models.teachers.patchwise import PatchwiseTeacher
from ..models.teachers.sources import open_teacher
from ..storage.artifacts import Artifact
from .config import Config
from .geometry import outside_teacher
from .sources import open_source


def load_model(artifact: Artifact) -> Model:
    with artifact.folder.local() as path:
        return Model.load(path)


def load_teacher(config: Config, artifact: Artifact) -> Teacher:
    if config.teacher.source is None:
        return PatchwiseTeacher(load_model(artifact))
    return open_teacher(config.teacher.source, config.teacher.options)


def class_names(config: Config) -> tuple[str, ...]:
    """The teacher's own, unless it has only numbers and the data has names."""
    facts = outside_teacher(config)
    if facts is not None and (config.data.source is None or facts.classes != numbered(len(facts.classes))):
        return facts.classes
    names = open_source(config.data).classes
    return names if facts is None or len(names) == len(facts.classes) else facts.classes
