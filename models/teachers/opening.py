"""What `teacher.source` may name: a MODEL, a diffusers pipeline or checkpoint, or a plug-in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..autoencoder import facts_of
from ..errors import ModelError
from ..files.model_folder import DESCRIPTION, StoredModel
from ..files.repository import LocalRepository, Repository, open_repository
from ..files.user_code import names_plugin
from ..model import Model
from .base import Teacher, TeacherFacts, decoded_shape
from .custom import describe_plugin, open_plugin
from .patchwise import PatchwiseTeacher
from .pipelines import INDEX, StoredPipeline, find_network


def describe_teacher(source: str, options: Mapping[str, Any]) -> TeacherFacts:
    """A teacher's shape, classes and fingerprint. Weights are hashed once in a process, until they change."""
    if names_plugin(source):
        return describe_plugin(source, options)
    stored = _stored(source, options)
    if isinstance(stored, StoredPipeline):
        return stored.facts()
    autoencoder, shape = stored.autoencoder(), stored.grid.shape
    return TeacherFacts(
        stored.fingerprint(named=False),
        shape,
        decoded_shape(shape, facts_of(autoencoder).downscale if autoencoder else None),
        stored.description.classes,
        source if autoencoder else None,
        takes_guidance=not stored.description.unguided,
        grid=stored.grid,
        size=stored.size,
        former_fingerprint=stored.fingerprint(named=True),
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
        if network := find_network(repository):
            return StoredPipeline(network, source, options)
        raise ModelError(
            f"{repository} is no teacher: it has no MODEL's {DESCRIPTION}, no diffusers pipeline's {INDEX} and no "
            f"unet/ or transformer/ with a config.json. {_advice(repository)}"
        )
    if model.description.teacher_times is not None:
        raise ModelError(
            f"{repository} is a student, which knows only its own few steps and cannot teach. "
            "Name its teacher, or start from its weights with student.init_from."
        )
    if options:
        raise ModelError(f"A MODEL takes no options. Remove teacher.options ({', '.join(options)}).")
    return model


def _advice(repository: Repository) -> str:
    local = isinstance(repository, LocalRepository)
    if checkpoints := list(Path(repository.name).glob("checkpoint-*/*/config.json")) if local else []:
        latest = max((file.parents[1] for file in checkpoints), key=lambda folder: (len(folder.name), folder.name))
        return f"If its training is unfinished, name a checkpoint, such as {latest}."
    return "Give the folder that holds one. xAR's checkpoints go through `xyzflow import-xar` first."
