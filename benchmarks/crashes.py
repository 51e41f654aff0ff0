"""Kill every stage with SIGKILL at random moments. Exits 1 unless the results are those of an unbroken run.

python benchmarks/crashes.py [--kills 50] [--seed 0]
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from xyzflow.pipeline.config.evaluate import MODELS
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.metrics.sampling import PIECE
from xyzflow.pipeline.reporting.progress import Progress
from xyzflow.pipeline.reporting.results import RESULTS
from xyzflow.pipeline.runner import STAGES, run_stage, standings
from xyzflow.storage.verify import verify

SETTINGS = ("data.limit=null", "teacher.steps=60", "generate.count=96", "generate.batch_size=8", "distill.steps=60")
SETTINGS += ("adversarial.steps=20", "evaluate.samples=512", "evaluate.batch_size=256", "generate.steps=10")

# Every attempt is a new process. Forking it from one that has done the imports spends the time on the work.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["xyzflow.pipeline.runner", "xyzflow.pipeline.reporting.plots", "xyzflow.pipeline.tracking.mlflow_run"]
)


@dataclass
class Attempt:
    killed: bool = False
    seconds: float = 0.0
    events: list[tuple[str, int, float]] = field(default_factory=list)  # a bar's name, its count, and the time


def work(stage: str, workdir: str, pipe: Connection) -> None:
    """Run the stage, and report what each progress bar has counted, from the count at which it starts."""
    advance, start = Progress.advance, Progress.__init__

    def started(self: Progress, *arguments: Any) -> None:
        start(self, *arguments)
        pipe.send((self.name, self.done))

    def advanced(self: Progress, count: int = 1, **metrics: float) -> None:
        advance(self, count, **metrics)
        pipe.send((self.name, self.done))

    Progress.__init__, Progress.advance = started, advanced  # type: ignore[method-assign, assignment]
    run_stage(stage, Job.open("smoke", workdir, SETTINGS))


def attempt(stage: str, workdir: Path, mark: tuple[str, int] | None = None, delay: float | None = None) -> Attempt:
    """Killed `delay` seconds after a bar reaches `mark`, or after the start if there is no mark."""
    reading, writing = processes.Pipe(duplex=False)
    process, result = processes.Process(target=work, args=(stage, str(workdir), writing)), Attempt()
    process.start()
    writing.close()
    began = time.monotonic()
    deadline = began + delay if delay is not None and mark is None else None
    with suppress(EOFError):
        while True:
            if deadline is not None and time.monotonic() >= deadline:
                process.kill()
            if reading.poll(0.001):
                name, done = reading.recv()
                result.events.append((name, done, time.monotonic() - began))
                if deadline is None and mark and delay is not None and name == mark[0] and done >= mark[1]:
                    deadline = time.monotonic() + delay
    process.join()
    if process.exitcode not in (0, -9):
        sys.exit(f"{stage} failed with status {process.exitcode}.")
    result.killed, result.seconds = process.exitcode == -9, time.monotonic() - began
    return result


def kill_repeatedly(stage: str, workdir: Path, unbroken: Attempt, kills: int, chance: random.Random) -> list[Attempt]:
    """Kills fall at random moments of the unbroken run, each found again by the progress made just before it."""
    attempts = []
    for moment in sorted(chance.uniform(0, unbroken.seconds) for _ in range(kills)):
        earlier = [event for event in unbroken.events if event[2] <= moment]
        mark, since = (earlier[-1][:2], earlier[-1][2]) if earlier else (None, 0.0)
        attempts.append(attempt(stage, workdir, mark, moment - since))
    return [*attempts, attempt(stage, workdir)]


def most_lost(attempts: list[Attempt], names: tuple[str, ...]) -> int:
    """The furthest that a bar had to go back, from one attempt to the next."""
    lost = 0
    for name in names:
        counts = [done for each in attempts for bar, done, _ in each.events if bar == name]
        lost = max([lost, *(before - after for before, after in pairwise(counts))])
    return lost


def results(workdir: Path) -> dict[str, Any]:
    folders = {name: it.artifact.folder for name, it in standings(Job.open("smoke", str(workdir), SETTINGS)).items()}
    rows = folders["evaluate"].read_json(RESULTS)["rows"]
    weights = {name: folders[name].read("model.safetensors") for name in ("teacher", "distill", "adversarial")}
    return weights | {"evaluate": [row["metrics"] | {"seconds_per_image": None} for row in rows]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    chance, config = random.Random(arguments.seed), Job.open("smoke", "unused", SETTINGS).config
    allowed = {"prepare": config.data.shard_size, "generate": config.generate.shard_size, "evaluate": PIECE}
    # Training goes on while a checkpoint is written, as far as the next one.
    allowed |= {name: 2 * getattr(config, name).checkpoint_every for name in ("teacher", "distill", "adversarial")}
    kills, lost, faults = dict.fromkeys(STAGES, 0), dict.fromkeys(STAGES, 0), []

    with tempfile.TemporaryDirectory(prefix="xyzflow-crashes-") as scratch:
        unbroken = {stage: attempt(stage, Path(scratch, "unbroken")) for stage in STAGES}
        # A kill that comes after the stage's end is no kill. What is then missing goes to another run.
        while (before := sum(kills.values())) < arguments.kills:
            workdir = Path(tempfile.mkdtemp(dir=scratch))
            for index, stage in enumerate(STAGES):
                share = -(-(arguments.kills - sum(kills.values())) // (len(STAGES) - index))
                attempts = kill_repeatedly(stage, workdir, unbroken[stage], share, chance)
                kills[stage] += sum(each.killed for each in attempts)
                lost[stage] = max(lost[stage], most_lost(attempts, MODELS if stage == "evaluate" else (stage,)))
            expected = results(Path(scratch, "unbroken"))
            faults += [f"{name} differs" for name, value in results(workdir).items() if value != expected[name]]
            faults += map(str, verify(str(workdir)))
            print(f"One run took {sum(kills.values()) - before} kills.")

    print(f"{'stage':<13}{'kills':>6}{'most lost':>11}{'allowed':>9}")
    for name, stage in STAGES.items():
        print(f"{name:<13}{kills[name]:>6}{lost[name]:>11}{allowed[name]:>9} {stage.unit}")
    faults += [f"{name} lost too much" for name in STAGES if lost[name] > allowed[name]]
    if faults:
        sys.exit("\n".join(faults))
    print(f"After {sum(kills.values())} kills, all weights and scores are those of the unbroken run, bit for bit.")


if __name__ == "__main__":
    main()
