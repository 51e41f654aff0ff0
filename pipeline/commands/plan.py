"""What a run would reuse and what it would do, without doing it."""

from typing import NamedTuple

from rich.filesize import decimal

from ..job import Job
from ..runner import STAGES, check, standings
from .estimates import Estimate, probe


class RunPlan(NamedTuple):
    text: str
    fits: bool  # the disk


def describe_plan(job: Job, timed: bool = True) -> RunPlan:
    check(job)
    found = standings(job)
    pending = {name: standing for name, standing in found.items() if not standing.finished}
    estimates = probe(job) if timed and pending else {}
    lines, disk, seconds = [], 0, 0.0
    for name, stage in STAGES.items():
        if name not in found:
            lines.append(f"{name:<12} skipped  {stage(job).skipped() or 'no model in evaluate.models needs it'}")
        elif name not in pending:
            lines.append(f"{name:<12} reused   {found[name].artifact.folder}")  # type: ignore[union-attr]
        else:
            standing, estimate = pending[name], estimates.get(name)
            left, needed = standing.stage.total() - standing.done(), standing.disk_needed()
            disk += needed
            lines.append(f"{name:<12} runs     since {standing.reason()}")
            if left or (needed and not standing.stage.total()):
                took = estimate.seconds * left / job.config.compute.processes if estimate else 0
                took += estimate.setup if estimate and not standing.done() else 0
                seconds += took
                lines.append(f"{'':<22}{left:,} {stage.unit}; disk {decimal(needed)}{_cost(estimate, took)}")
    if not pending:
        return RunPlan("\n".join([*lines, "", "Nothing is left to do."]), True)

    free = job.workdir.folder.free_bytes()
    fits = free is None or disk <= free
    room = "" if free is None else f" of {decimal(free)} free" + ("" if fits else ", which is NOT ENOUGH")
    lines += ["", f"In all: disk {decimal(disk)}{room}" + (f"; about {_duration(seconds)}." if estimates else ".")]
    if estimates:
        lines.append(
            f"Times are from a few steps on this machine, over compute.processes ({job.config.compute.processes})."
            "\nThey leave out validation, checkpoints and feature extraction. Memory is that of one process."
        )
    return RunPlan("\n".join(lines), fits)


def _cost(estimate: Estimate | None, seconds: float) -> str:
    if estimate is None:
        return ""
    return f"; memory {'over ' if estimate.shrunk else ''}{decimal(estimate.memory)}; about {_duration(seconds)}"


def _duration(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{max(1, round(seconds))} s"
