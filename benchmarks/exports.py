"""Times a student's ONNX and pt2 exports beside XYZFlow's own sampler, from noise to uint8 images, on the CPU.

python benchmarks/exports.py MODEL --batches 1,64
"""

import argparse
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import xyzflow
from xyzflow.pipeline.commands.export import GRAPHS, export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batches", default="1,64")
    arguments = parser.parse_args()
    model, options = xyzflow.load(arguments.model), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        for form in GRAPHS:
            started = time.perf_counter()
            export(arguments.model, Path(folder, form), form)
            print(f"Exporting to {form} took {time.perf_counter() - started:.0f} s.")
        session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options)
        samplers = {
            "XYZFlow": lambda labels, noise: model.decode(model.sample_latents(labels, noise)),
            "ONNX Runtime": lambda labels, noise: session.run(None, {"labels": labels.numpy(), "noise": noise.numpy()})[
                0
            ],
            "pt2": torch.no_grad()(torch.export.load(f"{folder}/pt2/model.pt2").module()),
        }
    print(f"{torch.get_num_threads()} threads, float32. Each time is the median of five calls.")
    for batch in map(int, arguments.batches.split(",")):
        inputs = torch.arange(batch) % len(model.classes), torch.randn(batch, *model.grid.shape)
        expected = samplers["XYZFlow"](*inputs).numpy().astype(int)
        for name, sampler in samplers.items():
            error = np.abs(np.asarray(sampler(*inputs)) - expected).max()
            seconds = statistics.median(timeit.repeat(partial(sampler, *inputs), number=1, repeat=5))
            print(f"{name:<14} batch {batch:<4} {1000 * seconds / batch:9.2f} ms an image, within {error} of 255")


if __name__ == "__main__":
    main()
