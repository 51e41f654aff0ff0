"""Finds each stage's artifact, reuses it if it is finished, and runs the stage if not."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from rich.filesize import decimal

from ..storage.artifacts import Artifact
from .errors import PipelineError
from .job import Job
from .ranks import Ranks
from .stage import Inputs, Stage, Work
from .stages.adversarial import Adversarial
from .stages.distill import Distill
from .stages.evaluate import Evaluate
from .stages.generate import Generate
from .stages.prepare import Prepare
from .stages.teacher import Teacher
from .tracking import FlowRun, Tracker, deliver, track

log = logging.getLogger(__name__)

STAGES: dict[str, type[Stage]] = {
    stage.name: stage for stage in (Prepare, Teacher, Generate, Distill, Adversarial, Evaluate)
}


@dataclass(frozen=True)
class Outcome:
    stage: str
    action: Literal["ran", "reused", "skipped"]
    path: str | None
    summary: str


@dataclass(frozen=True)
class Standing:
    """Where one stage of a job stands. Its key is unknown, and so its artifact, until its inputs are finished."""

    stage: Stage
    inputs: Inputs
    waits_for: tuple[str, ...]
    artifact: Artifact | None

    @property
    def finished(self) -> bool:
        return self.artifact is not None and self.stage.finished(self.artifact)

    def reason(self) -> str:
        """Why no finished artifact serves."""
        if self.artifact is None:
            return f"its input from {' and '.join(self.waits_for)} is new"
        if self.artifact.manifest():
            return f"{self.artifact.status().done:,} of {self.stage.total():,} {self.stage.unit} are done"
        others = self.stage.job.workdir.artifacts(self.stage.name)
        artifact = self.artifact
        nearest = min(reversed(others), key=lambda other: len(other.differences(artifact)), default=None)
        return "it has not run yet" if nearest is None else self.stage.explain(nearest, artifact)


def standings(job: Job, name: str = "evaluate") -> dict[str, Standing]:
    """The stage and all that it builds on, in order. Skipped stages are left out."""
    found: dict[str, Standing] = {}

    def visit(stage: Stage) -> None:
        if stage.name in found or stage.skipped():
            return
        for need in stage.needs():
            visit(STAGES[need](job))
        needs = {need: found[need] for need in stage.needs() if need in found}
        inputs = {need: it.artifact for need, it in needs.items() if it.artifact and it.finished}
        waits_for = tuple(need for need in needs if need not in inputs)
        artifact = None if waits_for else job.workdir.artifact(stage.name, stage.settings(inputs))
        found[stage.name] = Standing(stage, inputs, waits_for, artifact)

    visit(STAGES[name](job))
    return {other: found[other] for other in STAGES if other in found}


def check(job: Job, name: str = "evaluate") -> None:
    """Refuse a job that would fail at `name` or before, while nothing is lost."""
    stage = STAGES[name](job)
    if not stage.skipped():
        for need in stage.needs():
            check(job, need)
        stage.check()


def run_stage(
    name: str, job: Job, *, with_inputs: bool = False, flow_run: FlowRun | None = None, shards: range | None = None
) -> Outcome:
    if why := STAGES[name](job).skipped():
        log.info("%s: skipped, since %s.", name, why)
        return Outcome(name, "skipped", None, f"Skipped, since {why}.")
    check(job, name)
    ranks = Ranks(job.config.compute)
    for earlier in list(standings(job, name))[:-1]:
        standing = standings(job, earlier)[earlier]
        if ranks.agree(standing.finished):
            continue
        if not with_inputs:
            raise PipelineError(
                f"{name} needs the stage {earlier}, but {standing.reason()}.\n"
                f"Run: {job.command(earlier)}\nOr run all that is missing: {job.command(name)} --with-inputs"
            )
        _run(standing, ranks, flow_run, None)

    standing = standings(job, name)[name]
    artifact = standing.artifact
    assert artifact is not None
    reused = ranks.agree(standing.finished)
    if not reused:
        _run(standing, ranks, flow_run, shards)
    elif ranks.first:
        artifact.check()
        log.info("%s: reusing %s", name, artifact.folder)
        deliver(job, artifact)
    summary = standing.stage.summary(artifact) if ranks.first and standing.finished else ""
    return Outcome(name, "reused" if reused else "ran", str(artifact.folder), summary)


def _run(standing: Standing, ranks: Ranks, flow_run: FlowRun | None, shards: range | None) -> None:
    stage, artifact = standing.stage, standing.artifact
    assert artifact is not None
    with ExitStack() as stack:
        tracker = Tracker()
        if ranks.first:
            for source in standing.inputs.values():
                source.check()
            _check_disk(stage, artifact)
            log.info("%s: running in %s, since %s.", stage.name, artifact.folder, standing.reason())
            stack.enter_context(artifact.working(stage.total(), shared=stage.shared))
            tracker = stack.enter_context(track(stage.job, artifact, standing.inputs, flow_run))
        ranks.wait()
        stage.run(Work(artifact, standing.inputs, ranks, tracker, shards))
    ranks.wait()


def _check_disk(stage: Stage, artifact: Artifact) -> None:
    free = artifact.folder.free_bytes()
    if free is None or stage.disk() <= free:
        return
    needed = stage.disk() - (artifact.folder.size() if artifact.manifest() else 0)
    if needed > free:
        workdir = stage.job.workdir.folder
        raise PipelineError(
            f"{stage.name} needs {decimal(needed)} more in {workdir}, which has {decimal(free)} free. "
            f"Use a larger disk or an S3 URL, or see what can go: {stage.job.command('clean')}"
        )
