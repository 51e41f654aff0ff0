"""What each precision costs in quality: one model's samples from the same noise, scored against real data.

python benchmarks/precision.py MODEL --reference digits [--pad] [--samples 3000]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import xyzflow
from xyzflow.models.fast.hardware import EIGHT_BITS, best_device
from xyzflow.pipeline.commands.score import score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--reference", required=True, help="as for `xyzflow score`")
    parser.add_argument("--pad", action="store_true", help="as for `xyzflow score`")
    parser.add_argument("--samples", type=int, default=3000)
    arguments, device = parser.parse_args(), best_device()
    with tempfile.TemporaryDirectory() as folder:
        samples = {}
        for dtype in torch.float32, torch.bfloat16, EIGHT_BITS[device.type]:
            model, name = xyzflow.load(arguments.model, device, dtype), str(dtype).removeprefix("torch.")
            samples[name] = model.sample([index % len(model.classes) for index in range(arguments.samples)])
            np.savez(Path(folder, name), samples[name].expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy())
            change = (samples[name].float() - samples["float32"].float()).square().mean().sqrt()
            print(f"{name}: pixels differ from float32's by {change:.2f} of 255, as a root mean square")
        files = [str(Path(folder, f"{name}.npz")) for name in samples]
        print(score(files, arguments.reference, pad=arguments.pad).table())


if __name__ == "__main__":
    main()
