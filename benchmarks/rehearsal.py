"""Rehearses `imagenet-b`'s fine-tuning at its true size, with random weights and images, and prints the peak memory.

python benchmarks/rehearsal.py --loss perceptual --batch 6
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from xyzflow.models.networks.transformer import SIZES
from xyzflow.pipeline.bench.workload import Workload

IMAGES = 8


def peak_bytes(stage: str, settings: list[str], folder: str) -> int:
    command = [sys.executable, "-m", "xyzflow", stage, "imagenet-b", "--workdir=run", "--with-inputs"]
    process = subprocess.Popen([*command, *(f"--set={it}" for it in settings)], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{stage} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loss", default="perceptual")
    parser.add_argument("--batch", type=int, default=6, help="by default one of 8 processes' share of 48")
    arguments = parser.parse_args()
    work, random = Workload("B", SIZES["B"], torch.device("cpu"), torch.float32), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        replace(work.teacher(), autoencoder=work.autoencoder()).save(Path(folder, "teachers/xar-b"))
        for label in range(IMAGES):
            (images := Path(folder, "imagenet/train", str(label))).mkdir(parents=True)
            Image.fromarray(random.integers(0, 256, (256, 256, 3), np.uint8)).save(images / "0.png")
        Path(folder, "classes.txt").write_text("\n".join(map(str, range(work.classes))))
        settings = ["data={class_names: classes.txt, flip: false}", "compute.device=cpu"]
        settings += ["generate={count: 2, steps: 5}", "distill={steps: 1, batch_size: 1, lr: 1e-6}"]
        settings += [f"adversarial.loss={arguments.loss}", f"adversarial.batch_size={arguments.batch}"]
        settings += ["adversarial={steps: 2, validation_samples: 8, precision_weight: 0.2, resnet_stages: 3}"]
        peak_bytes("distill", settings, folder)
        print(f"Fine-tuning took {peak_bytes('adversarial', settings, folder) / 1e9:.1f} GB at its peak.")


if __name__ == "__main__":
    main()
