"""The cifar10 teacher in two calls, fine-tuned without real data: each loss's FD against the images that it has seen.

The defaults are sized for two cores, and `gpu.sh two-calls` is the long run. Run it again with the same --workdir to
go on. Without a network, the teacher and DINOv2 must be in the hub's cache, or be named as folders.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import xyzflow
from xyzflow.models.autoencoder import to_uint8
from xyzflow.models.fast.allocator import keep_freed_memory
from xyzflow.models.fast.hardware import best_dtype
from xyzflow.pipeline.commands.score import score
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.reporting.results import MIN_IMAGES
from xyzflow.pipeline.runner import run_stage
from xyzflow.pipeline.training.losses.table import loss_named
from xyzflow.storage.folder import Folder
from xyzflow.storage.trajectories import TrajectoryStore

CONFIG = str(Path(__file__).parents[1] / "examples/cifar10_two_calls.yaml")
FINE_TUNING = "adversarial={batch_size: 6, warmup_steps: 10, validation_samples: 64}"
CURVES = ["dmd=50,100,200,400", "perceptual=300", "hinge=200"]
"""200 steps of `dmd` take about as long as each of the other two."""
FEATURES = ["facebook/dinov2-small", "classifier"]


def save(path: Path, images: torch.Tensor) -> str:
    np.savez(path, images.permute(0, 2, 3, 1).cpu().numpy())
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workdir", type=Path, default=Path("runs/two-calls"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--curves", nargs="+", default=CURVES, metavar="LOSS=STEPS,STEPS")
    parser.add_argument("--samples", type=int, default=320)
    parser.add_argument("--features", nargs="*", default=FEATURES)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    samples, out, device = arguments.samples, arguments.workdir / "samples", torch.device(arguments.device)
    if samples < MIN_IMAGES:
        parser.error(f"scores need {MIN_IMAGES} --samples or more")
    keep_freed_memory()

    def job_with(*more: str) -> Job:
        overrides = [FINE_TUNING, f"compute.device={arguments.device}", *arguments.set, *more]
        return replace(Job.open(CONFIG, str(arguments.workdir), overrides), tracked=False)

    def run(stage: str, job: Job) -> str:
        return str(run_stage(stage, job, with_inputs=True).path)

    def sampled(name: str, model: str) -> str:
        images = xyzflow.load(model, device, best_dtype(device)).sample([0] * samples, seed=1, batch_size=16)
        return save(out / f"{name}.npz", images)

    # No student trains on the trajectories after the first `count`. They give the reference, and its floor.
    count = job_with().config.generate.count
    store = TrajectoryStore.open(Folder(run("generate", job_with(f"generate.count={count + 2 * samples}"))))
    ends = to_uint8(torch.from_numpy(store.read(np.arange(count + 2 * samples))[0][:, -1]).float())
    training, held_out, floor = ends.split([count, samples, samples])
    (as_real_data := out / "training").mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(training):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(as_real_data / f"{number}.png")
    reference = save(out / "reference.npz", held_out)
    rows = [save(out / "teacher.npz", floor), sampled("regression", run("distill", job_with()))]
    for curve in arguments.curves:
        loss, points = curve.split("=")
        data = [f"data.source={as_real_data}"] if loss_named(loss).needs_real_data else []
        for steps in map(int, points.split(",")):
            job = job_with(f"adversarial={{loss: {loss}, steps: {steps}}}", *data)
            checkpoint = f"{run('adversarial', job)}/checkpoints/step-{steps:09}"
            rows.append(sampled(f"{loss} {steps * job.config.adversarial.batch_size}", checkpoint))
    for features in arguments.features:
        print(score(rows, reference, features, workdir=str(arguments.workdir)).table())


if __name__ == "__main__":
    main()
