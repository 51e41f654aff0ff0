"""One of the processes that `launch` starts. It reports in a file of JSON lines, and imports no Prefect."""

import json
import logging
import os
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ..pipeline.errors import USER_ERRORS
from ..pipeline.job import Job
from ..pipeline.ranks import PATIENCE
from ..pipeline.runner import run_stage
from ..pipeline.tracking import FlowRun
from .children import exit_on_sigterm


class Reporter(logging.Handler):
    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(logging.INFO if rank == 0 else logging.WARNING)
        self.file = (folder / f"{rank}.jsonl").open("a", buffering=1)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))

    def report(self, **content: Any) -> None:
        self.file.write(json.dumps(content) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.report(level=record.levelno, message=record.getMessage())
        try:
            print(self.format(record), file=sys.stderr, flush=True)  # a progress bar replaces sys.stderr
        except OSError:  # the worker that read it has died, and a checkpoint is still to be written
            self.handleError(record)


def main(folder: Path) -> int:
    request, rank = json.loads((folder / "request.json").read_bytes()), int(os.environ["RANK"])
    reporter, log = Reporter(folder, rank), logging.getLogger("xyzflow")
    log.addHandler(reporter)
    log.setLevel(logging.INFO)
    try:
        if request["gpu"]:
            torch.cuda.set_device(rank)
        # Through a file, since torchrun's rendezvous listens on every interface.
        distributed.init_process_group(
            "nccl" if request["gpu"] else "gloo",
            store=distributed.FileStore(str(folder / "rendezvous"), int(os.environ["WORLD_SIZE"])),
            timeout=PATIENCE,
            world_size=int(os.environ["WORLD_SIZE"]),
            rank=rank,
        )
        shards = range(*request["shards"]) if request["shards"] else None
        flow_run = FlowRun(*request["flow_run"]) if request["flow_run"] else None
        outcome = run_stage(request["stage"], Job.open(*request["job"]), flow_run=flow_run, shards=shards)
    except USER_ERRORS as error:
        reporter.report(error=str(error), time=time.time())
        return 1
    except Exception as error:
        cause = f"Process {rank} failed with {type(error).__name__}: {error}"
        reporter.report(error=cause, time=time.time(), traceback=traceback.format_exc())
        return 1
    reporter.report(outcome=asdict(outcome))
    distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    with exit_on_sigterm():
        sys.exit(main(Path(sys.argv[1])))
