"""Time and memory for `xyzflow plan`: a few steps of the real stages, on a miniature of the job."""

import logging
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...storage.artifacts import Workdir
from ...storage.scratch import scratch
from ..config.parsing import merged
from ..config.schema import Config
from ..fitted_student import MIN_TRAJECTORIES, fit_cost
from ..geometry import student_design
from ..job import Job
from ..ranks import Ranks
from ..runner import standings
from ..stage import Stage, Work
from ..stage_models import load_teacher, student_parameters
from ..stages.adversarial import AdversarialStage
from ..stages.distill import DistillStage
from ..stages.evaluate import EvaluateStage
from ..stages.generate import GenerateStage
from ..stages.teacher import TeacherStage
from ..tracking import Tracker

CPU_STEP_FLOPS = 1e12
"""On a CPU, batches shrink until a training step is about this much work."""


@dataclass(frozen=True)
class Estimate:
    seconds: float  # for each of the stage's units, in one process
    memory: int  # peak bytes, on the GPU if there is one
    shrunk: bool  # whether the probe's batch was smaller than the job's
    setup: float = 0.0  # seconds before the first unit, which one process spends


def probe(job: Job) -> dict[str, Estimate]:
    ranks, estimates = Ranks(job.config.compute), {}
    small = _miniature(job.config, ranks.device)
    with scratch() as folder, _quiet():
        miniature = replace(job, config=small, workdir=Workdir(folder))
        for name in standings(miniature, "distill") | standings(miniature, "adversarial"):
            standing = standings(miniature, name)[name]
            assert standing.artifact is not None
            if ranks.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            with standing.artifact.working(standing.stage.total()):
                work = Work(standing.artifact, standing.inputs, ranks, Tracker())
                seconds, shrunk = _measure(standing.stage, work, job.config, folder / f"{name}-model")
            estimates[name] = Estimate(seconds, _peak_memory(ranks.device), shrunk)
    if job.config.student.fitted:  # every part costs calls of one network
        config, generation = job.config, estimates["generate"]
        call, rows = generation.seconds / config.generate.steps, EvaluateStage(job).total() // config.evaluate.samples
        estimates["distill"] = replace(estimates["distill"], setup=call * fit_cost(config))
        calls = config.generate.steps * (1 + (config.data.source is None)) + (rows - 1) * config.student.schedule[0]
        estimates["evaluate"] = replace(generation, seconds=call * calls / rows)
    elif "teacher" in job.config.evaluate.models:
        # The teacher's sampling dwarfs the other models'. Features are left out.
        generation = estimates["generate"]
        estimates["evaluate"] = replace(generation, seconds=generation.seconds / len(job.config.evaluate.models))
    return estimates


def _measure(stage: Stage, work: Work, full: Config, folder: Path) -> tuple[float, bool]:
    if isinstance(stage, GenerateStage):
        teacher = load_teacher(stage.config, work.inputs["teacher"]).to(work.ranks.device, work.ranks.dtype)
        rows = stage.config.generate.batch_size
        seconds = _warm_time(lambda: stage.trajectories(teacher, range(rows), work.ranks.device))
        stage.run(work)
        return seconds / rows * full.generate.steps / stage.config.generate.steps, rows < full.generate.batch_size
    if isinstance(stage, DistillStage | AdversarialStage) or (isinstance(stage, TeacherStage) and stage.total()):
        objective = stage.objective(work)
        seconds = _warm_time(lambda: objective.step(0, objective.batch(0)))
        objective.model.save(folder)
        work.artifact.finish(folder)
        rows = objective.settings.batch_size
        return seconds / rows * getattr(full, stage.name).batch_size, rows < _held_at_once(full, stage.name)
    started = time.perf_counter()
    stage.run(work)
    return (time.perf_counter() - started) / max(1, stage.total()), False


def _miniature(config: Config, device: torch.device) -> Config:
    design = student_design(config)
    sample_flops = 4 * student_parameters(config) * design.grid.patch_tokens * sum(config.student.schedule)
    most = max(1, int(CPU_STEP_FLOPS / sample_flops)) if device.type == "cpu" else sys.maxsize
    changes: dict[str, object] = {f"{name}.batch_size": min(most, _held_at_once(config, name)) for name in _TRAINED}
    rows, group = min(most, _held_at_once(config, "adversarial")), config.adversarial.norm_group
    generated = min(most, config.generate.batch_size, config.generate.count)
    changes |= {
        "data.limit": min(config.data.limit or sys.maxsize, 8 * most, 256),
        "generate.count": generated,
        "generate.batch_size": generated,
        "generate.steps": max(config.student.schedule),
        "student.more_schedules": [],
        "evaluate.schedule": None,
        "generate.schedules": [],
        "adversarial.batch_size": rows if rows < group else rows - rows % group,
        "adversarial.start_step": 0,
        "adversarial.validation_samples": 8,
    }
    if config.student.fitted:
        changes |= {"generate.count": max(MIN_TRAJECTORIES, generated), "student.init_from": None}
    return Config.model_validate(merged(config.model_dump(exclude_unset=True), changes))


_TRAINED = ("teacher", "distill", "adversarial")


def _held_at_once(config: Config, stage: str) -> int:
    share = -(-getattr(config, stage).batch_size // config.compute.processes)
    return min(share, config.compute.micro_batch or share)


def _warm_time(call: Callable[[], object]) -> float:
    """The seconds of a second call. The calls end by reading a result, so a GPU's work is counted."""
    call()
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
