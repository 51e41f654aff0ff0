"""What `teacher.source` may name: a MODEL, a diffusers pipeline or checkpoint, or a plug-in."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..autoencoder import decoded_shape, facts_of
from ..errors import ModelError
from ..files.model_folder import DESCRIPTION, StoredModel
from ..files.repository import LocalRepository, Repository, Source, open_repository
from ..files.user_code import names_plugin
from ..model import Model
from .base import Teacher, TeacherFacts
from .custom import describe_plugin, open_plugin
from .patchwise import PatchwiseTeacher
from .pipelines import INDEX, StoredPipeline, find_network
from .text_pipelines import StoredTextPipeline, call_defaults, takes_text

DEFAULT_STEPS = 50
MANIFEST, PIPELINE = "manifest.json", "pipeline"
"""The `teacher` stage of a diffusers source copies no weights. Its manifest's info names the pipeline."""


def describe_teacher(source: str, options: Mapping[str, Any], scheduler: str | None = None) -> TeacherFacts:
    """A teacher's shape, classes and fingerprint. Weights are hashed once in a process, until they change."""
    if names_plugin(source):
        return describe_plugin(source, options)
    stored = _stored(source, options, scheduler)
    if not isinstance(stored, StoredModel):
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


def open_teacher(source: str, options: Mapping[str, Any], scheduler: str | None = None) -> Teacher:
    if names_plugin(source):
        return open_plugin(source, options)
    stored = _stored(source, options, scheduler)
    return PatchwiseTeacher(Model.load(source)) if isinstance(stored, StoredModel) else stored.open()


def open_model(source: Source, trusted: bool = False) -> Model:
    """A MODEL, an export, or a diffusers teacher: its pipeline, or the `teacher` stage that names one."""
    if not names_pipeline(source):
        return Model.load(source, trusted)
    stored, named = _stored(str(source), {}, None), _named_pipeline(open_repository(source))
    assert not isinstance(stored, StoredModel)
    steps, guidance = call_defaults(stored.network) if isinstance(stored, StoredTextPipeline) else (DEFAULT_STEPS, 1.0)
    return stored.open().model(named.get("steps", steps), named.get("guidance", guidance))


def text_defaults(source: str) -> tuple[int, float] | None:
    """The steps and guidance of a text-to-image pipeline's own call, and None for all else. It reads only JSON."""
    if names_plugin(source):
        return None
    with suppress(ModelError):  # the cause shows when the teacher is opened
        repository = open_repository(source)
        if named := _named_pipeline(repository):
            return text_defaults(named["source"]) and (named["steps"], named["guidance"])
        if (network := find_network(repository)) and takes_text(network):
            return call_defaults(network)
    return None


def names_pipeline(source: Source) -> bool:
    """From JSON files alone. It is false for what cannot be read, whose cause shows when that is opened."""
    with suppress(ModelError):
        if not (isinstance(source, str) and names_plugin(source)):
            repository = open_repository(source)
            if StoredModel.find(repository) is None:
                return repository.has(INDEX) or bool(_named_pipeline(repository) or find_network(repository))
    return False


def pipeline_record(source: str, options: Mapping[str, Any], scheduler: str | None) -> dict[str, Any]:
    """What a `teacher` stage needs to find this pipeline again, from any folder."""
    repository = open_repository(source)
    if named := _named_pipeline(repository):
        return named
    place = str(Path(repository.name).absolute()) if isinstance(repository, LocalRepository) else source
    fingerprint = describe_teacher(source, options, scheduler).fingerprint
    return {"source": place, "options": dict(options), "scheduler": scheduler, "fingerprint": fingerprint}


def _named_pipeline(repository: Repository) -> dict[str, Any]:
    info = repository.json(MANIFEST).get("info") if repository.has(MANIFEST) else None
    return info.get(PIPELINE, {}) if isinstance(info, dict) else {}


def _stored(
    source: str, options: Mapping[str, Any], scheduler: str | None
) -> StoredModel | StoredPipeline | StoredTextPipeline:
    if source.endswith(".py"):
        raise ModelError(f"Name the function that builds the teacher too: teacher.source={source}:FUNCTION")
    repository = open_repository(source)
    if named := _named_pipeline(repository):
        if options or scheduler:
            raise ModelError(f"A teacher stage has its options and scheduler. For others, name {named['source']}.")
        given = named["source"], named["options"], named["scheduler"]
        if not names_pipeline(given[0]) or describe_teacher(*given).fingerprint != named["fingerprint"]:
            raise ModelError(
                f"{repository} stands for the pipeline {given[0]}, which has changed or cannot be read. "
                "Run `xyzflow teacher` with a config that names where it is now."
            )
        return _stored(*given)
    model = StoredModel.find(repository)
    if model is None:
        if network := find_network(repository):
            return (StoredTextPipeline if takes_text(network) else StoredPipeline)(network, source, options, scheduler)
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
