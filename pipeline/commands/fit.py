"""`xyzflow.fit`: the stages on a pipeline in memory, and a fast pipeline on the same weights or a tuned copy."""

import inspect
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch
from diffusers import DiffusionPipeline

from ...models.diffusion.student import DiffusionStudent
from ...models.diffusion.text.spec import OPTIONS, guidance_name
from ...models.fast.hardware import best_dtype
from ...models.files.held import held_pipeline, save_copy
from ...models.files.weights import Placement
from ...models.formats.pipeline_export import learned_scheduler
from ...models.portable.student_call import network_of
from ...storage.artifacts import Workdir
from ..cache import Cache
from ..config.parsing import NO_PRESET, as_overrides
from ..errors import PipelineError
from ..families.diffusion import DiffusionFamily
from ..families.recipe import machine
from ..job import Job
from ..ranks import Ranks
from ..reporting.ranking import ERROR
from ..reporting.results import RESULTS, Results
from ..reporting.tracker import Tracker
from ..runner import check, lineage, run_stage, standings
from ..work import Work
from .budget import parse_duration
from .init import job_within_budget
from .timing import Timings, probe

OF_ONE_CALL = ("generator", "output_type", "return_dict", "num_images_per_prompt", "batch_size", "class_labels")
"""These leave the steps as they are, so a user's usual arguments may hold them."""
MOST_TRAJECTORIES = 384
BATCH_VALUES = 2**15
"""A batch has 4 to 64 states, of about this many values in all."""


def fit(
    pipe: Any,
    prompts: Iterable[str] | str | os.PathLike[str] | None,
    calls: int | Sequence[int],
    workdir: str | os.PathLike[str] | None,
    budget: str | None,
    call: Mapping[str, Any],
) -> Any:
    network = _network(pipe)
    seconds = None if budget is None else parse_duration(str(budget))
    device = pipe._execution_device
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xyzflow-")))
        stack.enter_context(torch.cuda.device(device if device.type == "cuda" else -1))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        (source := folder / type(pipe).__name__).mkdir()
        config = _call_settings(pipe, calls, call) | _prompts(pipe, prompts, folder)
        config |= {"teacher.source": source, "evaluate.clip": None}
        config["compute.device"] = "cuda" if device.type == "cuda" else "cpu"
        place = os.fspath(workdir or folder / "work")
        if seconds:
            save_copy(pipe, source)
            return _tuned(pipe, replace(_within_budget(config, place, seconds), tracked=workdir is not None))

        config |= {"distill.steps": 0, "distill.held_out": 0, "evaluate.models": ["fitted"]}
        stack.enter_context(held_pipeline(pipe, source, by_content=workdir is not None))
        config |= _counts(Job.open(NO_PRESET, place, as_overrides(config)))
        job = replace(Job.open(NO_PRESET, place, as_overrides(config)), tracked=workdir is not None, held=True)
        ranks = Ranks(job.config.compute, alone=Placement(device, network.dtype))
        check(job)
        for stage in "teacher", "generate", "evaluate":
            run_stage(stage, job, ranks=ranks)

        standing = standings(job)["evaluate"]
        assert standing.artifact is not None
        student = cast(DiffusionFamily, job.family).untuned(Work(standing.artifact, standing.inputs, ranks, Tracker()))
        results = Results.from_json(standing.artifact.folder.read_json(RESULTS))
        print(_summary(results))
        return learned_scheduler(student).speed_up(pipe)


def _within_budget(config: dict[str, Any], workdir: str, seconds: float) -> Job:
    """As `xyzflow init` would write it. The work directory keeps the timings, so a second call has the same counts."""
    given = as_overrides(config | {"compute.processes": 1, "evaluate.models": ["regression", "adversarial"]})
    if not Job.open(NO_PRESET, workdir, given).config.distill.steps:  # too large to be tuned whole
        given.append("student.lora_rank=16")
    if config["compute.device"] == "cuda":  # the user's pipeline stays there
        given.append(f"compute.memory={torch.cuda.mem_get_info()[0] // 10**9}GB")
    job, _, _ = job_within_budget(given, given, Workdir(workdir), seconds, _kept_timings)
    return job


def _kept_timings(job: Job) -> Timings:
    teacher, student = job.family.teacher.stored, job.config.student.model_dump(mode="json")
    assert teacher is not None
    timed = {"teacher": teacher.fingerprint, "shape": teacher.shape, "student": student, "machine": machine(job.config)}

    def measure(path: Path) -> None:
        path.write_text(json.dumps(asdict(probe(job))), "utf-8")

    with Cache(job.workdir).file("timings", timed, measure) as path:
        return Timings(**json.loads(path.read_text("utf-8")))


def _tuned(pipe: Any, job: Job) -> Any:
    """It has the student's network, and shares all else with `pipe`."""
    device = pipe._execution_device
    ranks = Ranks(job.config.compute, alone=Placement(device, best_dtype(device)))
    for needed in lineage(job, "evaluate"):
        run_stage(needed.name, job, ranks=ranks)
    found = {name: standing.artifact for name, standing in standings(job).items() if standing.artifact}
    results = Results.from_json(found["evaluate"].folder.read_json(RESULTS))
    leader = results.ranking.leader
    stage, row = ("adversarial",) * 2 if leader and leader.name == "adversarial" else ("distill", "regression")
    print(f"{results.table()}\n\nThe result is the row {row}.")

    placement = Placement(device, network_of(pipe).dtype)
    condition = cast(DiffusionFamily, job.family).teacher.stored.condition()
    student = cast(DiffusionStudent, job.family.load_student(found[stage], condition, placement, served=False))
    student.network.merge_lora()
    twin = copy(pipe)
    setattr(twin, "unet" if getattr(pipe, "unet", None) else "transformer", student.denoiser.place(*placement).module)
    return learned_scheduler(student, tuned=True).put_on(twin)


def _network(pipe: Any) -> Any:
    if not isinstance(pipe, DiffusionPipeline) or network_of(pipe) is None:
        raise PipelineError(
            f"fit takes a diffusers pipeline with a unet or a transformer, not a {type(pipe).__name__}. "
            "Load one with DiffusionPipeline.from_pretrained."
        )
    if hasattr(pipe.scheduler, "speed_up"):
        raise PipelineError("This pipeline has fitted steps already. Give fit the one that it was made from.")
    return network_of(pipe)


def _call_settings(pipe: Any, calls: int | Sequence[int], call: Mapping[str, Any]) -> dict[str, Any]:
    first, *more = calls if isinstance(calls, Sequence) and calls else [calls]
    settings = {"student.schedule": [first], "student.more_schedules": [[count] for count in more]}
    parameters = inspect.signature(pipe.__call__).parameters
    keys = {guidance_name(parameters): "generate.guidance", "num_inference_steps": "generate.steps"}
    keys |= {name: f"teacher.options.{name}" for name in OPTIONS}
    for name, value in call.items():
        if value is None or name in OF_ONE_CALL or (name in parameters and value is parameters[name].default):
            continue
        if name not in keys or name not in parameters:
            known = ", ".join(name for name in keys if name in parameters)
            raise PipelineError(f"fit cannot follow {name}. Leave it out: it takes only {known}.")
        settings[keys[name]] = _one_text(name, value) if "prompt" in name else value
    return settings


def _one_text(name: str, value: Any) -> Any:
    """A batch's call repeats it for each prompt."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return value
    if len(set(value)) != 1:
        raise PipelineError(f"fit takes one {name}. Give the usual one: the result still takes any.")
    return value[0]


def _prompts(pipe: Any, prompts: Any, folder: Path) -> dict[str, Any]:
    if not hasattr(pipe, "encode_prompt"):
        if prompts is not None:
            raise PipelineError(f"A {type(pipe).__name__} takes no prompts. Leave them out.")
        return {}
    if isinstance(prompts, os.PathLike) or (isinstance(prompts, str) and os.path.isfile(prompts)):  # noqa: PTH113
        return {"generate.prompts": prompts}
    texts = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else []
    if not all(isinstance(text, str) for text in texts) or len({text.strip() for text in texts} - {""}) < 2:
        raise PipelineError(
            "fit needs a list of prompts like those that you serve, or a file of them: at least two, and better fifty."
        )
    (folder / "prompts.json").write_text(json.dumps(texts), "utf-8")
    return {"generate.prompts": folder / "prompts.json"}


def _counts(job: Job) -> dict[str, int]:
    """Just the trajectories that the fit reads, and enough samples to tell the gain."""
    search, values = cast(DiffusionFamily, job.family).search, torch.Size(job.family.space.shape).numel()
    batch = max(4, min(64, BATCH_VALUES // values))
    return {
        "generate.count": max(min(MOST_TRAJECTORIES, search.fitted.stop), search.searched.stop),
        "generate.batch_size": batch,
        "generate.shard_size": max(8, batch),
        "evaluate.samples": max(16, min(48, len(search.scored))),
        "evaluate.batch_size": batch,
    }


def _summary(results: Results) -> str:
    lines = [f"In {row.steps} calls, it{results.gains[row.name].removeprefix(row.name)}" for row in results.rows]
    lines += [f"The error of {row.name} is {row.metrics[ERROR]:.3g}." for row in results.cases]
    return "\n".join([*lines, f"That was measured on {results.rows[0].samples} images that it was not fitted to."])
