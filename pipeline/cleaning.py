"""Finds the artifacts that no config needs any more."""

from collections.abc import Sequence
from pathlib import Path

from ..storage.artifacts import Artifact
from ..storage.manifest import MANIFEST
from .errors import PipelineError
from .job import Job
from .runner import STAGES, standings
from .stage import differ_only_in_steps
from .sweep.cells import STAGE, Sweep


def unused(jobs: Sequence[Job], sweeps: Sequence[Sweep] = ()) -> list[tuple[Artifact, int, str]]:
    """Each with its size in bytes and the reason. When in doubt, an artifact counts as used."""
    workdir = jobs[0].workdir
    if not workdir.folder.exists():
        raise PipelineError(f"{workdir} does not exist. Give the --workdir of a run.")
    everything = workdir.artifacts()
    used = {(STAGE, sweep.artifact().key) for sweep in sweeps}
    current: dict[str, Artifact] = {}
    known = False
    for job in [*(cell.job for sweep in sweeps for cell in sweep.cells), *jobs]:
        for name in STAGES:
            standing = standings(job, name).get(name)
            if standing is None:
                continue
            if standing.artifact is None:  # its key is unknown until its inputs are there, as after a repair
                used |= {(other.stage, other.key) for other in everything if other.stage == name}
                continue
            current[name], known = standing.artifact, known or standing.artifact.manifest() is not None
            used.add((name, standing.artifact.key))
            if not standing.finished:  # it will go on from a shorter run's checkpoint
                used |= {(name, other.key) for other in everything if differ_only_in_steps(other, standing.artifact)}
        named = (job.config.teacher.source, job.config.student.init_from)
        paths = [Path(source).expanduser().resolve() for source in named if source]
        used |= {(it.stage, it.key) for it in everything if it.folder.is_local and it.folder.path.resolve() in paths}

    if everything and not known:
        raise PipelineError(f"Nothing in {workdir} was made with this config. Name the configs whose work is to stay.")
    running = [artifact for artifact in everything if artifact.status().state == "running"]
    if running:
        raise PipelineError(f"{running[0].folder} is being made, and may be reading other artifacts. Try again later.")
    for artifact in everything:
        if (artifact.stage, artifact.key) in used and artifact.settings and (manifest := artifact.manifest()):
            used |= {(stage, key) for stage, key in manifest.info.get("uses", ())}
    return [
        (artifact, artifact.folder.size(), _reason(artifact, current.get(artifact.stage), jobs[0]))
        for artifact in everything
        if (artifact.stage, artifact.key) not in used and artifact.settings
    ]


def remove(artifact: Artifact) -> None:
    with artifact.working(0):  # refused if a stage has taken it meanwhile
        pass
    artifact.folder.remove(MANIFEST)  # first, so that a kill leaves nothing that looks finished
    artifact.folder.remove()


def _reason(artifact: Artifact, current: Artifact | None, job: Job) -> str:
    if artifact.stage == STAGE:
        return f"no --study keeps this report of {artifact.settings['study']}, or its cells"
    if current is None:
        return "this stage is skipped" if artifact.stage in STAGES else "no current evaluation reads it"
    return STAGES[artifact.stage](job).explain(artifact, current)
