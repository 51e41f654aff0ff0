"""Write, kill, resume, verify and train from a store of the paper's length, with small latents, and from a tenth of it.

python benchmarks/scale.py [--count 2500000] [--directory DIR]

Exits 1 if memory grows by over a fifth with the store, a start takes over 5 s, or a resume replays anything.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from xyzflow.pipeline.job import Job
from xyzflow.pipeline.reporting.progress import Progress
from xyzflow.pipeline.runner import run_stage, standings
from xyzflow.pipeline.tracking import connect
from xyzflow.pipeline.training.objectives.regression import held_out_count
from xyzflow.storage.artifacts import CHECKPOINTS
from xyzflow.storage.checkpoints import Checkpoints
from xyzflow.storage.order import batch_indices
from xyzflow.storage.trajectories import TrajectoryStore
from xyzflow.storage.verify import verify

EXAMPLES = Path(__file__).parents[1] / "examples"
STEPS, LATE = 200, 290_000
MEMORY_RATIO, START_SECONDS = 1.2, 5.0


def job_of(workdir: str, count: int, steps: int = STEPS) -> Job:
    settings = [f"teacher.source={EXAMPLES / 'toy_teacher.py'}:build", "teacher.options.size=4", "student.token=1"]
    settings += [f"generate.count={count}", "generate.batch_size=1024", f"distill.steps={steps}"]
    return Job.open(str(EXAMPLES / "toy_teacher.yaml"), workdir, [*settings, "distill.batch_size=128"])


def stage(name: str, job: Job) -> dict[str, Any]:
    """Run it, noting when its first piece of new work is done, and which trajectories it reads."""
    moments, reads, advance, read = [], [], Progress.advance, TrajectoryStore.read
    Progress.advance = lambda *given, **metrics: (moments.append(time.monotonic()), advance(*given, **metrics))[1]
    TrajectoryStore.read = lambda store, indices: (reads.append(indices), read(store, indices))[1]
    import accelerate  # noqa: F401

    connect(job.workdir)  # with that, all imports are done
    began = time.monotonic()
    run_stage(name, job)
    return {"start": moments[0] - began, "reads": reads}


def check(job: Job) -> dict[str, Any]:
    if damage := verify(str(job.workdir)):
        raise RuntimeError(damage)
    return {}


def measured(function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    began = time.monotonic()
    metrics = function(*arguments) | {"seconds": time.monotonic() - began}
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return metrics | {"MB": kilobytes / 1000}


def alone(*call: Any) -> dict[str, Any]:
    """In a new process, whose peak memory is its own: the fork server is small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(measured, *call).result()


def generate_half(job: Job) -> None:
    run_stage("teacher", job)
    artifact = standings(job, "generate")["generate"].artifact
    with subprocess.Popen([sys.executable, "-m", "xyzflow", "generate", *job.arguments()]) as process:
        while artifact.status().done < job.config.generate.count // 2:
            if process.poll() is not None:
                sys.exit("Generation ended before it could be killed.")
            time.sleep(0.2)
        process.kill()


def jump_ahead(job: Job) -> None:
    """Save the last checkpoint again as that of a late step, with curves of that length."""
    checkpoints = Checkpoints(standings(job, "distill")["distill"].artifact.folder / CHECKPOINTS)
    last, every = checkpoints.latest(), job.config.distill.log_every
    curves = [(step, last.meta["curves"][-1][1]) for step in range(every, LATE + 1, every)]
    checkpoints.save(LATE, last.tensors, {"curves": curves})


def measure(workdir: str, count: int) -> tuple[dict[str, float], bool]:
    """The metrics, and whether the late resume read its own batches and no others."""
    job, late = job_of(workdir, count), job_of(workdir, count, LATE + 10)
    generate_half(job)
    parts = {"generate, second half": alone(stage, "generate", job), "verify": alone(check, job)}
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "xyzflow", "status", workdir], check=True, stdout=subprocess.DEVNULL)
    parts["status"] = {"start": time.monotonic() - began}
    parts[f"distill, {STEPS} steps"] = alone(stage, "distill", job)
    jump_ahead(job)
    parts[f"distill, from step {LATE:,}"] = resumed = alone(stage, "distill", late)

    held = held_out_count(job.config)
    trained = [indices for indices in resumed["reads"] if indices.min() >= held]
    expected = [held + batch_indices(job.config.seed, LATE + n, 128, count - held) for n in range(11)]  # one is ahead
    metrics = {
        f"{name}: {unit}": part[key]
        for name, part in parts.items()
        for key, unit in (("start", "start, s"), ("seconds", "in all, s"), ("MB", "peak, MB"))
        if key in part
    }
    return metrics, np.array_equal(trained, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=2_500_000)
    parser.add_argument("--directory", help="on the disk to measure; the temporary directory by default")
    arguments = parser.parse_args()
    counts, runs = (arguments.count // 10, arguments.count), []
    for count in counts:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as workdir:
            runs.append(measure(workdir, count))
    (small, _), (large, _) = runs
    print(f"{'trajectories':<42}{counts[0]:>11,}{counts[1]:>11,}")
    for name in small:
        print(f"{name:<42}{small[name]:>11.1f}{large[name]:>11.1f}")
    missed = [name for name in large if "MB" in name and large[name] > MEMORY_RATIO * small[name]]
    missed += [name for name in large if "start" in name and large[name] > START_SECONDS]
    missed += ["the late resume read other batches than its own"] * (not all(exact for _, exact in runs))
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")
    print(f"The resume at step {LATE:,} read the batches from that step on, and no others.")


if __name__ == "__main__":
    main()
