"""Shares a time budget among the stages: how many images, trajectories and steps each can afford."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from ..config.parsing import merged, override_layers, value_at
from ..config.schema import Config
from ..errors import PipelineError
from ..families.diffusion import MAX_CALLS
from ..families.family import Family
from ..job import Job
from ..reporting.results import MIN_IMAGES
from ..runner import lineage
from ..sources import open_source
from ..stages.generate import MAX_SHARD_BYTES, MAX_SHARDS
from .estimates import estimates
from .plan import duration
from .timing import TRAINED, Timings

UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
LONGEST = 365 * UNITS["d"]
MARGIN = 0.9
"""The share of the budget that is planned, since the estimates are rough."""
DISK_SHARE = 0.8
CHECKPOINT_SECONDS = 600
TEACHER_STEPS = (50, 20)
"""The first at which the trajectories are plenty, or else the last. It must have more than the student."""
ROUND = sorted({0, *(round(digits * 10**power) for power in range(-1, 7) for digits in range(10, 100))})


class Share(NamedTuple):
    key: str
    weight: float  # of the time that is left once every count has its least
    least: int
    most: int
    useful: int = 0  # a smaller count is 0


DMD = Share("adversarial.steps", 0.5, 0, 20_000, useful=100)
"""With fewer steps, the student would not regain the guidance that it starts without."""


def parse_duration(text: str) -> float:
    part = r"\s*(\d+(?:\.\d+)?)\s*(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?\s*"
    whole = len(text) < 100 and re.fullmatch(f"(?:{part})+", text.lower())
    seconds = sum(float(count) * UNITS[unit] for count, unit in re.findall(part, text.lower())) if whole else 0
    if not 0 < seconds <= LONGEST:
        raise PipelineError(f"--budget is a time with its unit, up to a year, such as 30m, 1h30m or 3d, not {text!r}.")
    return seconds


def fill_budget(job: Job, timings: Timings, seconds: float, overrides: Sequence[str], reasons: dict[str, str]) -> Job:
    """The job with the largest counts that fit the time and the disk. Each count's reason is added to `reasons`."""
    base, fixed = job.config.model_dump(exclude_unset=True), override_layers(overrides)
    users = reduce(merged, fixed, dict[str, Any]())
    free = job.workdir.folder.free_bytes()

    def sized(counts: dict[str, int]) -> Job:
        if counts.get("adversarial.steps") and job.config.adversarial.loss == "dmd":  # only the FD can judge it
            counts = counts | {"evaluate.samples": max(MIN_IMAGES, counts["evaluate.samples"])}
        counts = counts | {key: value_at(users, key) for key in counts if type(value_at(users, key)) is int}
        layers = [counts, _cadence(job.family, counts, timings), *fixed]
        return replace(job, config=Config.model_validate(reduce(merged, layers, base)))

    def cost(counts: dict[str, int]) -> float:
        trial = sized(counts)
        full = free is not None and sum(stage.disk() for stage in lineage(trial, "evaluate")) > DISK_SHARE * free
        return math.inf if full else sum(estimate.seconds for estimate in estimates(trial, timings).values())

    shares, asked = _shares(job.family), job.config.generate.steps
    calls = max(map(max, job.config.student.schedules))
    for steps in dict.fromkeys([min(steps, asked) for steps in TEACHER_STEPS if steps > calls] or [asked]):
        counts = {share.key: share.least for share in shares} | {"generate.steps": steps}
        least = cost(counts)
        for place, share in enumerate(shares):
            spent = cost(counts)
            allowed = spent + max(0, MARGIN * seconds - spent) * share.weight / sum(it.weight for it in shares[place:])
            options = [share.least, *(n for n in ROUND if max(share.least + 1, share.useful) <= n < share.most)]
            if share.most > share.least:
                options.append(share.most)
            affordable = bisect_right(options, allowed, key=lambda n: cost(counts | {share.key: n}))
            counts[share.key] = options[max(0, affordable - 1)]
        if least <= seconds and counts["generate.count"] >= job.family.budget.enough_trajectories:
            break
    if math.isinf(least):
        raise PipelineError("Even the smallest run would fill this disk. Run `xyzflow init` on a larger one.")
    if least > seconds:
        raise PipelineError(
            f"The smallest run takes about {duration(least)} on this machine, more than the budget of "
            f"{duration(seconds)}. Try --budget {math.ceil(1.2 * least / 60)}m."
        )

    job = sized(counts)
    taken = job.config.generate.steps
    if taken < asked:
        reasons["generate.steps"] = f"The teacher takes {taken} steps in place of {asked}, to fit the budget."
    for name, estimate in estimates(job, timings).items():
        section = "data" if name == "prepare" else name
        if estimate.units or estimate.setup > 60:
            reasons[section] = f"{reasons.get(section, '')} `{name}` takes about {duration(estimate.seconds)}.".lstrip()
    return job


def _shares(family: Family) -> list[Share]:
    """In the order in which they are settled. What one cannot use goes to those after it."""
    config, own = family.config, family.budget.shares
    images = len(open_source(config.data)) if config.data.source else 0
    shares = [Share("data.limit", 0.1, min(images, 256), images)] if images else []
    shares.append(Share("evaluate.samples", *own["evaluate.samples"]))
    if not family.why_not_fine_tuned:
        usual = Share("adversarial.steps", *own["adversarial.steps"], useful=30)
        shares.append(DMD if config.adversarial.loss == "dmd" else usual)
    if family.teacher.training_steps:
        shares.append(Share("teacher.steps", 0.3, 100, min(400_000, 3000 + 20 * images)))
    shares.append(Share("generate.count", *own["generate.count"]))
    if config.distill.steps:
        shares.append(Share("distill.steps", *own["distill.steps"], useful=30))
    return shares


def _cadence(family: Family, counts: dict[str, int], timings: Timings) -> dict[str, Any]:
    """The settings that follow from the counts."""
    config, budget = family.config, family.budget
    count, samples = counts["generate.count"], counts["evaluate.samples"]
    a_minute = 60 / timings.seconds["generate"] / counts["generate.steps"]
    in_a_shard = MAX_SHARD_BYTES // (2 * (MAX_CALLS + 1) * math.prod(family.space.shape))
    shard = min(1024, count // (4 * config.compute.processes), int(a_minute), in_a_shard)
    derived: dict[str, Any] = {
        "generate.shard_size": max(min(count, config.generate.batch_size), shard, -(-count // MAX_SHARDS)),
        "distill.held_out": min(256, max(8, count // 32)),
        "evaluate.training_images": 2 * samples,
        "adversarial.validation_samples": min(
            2048, max(32, counts.get("adversarial.steps", 0) * budget.validation_samples)
        ),
    }
    if config.data.source and counts["data.limit"] == len(open_source(config.data)):
        derived["data.limit"] = None
    for name in TRAINED:
        steps = counts.get(f"{name}.steps")
        if steps:
            step = timings.seconds[name] * getattr(config, name).batch_size / config.compute.processes
            parts = min(10, max(budget.validations, steps // 500))
            derived |= {
                f"{name}.warmup_steps": min(100 if name == "teacher" else 30, steps // 10),
                f"{name}.decay_steps": steps,
                f"{name}.validate_every": -(-steps // parts),
                f"{name}.checkpoint_every": max(1, min(-(-steps // 2), int(CHECKPOINT_SECONDS / step))),
                f"{name}.log_every": max(1, min(50, steps // 20)),
            }
    return derived
