"""Finds each stage's artifact, reuses it if it is finished, and runs the stage if not."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch
from rich.filesize import decimal

from ..storage.artifacts import Artifact
from .errors import PipelineError
from .job import Job
from .ranks import Ranks
from .stage import Inputs, Stage, Work, differ_only_in_steps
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
SMALLER = {
    "prepare": "Free the GPU",
    "generate": "Lower generate.batch_size",
    "evaluate": "Lower evaluate.batch_size",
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

    def done(self) -> int:
        """Of the stage's total, what a run would not do again."""
        if self.artifact is None:
            return 0
        others = self.stage.job.workdir.artifacts(self.stage.name)
        shorter = [other.status().done for other in others if differ_only_in_steps(other, self.artifact)]
        own = self.artifact.status().done if self.artifact.manifest() else 0
        return min(self.stage.total(), max([own, *(done for done in shorter if done <= self.stage.total())]))

    def disk_needed(self) -> int:
        taken = self.artifact.folder.size() if self.artifact and self.artifact.manifest() else 0
        return max(0, self.stage.disk() - taken)

    def reason(self) -> str:
        """Why no finished artifact serves."""
        if self.artifact is None:
            return f"its input from {' and '.join(self.waits_for)} is new"
        if (done := self.done()) or self.artifact.manifest():
            return f"{done:,} of {self.stage.total():,} {self.stage.unit} are done"
        others = self.stage.job.workdir.artifacts(self.stage.name)
        artifact = self.artifact
        nearest = min(reversed(others), key=lambda other: len(other.differences(artifact)), default=None)
        return "it has not run yet" if nearest is None else self.stage.explain(nearest, artifact)


def lineage(job: Job, name: str) -> list[Stage]:
    """The stage and all that it builds on, in order. Skipped stages are left out."""
    wanted, stages = {name}, []
    for kind in reversed(STAGES.values()):
        if kind.name in wanted and not (stage := kind(job)).skipped():
            wanted.update(stage.needs())
            stages.append(stage)
    return stages[::-1]


def standings(job: Job, name: str = "evaluate") -> dict[str, Standing]:
    found: dict[str, Standing] = {}
    for stage in lineage(job, name):
        needs = {need: found[need] for need in stage.needs() if need in found}
        inputs = {need: it.artifact for need, it in needs.items() if it.artifact and it.finished}
        waits_for = tuple(need for need in needs if need not in inputs)
        artifact = None if waits_for else job.workdir.artifact(stage.name, stage.settings(inputs))
        found[stage.name] = Standing(stage, inputs, waits_for, artifact)
    return found


def check(job: Job, name: str = "evaluate") -> None:
    """Refuse a job that would fail at `name` or before, while nothing is lost."""
    for stage in lineage(job, name):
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
            _check_disk(standing)
            log.info("%s: running in %s, since %s.", stage.name, artifact.folder, standing.reason())
            stack.enter_context(artifact.working(stage.total(), shared=stage.shared))
            tracker = stack.enter_context(track(stage.job, artifact, standing.inputs, flow_run))
        ranks.wait()
        try:
            stage.run(Work(artifact, standing.inputs, ranks, tracker, shards))
        except KeyboardInterrupt:
            log.info("%s: interrupted. Finished work is kept.", stage.name)
            raise
        except torch.OutOfMemoryError:
            remedy = SMALLER.get(stage.name, "Lower compute.micro_batch, or set compute.recompute=true")
            raise PipelineError(f"{stage.name} ran out of GPU memory. {remedy}, and run it again to go on.") from None
    ranks.wait()


def _check_disk(standing: Standing) -> None:
    stage = standing.stage
    free = stage.job.workdir.folder.free_bytes()
    if free is not None and stage.disk() > free and (needed := standing.disk_needed()) > free:
        workdir = stage.job.workdir.folder
        raise PipelineError(
            f"{stage.name} needs {decimal(needed)} more in {workdir}, which has {decimal(free)} free. "
            f"Use a larger disk or an S3 URL, or see what can go: {stage.job.command('clean')}"
        )
