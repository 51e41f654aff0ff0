"""From a preset or a file to a whole `Config`. Every default that depends on the rest of the config is here.

From the lowest to the highest: the fields' own defaults, which are the paper's; those of the loss, the family and the
teacher; presets; the user's file; and overrides.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from ...models.diffusion.stored import StoredPipeline
from ...models.diffusion.text.stored_text import StoredTextPipeline
from ...models.files.user_code import names_plugin
from ...models.formats.model_folder import StoredModel
from ...models.formats.opening import names_pipeline, open_teacher
from ..config.method import TeacherSettings
from ..config.parsing import file_layers, merged_layers, override_layers, presets, validated, value_at
from ..config.schema import Config
from ..errors import USER_ERRORS, PipelineError
from ..last_student import last_student, named_workdir, only_teacher, say_once
from ..training.checkpoint_model import kept_model
from ..training.losses.base import Loss
from ..training.losses.table import LOSSES, loss_named
from .diffusion import DiffusionFamily
from .family import Family
from .patchwise import PatchwiseFamily

Layer = dict[str, Any]

DIFFUSION: Layer = {
    "student": {"network": "teacher", "schedule": [4]},
    "generate": {"count": 1024, "shard_size": 64, "batch_size": 16},
    "distill": {"steps": 1000, "batch_size": 8, "lr": 1e-5, "warmup_steps": 10, "held_out": 32},
    "adversarial": {"steps": 1000, "batch_size": 12, "lr": 2e-5, "muon_lr": None, "validation_samples": 512},
    "evaluate": {"samples": 1000, "batch_size": 16},
    **{f"{stage}.{key}": 100 for stage in ("distill", "adversarial") for key in ("checkpoint_every", "validate_every")},
}
"""For the teacher's own network. It starts nearly right, so it needs little data and low learning rates."""
LORA: Layer = {"distill.lr": 5e-4, "adversarial.lr": 5e-4}
UNTUNED: Layer = {"distill.steps": 0, "adversarial.steps": 0}
LOW_NOISE: Layer = {"adversarial.max_noise": 0.5}
"""At a pipeline's higher noise levels, `dmd` follows the guidance further than the teacher does, and loses recall."""
WITH_GAN: Layer = {"adversarial.gan_weight": 1.0}
ONE_PASS: Layer = {"student.keep_guidance": False}
"""Before `dmd`, regression builds the guidance in. It then starts from a sound student, and must beat that."""
FEW_CALLS = 2
"""Up to here regression blurs, since the network cannot follow its teacher's mapping."""
MOST_TUNED_WHOLE = 4 * 10**9
"""The training state of more parameters fits no GPU of 80 GB. Without a LoRA, such a network is only fitted."""


def family_of(config: Config) -> Family:
    return DiffusionFamily(config) if config.student.network == "teacher" else PatchwiseFamily(config)


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """`source` is a preset's name or a YAML file, which may start from a preset with `preset: NAME`."""
    inherited, own = file_layers(source), override_layers(overrides)
    if source not in presets():
        own.insert(0, inherited.pop())
    own.append(_models_in_workdirs(merged_layers([*inherited, *own])))
    tree = merged_layers([*inherited, *own])
    loss = _loss(tree)
    for index, preset in enumerate(inherited):
        if _loss(merged_layers(inherited[: index + 1])) != loss:  # a preset's rates go with its own loss
            inherited[index] = _without(preset, "adversarial", Loss.rates)
    if value_at(tree, "teacher.source"):  # a preset's fitted steps are known to follow only its own teacher
        inherited = [_without(preset, "generate", ["calls"]) for preset in inherited]

    lowest: list[Layer] = [WITH_GAN] if value_at(tree, "data.source") else []
    diffusion = _is_diffusion(tree)
    if diffusion:
        lowest += [DIFFUSION, LORA if value_at(tree, "student.lora_rank") else {}]
    inherited = [_for_family(preset, diffusion) for preset in inherited]
    pipeline = _pipeline(tree)
    if pipeline:
        call = {"generate.steps": pipeline.default_steps, "generate.guidance": pipeline.default_guidance}
        lowest += [call, LOW_NOISE]
        whole = diffusion and not value_at(tree, "student.lora_rank")
        if whole and pipeline.network.parameters() > MOST_TUNED_WHOLE:
            lowest.append(UNTUNED)
    if isinstance(pipeline, StoredTextPipeline):  # no preset knows its guidance
        inherited.append(call | ({"data.captions": True} if value_at(tree, "data.source") else {}))

    def resolved() -> Config:
        return validated([*lowest, *inherited, *own])

    rates = loss_named(loss).rates
    if loss_named(loss).tuned_width:
        rates = loss_named(loss).rates_at(_student_width(resolved()))
    lowest.insert(0, {"adversarial": rates})
    config = resolved()
    if pipeline and _tuned_at_one_guidance(config):
        unnamed = value_at(tree, "adversarial.loss") is None and not value_at(tree, "student.keep_guidance")
        if loss == "dmd" or (unnamed and suits_dmd(config)):
            as_distill = config.distill.model_dump(include={"steps", "batch_size", "warmup_steps"})
            lowest.append({"adversarial": {"loss": "dmd", **as_distill}})
        if _ends_in_one_pass(resolved(), pipeline):
            lowest.append(ONE_PASS)
        config = resolved()
    check_loss(config)
    return config


def suits_dmd(config: Config) -> bool:
    """Without real images, it is the best loss for one or two calls, or as many steps a patch."""
    return config.data.source is None and all(max(steps) <= FEW_CALLS for steps in config.student.schedules)


def check_loss(config: Config) -> None:
    name = config.adversarial.loss
    if name not in LOSSES and not names_plugin(name):
        raise PipelineError(
            f"adversarial.loss is {name!r}, but must be {', '.join(LOSSES)}, or FILE.py:function for your own."
        )
    if config.adversarial.steps:
        try:
            loss_named(name).check_settings(config.adversarial)
        except ValueError as error:
            raise PipelineError(str(error)) from None


def _tuned_at_one_guidance(config: Config) -> bool:
    return config.student.network == "teacher" and config.distill.steps > 0 and len(config.generate.guidance) == 1


def _ends_in_one_pass(config: Config, pipeline: StoredPipeline) -> bool:
    """Where its teacher takes two. A student that starts from another keeps that one's passes until `dmd`."""
    if config.student.init_from not in (None, "teacher"):
        return False
    passes = pipeline.passes(pipeline.effective_guidance(config.generate.guidance[0]))
    return passes > 1 and config.adversarial.loss == "dmd" and config.adversarial.steps > 0


def _models_in_workdirs(tree: Layer) -> Layer:
    """For each key that names a work directory, the folder that it means now."""
    layer = {}
    for key, model_in in ("student.init_from", last_student), ("teacher.source", only_teacher):
        source = value_at(tree, key)
        workdir = None if key == "student.init_from" and source in ("teacher", "scratch") else named_workdir(source)
        if workdir:
            layer[key] = say_once(key, model_in(workdir))
    return layer


def _loss(tree: Layer) -> object:
    return value_at(tree, "adversarial.loss") or "hinge"


def _pipeline(tree: Layer) -> StoredPipeline | None:
    """None also for one that cannot teach, whose cause shows when the job is checked."""
    with suppress(ValidationError, *USER_ERRORS):
        teacher = TeacherSettings.model_validate(tree.get("teacher", {}))
        if teacher.source and names_pipeline(teacher.source):
            stored = open_teacher(teacher.source, teacher.options, teacher.scheduler, teacher.loras)
            return stored if isinstance(stored, StoredPipeline) else None
    return None


def _is_diffusion(tree: Layer) -> bool:
    """By default the student of a diffusers teacher is its own network, unless the config describes another."""
    network, source, start = (value_at(tree, key) for key in ("student.network", "teacher.source", "student.init_from"))
    if network:
        return bool(network == "teacher")
    if value_at(tree, "student.size") or (start and "teacher_network" not in _record(start)):
        return False
    return isinstance(source, str) and names_pipeline(source)


def _student_width(config: Config) -> int:
    """Its own, or else that of the weights that it starts from."""
    if config.student.size:
        return config.student.size.width
    start = config.student.init_from
    source = config.teacher.source if start in (None, "teacher", "scratch") else start
    return _record(source).get("size", {}).get("width", config.teacher.size.width)


def _record(model: object) -> dict[str, Any]:
    """Empty for all but a MODEL. Any cause shows when the job is checked."""
    with suppress(*USER_ERRORS):
        if model not in (None, "teacher", "scratch") and not names_plugin(str(model)):
            return StoredModel.open(kept_model(str(model))).record
    return {}


def _for_family(preset: Layer, diffusion: bool) -> Layer:
    """A preset's student and its training suit one family. A transformer's rates would wreck a trained network."""
    if _is_diffusion(preset) == diffusion:
        return preset
    if not diffusion:
        return _without(preset, "distill", ["steps"]) | {"student": {}}
    return _without(_without(preset, "distill", Loss.rates), "adversarial", Loss.rates) | {"student": {}}


def _without(preset: Layer, section: str, keys: Collection[str]) -> Layer:
    return preset | {section: {key: value for key, value in preset.get(section, {}).items() if key not in keys}}
