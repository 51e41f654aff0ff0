"""One of the processes that `launch` starts. It reports in JSON lines through a pipe, and imports no Prefect."""

import json
import logging
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ..pipeline.errors import USER_ERRORS
from ..pipeline.job import Job
from ..pipeline.ranks import COLLECTIVE_TIMEOUT
from ..pipeline.runner import run_stage
from ..pipeline.tracking import FlowRun
from ..pipeline.watchdog import watchdog
from ..storage.scratch import is_full_disk
from .children import exit_on_sigterm
from .tether import allow


class Reporter(logging.Handler):
    def __init__(self, pipe: int, rank: int) -> None:
        super().__init__(logging.INFO if rank == 0 else logging.WARNING)
        self.pipe = pipe
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))

    def report(self, **content: Any) -> None:
        line = json.dumps(content).encode() + b"\n"
        with suppress(BrokenPipeError):  # the launcher has died, and a checkpoint is still to be written
            while line:
                line = line[os.write(self.pipe, line) :]

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.CRITICAL:  # the watchdog's, which then ends the process
            self.report(error=record.getMessage(), time=time.time())
            return
        self.report(level=record.levelno, message=record.getMessage())
        try:
            print(self.format(record), file=sys.stderr, flush=True)  # a progress bar replaces sys.stderr
        except OSError:  # the worker that read it has died, and a checkpoint is still to be written
            self.handleError(record)


def meeting_place(folder: Path, count: int) -> distributed.Store:
    """A file, since torchrun's rendezvous listens on every interface."""
    store = distributed.FileStore(str(folder / "rendezvous"), count)
    store.set_timeout(
        COLLECTIVE_TIMEOUT
    )  # NCCL's first collective waits here, and a store that is handed in keeps its own
    return store


def main(folder: Path, pipe: int) -> int:
    request, rank = json.loads((folder / "request.json").read_bytes()), int(os.environ["RANK"])
    reporter, log = Reporter(pipe, rank), logging.getLogger("xyzflow")
    log.addHandler(reporter)
    log.setLevel(logging.INFO)
    try:
        job, count = Job.open(*request["job"]), int(os.environ["WORLD_SIZE"])
        allow(job.config.compute.grace_period)
        if request["gpu"]:
            torch.cuda.set_device(rank)
        distributed.init_process_group(
            "nccl" if request["gpu"] else "gloo",
            store=meeting_place(folder, count),
            timeout=COLLECTIVE_TIMEOUT,
            world_size=count,
            rank=rank,
        )
        watchdog(job.config.compute.timeout)
        shards = range(*request["shards"]) if request["shards"] else None
        flow_run = FlowRun(*request["flow_run"]) if request["flow_run"] else None
        outcome = run_stage(request["stage"], job, flow_run=flow_run, shards=shards)
    except USER_ERRORS as error:
        reporter.report(error=str(error), time=time.time())
        return 1
    except Exception as error:
        if is_full_disk(error):
            reporter.report(error=_full_disk(error, request["job"][1], folder.parent), time=time.time())
            return 1
        cause = f"Process {rank} failed with {type(error).__name__}: {error}"
        reporter.report(error=cause, time=time.time(), traceback=traceback.format_exc())
        return 1
    reporter.report(outcome=asdict(outcome))
    distributed.destroy_process_group()
    return 0


def _full_disk(error: Exception, workdir: str, temporary: Path) -> str:
    """`temporary` is the launcher's choice: `gettempdir` would pass over a folder that is full by now."""
    return (
        f"A disk is full: {error}. Free some space in the work directory {workdir} or the temporary folder "
        f"{temporary}, or set TMPDIR to a larger disk, and run the same command again to go on."
    )


if __name__ == "__main__":
    with exit_on_sigterm():
        sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
