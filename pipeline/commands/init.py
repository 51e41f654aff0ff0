"""`xyzflow init`: a whole config for a user's teacher or images, which fits this machine and a time budget."""

import logging
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from ...models.files.outputs import whole_file, writing
from ...models.formats.opening import anywhere
from ...models.formats.single_file import SUFFIX
from ...storage.artifacts import Workdir
from ..config.adversarial import FineTuningSettings
from ..config.data import Data
from ..config.parsing import NO_PRESET, as_overrides
from ..config.writing import comment, to_yaml
from ..errors import PipelineError
from ..families.call_options import CallOptions
from ..families.defaults import family_of, load_config
from ..families.recipe import Recipe, choose_recipe, machine
from ..job import Job
from ..memory_plan import device_of, savings
from ..runner import check, too_large
from ..training.losses.table import loss_named
from .budget import fill_budget, parse_duration
from .plan import describe_plan, duration
from .timing import Timings, probe

log = logging.getLogger(__name__)


def init(
    out: Path,
    teacher: str | None,
    data: str | None,
    budget: str,
    overrides: Sequence[str] = (),
    prompts: str | None = None,
    call: CallOptions = CallOptions(),  # noqa: B008
) -> str:
    """Writes `out`, and returns what to tell the user. Whatever `overrides` set stays as it is."""
    seconds, out = parse_duration(budget), out.expanduser()
    if not (teacher or data):
        raise PipelineError("Give --teacher for a model that you have, --data for images to train one on, or both.")
    if out.exists():
        raise PipelineError(f"{out} already exists. Name a new file, or remove that one first.")
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)

    sources = {"teacher.source": teacher, "data.source": data, "generate.prompts": prompts}
    given = [*as_overrides({key: source and anywhere(source) for key, source in sources.items()}), *overrides]
    log.info("Looking at %s, and timing this machine.", " and ".join(filter(None, (teacher, data))))
    config = load_config(NO_PRESET, given)
    models: dict[str, object] = {"teacher.source": config.teacher.source, "student.init_from": config.student.init_from}
    if config.teacher.lora:
        models["teacher.lora"] = [
            {"source": anywhere(source), "scale": scale} for source, scale in config.teacher.loras
        ]
    if str(config.teacher.source).endswith(SUFFIX) and "config" in config.teacher.options:
        models["teacher.options.config"] = anywhere(str(config.teacher.options["config"]))
    overrides = [*as_overrides(call.settings(family_of(config))), *overrides, *as_overrides(models)]
    given += overrides  # a work directory is written as the folder that it means now
    family_of(load_config(NO_PRESET, given)).conditioning.check()
    job, recipe, timings = job_within_budget(given, overrides, Workdir(Path("runs", out.stem)), seconds, probe)

    command = shlex.join(["xyzflow", "run", str(out), "--workdir", str(Path("runs", out.stem))])
    header = comment(f"Written by `xyzflow init` for a budget of {duration(seconds)} on {machine(job.config)}.")
    header += [*comment("Change any value: `xyzflow plan` estimates the new time. To run it:"), *comment(command), ""]
    settings = to_yaml(job.config, recipe.reasons, _unused(job))
    with whole_file(out) as draft:
        draft.write_text("\n".join([*header, settings]), encoding="utf-8")
    plan = "\n".join(filter(None, [describe_plan(job, timings).text, recipe.reasons.get("generate.steps")]))
    return f"{plan}\n\nWrote {out}. To run it: {command}"


def job_within_budget(
    given: Sequence[str], fixed: Sequence[str], workdir: Workdir, seconds: float, timings_of: Callable[[Job], Timings]
) -> tuple[Job, Recipe, Timings]:
    """`given` holds all of the user's settings, and `fixed` those among them that may set a count."""
    recipe = choose_recipe(family_of(load_config(NO_PRESET, given)), seconds)
    job = _job_within_memory(recipe, given, workdir)
    check(job)
    timings = timings_of(job)
    job = fill_budget(job, timings, seconds, fixed, recipe.reasons)
    if job.config.adversarial.steps == 0 and not job.config.student.keep_guidance:
        without_dmd = [*given, "adversarial.steps=0"]
        if load_config(NO_PRESET, without_dmd).student.keep_guidance:  # too short a run to learn the guidance
            return job_within_budget(without_dmd, fixed, workdir, seconds, timings_of)
    return job, recipe, timings


def _job_within_memory(recipe: Recipe, given: Sequence[str], workdir: Workdir) -> Job:
    """The recipe's. If even recomputing a single sample takes too much memory, with the mildest change that fits."""

    def with_changes(changes: dict[str, object]) -> Job:
        return Job(load_config(NO_PRESET, [*as_overrides(recipe.settings | changes), *given]), workdir, NO_PRESET)

    job = with_changes({})
    device = device_of(job.config.compute)
    stages = too_large(job, "evaluate", device)
    for changes in savings(job, stages) if stages else ():
        if not too_large(with_changes(changes), "evaluate", device):  # the user may have set those keys
            recipe.reasons |= dict.fromkeys(changes, "Without this, the run would not fit the memory.")
            return with_changes(changes)
    return job


def _unused(job: Job) -> set[str]:
    """The keys and sections that have no effect on this config."""
    config, family = job.config, job.family
    unused = family.unused_keys() | family.teacher.unused_keys() | family.conditioning.unused_keys()
    if config.data == Data():
        unused.add("data")
    used = {*FineTuningSettings.model_fields, *loss_named(config.adversarial.loss).Settings.model_fields}
    used = {"steps"} if family.why_not_fine_tuned else used
    return unused | {f"adversarial.{key}" for key in type(config.adversarial).model_fields.keys() - used}
