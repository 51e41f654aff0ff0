"""What `teacher.source` may name: a MODEL, a diffusers pipeline, or a plug-in."""

from collections.abc import Mapping
from typing import Any

from ..autoencoder import facts_of
from ..errors import ModelError
from ..model import Model
from ..model_folder import DESCRIPTION, StoredModel
from ..repository import open_repository
from .base import Teacher
from .facts import TeacherFacts, decoded_shape
from .patchwise import PatchwiseTeacher
from .pipelines import INDEX, StoredPipeline
from .plugins import describe_plugin, names_plugin, open_plugin

__all__ = ["TeacherFacts", "describe_teacher", "open_teacher"]


def describe_teacher(source: str, options: Mapping[str, Any]) -> TeacherFacts:
    """Cheap to call again: weights are hashed once in a process, until their file changes."""
    if names_plugin(source):
        return describe_plugin(source, options)
    stored = _stored(source, options)
    if isinstance(stored, StoredPipeline):
        return stored.facts()
    autoencoder, shape = stored.autoencoder(), stored.grid.shape
    return TeacherFacts(
        stored.fingerprint(),
        shape,
        decoded_shape(shape, facts_of(autoencoder).downscale if autoencoder else None),
        stored.description.classes,
        source if autoencoder else None,
        grid=stored.grid,
        size=stored.size,
    )


def open_teacher(source: str, options: Mapping[str, Any]) -> Teacher:
    if names_plugin(source):
        return open_plugin(source, options)
    stored = _stored(source, options)
    return stored.open() if isinstance(stored, StoredPipeline) else PatchwiseTeacher(Model.load(source))


def _stored(source: str, options: Mapping[str, Any]) -> StoredModel | StoredPipeline:
    if source.endswith(".py"):
        raise ModelError(f"Name the function that builds the teacher too: teacher.source={source}:FUNCTION")
    repository = open_repository(source)
    model = StoredModel.find(repository)
    if model is None:
        if repository.has(INDEX):
            return StoredPipeline(repository, source, options)
        raise ModelError(
            f"{repository} is no teacher: it has neither a MODEL's {DESCRIPTION} nor a diffusers pipeline's {INDEX}. "
            "Give the folder that holds one. xAR's checkpoints go through `xyzflow import-xar` first."
        )
    if model.description.teacher_times is not None:
        raise ModelError(
            f"{repository} is a student, which knows only its own few steps and cannot teach. "
            "Name its teacher, or start from its weights with student.init_from."
        )
    if options:
        raise ModelError(f"A MODEL takes no options. Remove teacher.options ({', '.join(options)}).")
    return model
