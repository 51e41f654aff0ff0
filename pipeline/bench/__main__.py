"""`xyzflow bench` for a machine that has torch and not the command line's libraries."""

import argparse
import logging
import sys
from pathlib import Path

from ..errors import USER_ERRORS
from .command import bench

parser = argparse.ArgumentParser("python -m xyzflow.pipeline.bench", description="The same as `xyzflow bench`.")
parser.add_argument("--sizes", default="B")
parser.add_argument("--measures")
parser.add_argument("--batches")
parser.add_argument("--seconds", type=float, default=3.0)
parser.add_argument("--device", default="auto")
parser.add_argument("--precision", default="auto")
parser.add_argument("--workdir", type=Path, default=Path("runs/bench"))

if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("xyzflow").setLevel(logging.INFO)
    try:
        print(bench(**vars(parser.parse_args())))
    except USER_ERRORS as error:
        sys.exit(f"Error: {error}")
