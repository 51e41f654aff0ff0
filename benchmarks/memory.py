"""Holds the plan of memory against the published models at their true sizes.

python benchmarks/memory.py count [ROW ...]   Plans each row for its GPU, and counts whole steps on fake tensors
python benchmarks/memory.py run ROW           Runs every stage and an export here, with random weights and tiny counts

It needs no network, Prefect or MLflow. It exits with 1 if a row does not fit, or a peak is far from its plan.
"""

import argparse
import gc
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from true_size import PIPELINES, write_teacher

import xyzflow
from xyzflow.models.diffusion.diffusers_teacher import DiffusionScore
from xyzflow.models.diffusion.solver_model import Extent
from xyzflow.models.diffusion.student import DiffusionStudent, Origin, StudentNetwork
from xyzflow.models.fast.allocator import keep_freed_memory
from xyzflow.models.fast.attention import ALWAYS_FUSED
from xyzflow.models.fast.counting import LiveBytes, fake_mode, hollow
from xyzflow.models.model import PatchwiseModel
from xyzflow.models.networks.transformer import Transformer
from xyzflow.models.schedule import Schedule, uniform_times
from xyzflow.models.teachers.patchwise_teacher import PatchwiseTeacher
from xyzflow.pipeline import runner
from xyzflow.pipeline.families import late_starts, solver_match, solver_trials, step_search
from xyzflow.pipeline.families.diffusion import DiffusionFamily
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.memory import GPU_CONTEXT
from xyzflow.pipeline.memory_plan import StagePlan, device_of
from xyzflow.pipeline.ranks import Ranks
from xyzflow.pipeline.reporting import pictures
from xyzflow.pipeline.reporting.tracker import Tracker
from xyzflow.pipeline.training import footprint
from xyzflow.pipeline.training.ema import EMA
from xyzflow.pipeline.training.losses.base import Loss, Setup
from xyzflow.pipeline.training.objectives.fine_tuning import FineTuning
from xyzflow.pipeline.training.objectives.regression import Regression

LORA, EIGHT = "student.lora_rank=16", "compute.processes=8"
ROWS = {
    "sd1.5-lora": ("sd1.5", "12GB", [LORA]),
    "sdxl-lora": ("sdxl", "24GB", [LORA]),
    "sdxl-lora-dmd": ("sdxl", "24GB", [LORA, "student.schedule=1"]),
    "sd3-lora": ("sd3", "24GB", [LORA]),
    "flux-fitted": ("flux", "32GB", []),
    "flux-lora": ("flux", "48GB", [LORA]),
    "imagenet-b": ("B", "40GB", [EIGHT]),
    "imagenet-l": ("L", "40GB", [EIGHT]),
    "imagenet-h": ("H", "40GB", [EIGHT]),
}
"""The teacher, the memory that it must fit, and all that is set besides."""
TOLERANCE = 0.25
THINGS = ["chair", "cat", "house", "boat", "tree", "lamp", "horse", "bridge"]


def write_inputs(row: str, folder: Path, weights: bool) -> None:
    write_teacher(ROWS[row][0], folder / "teacher", weights)
    (folder / "prompts.txt").write_text("\n".join(f"a red {thing}" for thing in THINGS))
    (folder / "classes.txt").write_text("\n".join(map(str, range(1000))))
    for label in range(8):
        (folder / f"images/{label}").mkdir(parents=True)
        pixels = np.random.default_rng(label).integers(0, 256, (256, 256, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{label}/0.png")
        (folder / f"images/{label}/0.txt").write_text(f"a blue {THINGS[label]}")


def open_job(row: str, folder: Path, overrides: list[str]) -> Job:
    teacher, _, settings = ROWS[row]
    if teacher in PIPELINES:
        preset, inputs = "{}", f"generate.prompts={folder}/prompts.txt"
    else:
        preset, inputs = row, f"data={{source: {folder}/images, class_names: {folder}/classes.txt}}"
    return Job.open(preset, str(folder / "run"), [f"teacher.source={folder}/teacher", inputs, *settings, *overrides])


def count(row: str, folder: Path, overrides: list[str]) -> bool:
    write_inputs(row, folder, weights=False)
    job = open_job(row, folder, [f"compute.memory={ROWS[row][1]}", *overrides])
    device, fits = device_of(job.config.compute, may_be_absent=True), True
    print(f"{row}, on {job.config.compute.memory}:")
    for stage in runner.lineage(job, "evaluate"):
        started = time.process_time()
        plan, counted = StagePlan.of(stage, device), ""
        seconds = time.process_time() - started
        fits &= plan.fits
        if stage.name in ("distill", "adversarial") and stage.total():
            peak = GPU_CONTEXT + counted_step(job, stage.name, plan)
            counted, fits = f"; a whole step counts {peak / 1e9:.1f} GB", fits and peak <= device.memory
        print(f"  {stage.name:<12}{seconds:3.0f} s to plan, {plan}{counted}", flush=True)
    return fits


def counted_step(job: Job, name: str, plan: StagePlan) -> int:
    """The stage's own objective, optimiser and EMA, at the planned micro-batch. The plan counts only single passes."""
    ALWAYS_FUSED.set(plan.device.is_gpu)
    config, family, rows = job.config, job.family, plan.batches.trained
    ranks = Ranks(config.compute.model_copy(update={"device": "cpu"}), shards=plan.device.processes)
    ranks.dtype, ranks.batches = plan.device.dtype, plan.batches
    config = config.model_copy(update={name: getattr(config, name).model_copy(update={"batch_size": rows})})
    store = SimpleNamespace(layout=SimpleNamespace(steps=family.stored_states))
    noise, labels = torch.zeros(rows, *family.space.shape), torch.zeros(rows, dtype=torch.long)
    with patch.object(torch.nn.Module, "to", lambda module, *_, **__: module), LiveBytes() as live:
        student, conditions = (fake_diffusion if isinstance(family, DiffusionFamily) else fake_patchwise)(
            job, plan, rows
        )
        batch = {"states": noise[:, None].repeat(1, len(family.stored_states), 1, 1, 1), "conditions": conditions}
        if name == "distill":
            objective = Regression(student, family.imitation, store, config.distill, config, ranks)
        else:
            if isinstance(family, DiffusionFamily):  # `dmd`, with a LoRA
                student.guidance, student.network.lora_rank = student.denoiser.unguided, config.student.lora_rank
                score = DiffusionScore(student.denoiser.on_same_weights(), _tabulated(family), family.guidance)
                teacher = SimpleNamespace(score=lambda _: score)
            else:
                teacher = PatchwiseTeacher(replace(student, network=hollow(deepcopy(student.network), ranks.dtype)))
                teacher.network.recompute = plan.batches.recompute
                teacher.features(noise, labels)  # its mask must be made of real values
            data = SimpleNamespace(read=lambda _: (noise[:1], labels[:1]))
            setup = Setup(config.adversarial, student, lambda: teacher, data, store, 1, 0, ranks)
            with fake_mode(), patch.object(Loss, "space", SimpleNamespace(teacher=teacher)):
                objective = FineTuning(setup, family.imitation, config)
            objective.critic.space = None
            batch |= {"noise": noise, "real": noise, "real_labels": labels, "real_conditions": conditions}
            drawn = objective.critic.draw(np.random.default_rng(0), rows)
            batch |= {name: torch.tensor(values) for name, values in drawn.items()}
        _ema = EMA(objective.model, 0.9, ranks, objective.optimiser.owners)
        for optimiser in (it for it in objective.state().values() if hasattr(it, "adam")):
            with fake_mode():
                optimiser.step(0.0, 1.0)  # which makes Adam's moments
        gc.collect()  # the text encoders lie in cycles
        live.peak = live.now
        objective.step(config.adversarial.start_step, batch)
    autoencoder = family.space.autoencoder.parameters() * ranks.dtype.itemsize
    return live.peak + autoencoder


def _tabulated(family: DiffusionFamily):
    """The teacher's solver, whose levels cannot be worked out on fake tensors."""
    solver = family.teacher.stored.solver
    levels = solver.levels(10)
    return SimpleNamespace(config=solver.config, levels=lambda _: levels, guess=solver.guess)


def fake_diffusion(job: Job, plan: StagePlan, rows: int):
    family = job.family
    passes = family.with_student(family.footprint(plan.device, False), 1).student
    denoiser, calls = passes._trainee, family.search.candidates()[: family.calls]
    filters = [torch.zeros(2 * (k + 1) * denoiser.filter_side**2 + 1) for k in range(len(calls))]
    network = StudentNetwork(denoiser, calls, filters)
    hollow(network.steps, torch.float32)
    student = DiffusionStudent(
        network, Extent(family.space.shape), passes._condition, None, family.guidance, (), True, Origin()
    )
    return student, passes._row.repeat(rows, 1)


def fake_patchwise(job: Job, plan: StagePlan, rows: int):
    spec, times = job.family.spec, uniform_times(job.config.generate.steps)
    with torch.device("meta"):
        network = Transformer(spec.size, spec.grid, classes=1000)
    schedule = Schedule.snapped(job.config.student.schedule, times)
    student = PatchwiseModel(hollow(network, torch.float32), schedule, spec.context, ("0",), teacher_times=times)
    return student, torch.zeros(rows, dtype=torch.long)


def tiny_job(row: str, folder: Path, overrides: list[str]) -> Job:
    """With fewer trajectories, pictures and solvers than a config may ask for, since a CPU takes seconds for a call."""
    step_search.OBSERVED = step_search.OBSERVED_TIMES = 1
    late_starts.STARTS, late_starts.MASKED_STARTS = 1, 0
    DiffusionFamily.least_trajectories = 2
    pictures.grid_labels = footprint.grid_labels = lambda *_: ([0], 1)
    solver_match.trial_counts = lambda _: (1, 2, 2)
    variants = solver_trials.baseline_variants
    solver_trials.baseline_variants = lambda *given: dict(list(variants(*given).items())[:1])
    runner.track = lambda *_: nullcontext(Tracker())

    counts = ["generate={count: 2, steps: 5}", "compute.processes=1", "distill={batch_size: 2, lr: 1e-7}"]
    counts += ["adversarial={batch_size: 2, start_step: 0, lr: 1e-7, muon_lr: null, validation_samples: 8}"]
    counts += ["evaluate={features: classifier, clip: null, reference: null, models: [regression]}"]
    if open_job(row, folder, []).config.distill.steps:
        counts += ["distill.steps=1", "adversarial.steps=1", f"data.source={folder}/images"]
    job = open_job(row, folder, [*counts, *overrides])
    fewer = {"evaluate": {"samples": 2}, "adversarial": {"validation_samples": 2}}
    sections = {name: getattr(job.config, name).model_copy(update=changes) for name, changes in fewer.items()}
    return replace(job, config=job.config.model_copy(update=sections))


def run_part(part: str, row: str, folder: Path, overrides: list[str]) -> None:
    """In a process of its own, whose peak is the part's."""
    keep_freed_memory()  # as XYZFlow's commands do
    job, started, planned = tiny_job(row, folder, overrides), time.perf_counter(), ""
    device = device_of(job.config.compute)
    if part == "export":
        xyzflow.export(folder / "run", folder / "export")
    elif runner.run_stage(part, job).action != "ran":
        return
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak, far = (GPU_CONTEXT + torch.cuda.max_memory_reserved() if device.is_gpu else host), False
    if part != "export":
        plan = StagePlan.of(runner.STAGES[part](job), device)
        planned = f", {peak / plan.need.device:.0%} of the plan: {plan}"
        far = abs(peak / plan.need.device - 1) > TOLERANCE
    on_host = f" ({host / 1e9:.1f} GB on the host)" if device.is_gpu else ""
    print(f"  {part:<12}{time.perf_counter() - started:5.0f} s, {peak / 1e9:.1f} GB{on_host}{planned}", flush=True)
    sys.exit(2 * far)


def run(row: str, folder: Path, overrides: list[str]) -> bool:
    def code_of(function, *arguments) -> int:
        process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
        process.start()
        process.join()
        if process.exitcode not in (0, 2):
            sys.exit(f"{arguments[0]} failed.")
        return process.exitcode

    if not (folder / "teacher").exists():
        code_of(write_inputs, row, folder, True)
    print(f"{row}:", flush=True)
    codes = [code_of(run_part, part, row, folder, overrides) for part in [*runner.STAGES, "export"]]
    return not any(codes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["count", "run"])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--folder", type=Path, help="keeps one row's files there, so that `run` can go on later")
    warnings.simplefilter("ignore")  # of libraries, on fake tensors
    arguments, results = parser.parse_intermixed_args(), []
    for row in arguments.rows or ROWS:
        with nullcontext(arguments.folder) if arguments.folder else tempfile.TemporaryDirectory() as folder:
            action = count if arguments.action == "count" else run
            results.append(action(row, Path(folder).absolute(), arguments.set))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
