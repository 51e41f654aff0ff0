"""What `xyzflow init` trains: the images' size, the networks, their batches and their rates."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from ...models.diffusion.stored import StoredPipeline
from ...models.formats.opening import StoredPatchwiseTeacher
from ...models.grid import Grid
from ...models.losses import flow_matching_loss
from ...models.model import Guidance
from ...models.networks.transformer import Size, Transformer
from ...models.schedule import progressive
from ...models.teachers.base import StoredTeacher
from ..config.schema import Config
from ..errors import PipelineError
from ..metrics.choice import examples_in
from ..metrics.image_sets import source_images
from ..ranks import Ranks
from ..reporting.progress import warm_seconds
from ..sources import open_source
from ..sources.decoding import Unreadable
from .defaults import suits_dmd
from .diffusion import DiffusionFamily
from .family import Family


class Scale(NamedTuple):
    size: Size
    across: int  # tokens in a row
    images: int  # with fewer, it would only learn them by heart


SCALES = (
    Scale(Size(64, 3, 2), 4, 0),
    Scale(Size(64, 3, 2), 8, 0),
    Scale(Size(128, 4, 2), 8, 0),
    Scale(Size(192, 6, 3), 16, 2000),
    Scale(Size(384, 8, 6), 16, 10_000),
    Scale(Size(512, 12, 8), 16, 50_000),
    Scale(Size(768, 16, 12), 16, 200_000),
)
LEAST_STEPS, BATCH, SHARE = 1500, 32, 0.3
"""A network is chosen only if this many steps of this batch fit in this share of the budget."""
AUTOENCODER, LATENT_WIDTH, LATENT_SIDE = "stabilityai/sd-vae-ft-ema", 512, 256
"""From this width on, colour images of this side or more become latents."""
INSPECTED = 32
GUIDANCE = 1.5
MANY_IMAGES = 8000  # with fewer, a sample that is drawn to its nearest one might copy it


@dataclass
class Recipe:
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    reasons: dict[str, str] = field(default_factory=dict)


def choose_recipe(family: Family, seconds: float) -> Recipe:
    """The family's config holds only what the user gave."""
    config, teacher = family.config, family.teacher.stored
    ranks = Ranks(config.compute)
    gpus = torch.cuda.device_count() if ranks.device.type == "cuda" else 0
    recipe = Recipe()
    processes = config.compute.processes if "processes" in config.compute.model_fields_set else max(1, gpus)
    batch = processes * (4 if gpus else 1)  # a CPU gains nothing from large batches
    recipe.settings = {"compute.processes": processes}

    classes = len(teacher.classes if teacher else open_source(config.data).classes)
    guided = classes > 1 and (teacher is None or teacher.takes_guidance)
    if isinstance(teacher, StoredPipeline):
        recipe.reasons["generate.guidance"] = "Give the guidance_scale that you call the pipeline with."
    else:
        recipe.settings["generate.guidance"] = _guidance(teacher) if guided else 1
    if isinstance(family, DiffusionFamily):
        recipe.settings |= {"distill.batch_size": 2 * batch, "adversarial.batch_size": 8 * batch}
        recipe.reasons["student"] = "The teacher's own network, with steps that are fitted to it."
        if not config.distill.steps and not config.student.lora_rank:
            recipe.reasons["distill.steps"] = "A network too large to be tuned whole needs a student.lora_rank."
    elif teacher is None:
        _new_teacher(recipe, config, seconds, ranks)
        recipe.settings |= {"teacher.batch_size": BATCH * batch, "teacher.label_dropout": 0.1 * guided}
    else:
        _new_student(recipe, teacher, seconds, ranks)
    if not isinstance(family, DiffusionFamily):
        recipe.settings |= {"distill.batch_size": 16 * batch, "adversarial.batch_size": 32 * batch}
        recipe.settings["student.history_bias"] = None if gpus else -4  # on a GPU it costs the fused kernels

    few_steps = not isinstance(family, DiffusionFamily) and suits_dmd(config) and family.teacher.has_score
    if few_steps or config.adversarial.loss == "dmd":
        recipe.settings["adversarial.loss"] = "dmd"
        recipe.reasons["adversarial"] = "Distribution matching, if the budget allows enough steps of it."
        return recipe
    recipe.settings["adversarial.loss"] = "perceptual"
    if config.data.source is not None and len(open_source(config.data)) >= MANY_IMAGES:
        recipe.settings |= {"adversarial.resnet_stages": 3, "adversarial.precision_weight": 0.2}
    if config.data.source is None:
        recipe.settings["adversarial.steps"] = 0
        recipe.reasons["adversarial"] = "There are no real images. To fine-tune on some, give `xyzflow init` --data."
    return recipe


def machine(config: Config) -> str:
    if Ranks(config.compute).device.type == "cuda":
        return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    return f"{torch.get_num_threads()} × CPU core"


def _guidance(teacher: StoredTeacher | None) -> Guidance:
    """What a patch-wise MODEL samples with by default, unless that is none."""
    own = teacher.model.record["guidance"] if isinstance(teacher, StoredPatchwiseTeacher) else 1
    return GUIDANCE if own == 1 else own


def _new_teacher(recipe: Recipe, config: Config, seconds: float, ranks: Ranks) -> None:
    data, source = config.data, open_source(config.data)
    native = _usual_side(config)
    channels = data.channels or (1 if examples_in(source_images("", data, (3, 16, 16))).grey else 3)

    def shape(scale: Scale) -> tuple[int, Grid]:
        """A token has at most half as many values as the network is wide, or their noise would not pass through."""
        if scale.size.width >= LATENT_WIDTH and channels == 3 and (data.size or native) >= LATENT_SIDE:
            return (side := data.size or LATENT_SIDE), _grid(4, side // 8, scale.across)
        token = 2 ** int(math.log2(scale.size.width / 2 / channels) / 2)
        side = data.size or min(scale.across * token, 2 ** max(2, round(math.log2(native))))
        return side, _grid(channels, side, scale.across)

    scale = _largest([it for it in SCALES if it.images <= len(source)], lambda it: shape(it)[1], seconds, ranks)
    side, grid = shape(scale)
    recipe.settings |= {
        "data.size": side,
        "data.channels": channels,
        "data.autoencoder": AUTOENCODER if grid.size < side else None,
        "data.flip": channels == 3,
        "teacher.size": asdict(scale.size),
        "teacher.token": grid.token,
        **_patches("teacher", grid),
        **_rates(scale.size),
    }
    recipe.reasons["data.size"] = f"Your images are about {native} pixels across."
    if side < native:
        recipe.reasons["data.size"] += " A longer budget, and more images, allow a larger size."
    if channels == 3:
        recipe.reasons["data.flip"] = "Photos can be mirrored. Turn it off wherever left and right matter, as in text."
    recipe.reasons["teacher.size"] = (
        f"The largest network that suits {len(source):,} images, and can be trained within the budget."
    )


def _new_student(recipe: Recipe, teacher: StoredTeacher, seconds: float, ranks: Ranks) -> None:
    if teacher.transformer:
        size, grid = teacher.transformer
        recipe.settings |= _rates(size) | {"student.schedule": _schedule(grid)}
        return
    channels, side, _ = teacher.shape
    scale = _largest(SCALES, lambda it: _grid(channels, side, it.across), seconds, ranks)
    grid = _grid(channels, side, scale.across)
    recipe.settings |= {"student.size": asdict(scale.size), "student.token": grid.token}
    recipe.settings |= _patches("student", grid) | _rates(scale.size)
    recipe.reasons["student.size"] = "This teacher's weights cannot start the student, so it needs a long budget."


def _largest(scales: Sequence[Scale], grid_of: Callable[[Scale], Grid], seconds: float, ranks: Ranks) -> Scale:
    """It times the networks from the smallest up, so no trial takes long beside the budget."""
    chosen = scales[0]
    for scale in scales[1:]:
        if LEAST_STEPS * _step_seconds(scale.size, grid_of(scale), ranks) > SHARE * seconds:
            break
        chosen = scale
    return chosen


def _step_seconds(size: Size, grid: Grid, ranks: Ranks) -> float:
    network = Transformer(size, grid, classes=1).to(ranks.device)
    data = torch.zeros(BATCH, grid.patches, grid.patch_tokens, grid.token_channels, device=ranks.device)
    labels, times = data.new_zeros(BATCH).long(), data.new_zeros(BATCH, grid.patches)

    def step() -> float:
        with ranks.autocast():
            loss = flow_matching_loss(network, data, data, labels, times)
        loss.backward()
        return loss.item()

    return warm_seconds(step)


def _usual_side(config: Config) -> int:
    """The median of some images' shorter sides."""
    source, sides = open_source(config.data), []
    for position in range(min(len(source), INSPECTED)):
        with suppress(Unreadable):
            sides.append(min(source.image(position).size))
    if not sides:
        raise PipelineError(f"None of the first images in {source.name} can be read. Was the copy finished?")
    return statistics.median_low(sides)


def _grid(channels: int, side: int, across: int) -> Grid:
    """2×2 patches, with the tokens in a row nearest to `across`. An odd side makes one patch."""
    counts = [count for count in range(1, side + 1) if side % count == 0 and (count % 2 == 0 or side % 2)]
    count = min(counts, key=lambda count: abs(math.log(count / across)))
    return Grid(channels, side, count if side % 2 else count // 2, side // count)


def _patches(section: str, grid: Grid) -> dict[str, Any]:
    return {f"{section}.cell": grid.cell, "student.schedule": _schedule(grid)}


def _schedule(grid: Grid) -> tuple[int, ...]:
    return progressive(grid.patches, 5, least=2)


def _rates(size: Size) -> dict[str, float]:
    """Those of the `fashion` preset, at width 64, and lower in proportion for a wider network. A loss has its own."""
    rates = {"teacher": (4e-3, 6e-3), "distill": (1.5e-3, 3e-3)}
    return {
        f"{stage}.{key}": float(f"{rate * min(1, 64 / size.width):.2g}")
        for stage, pair in rates.items()
        for key, rate in zip(("lr", "muon_lr"), pair, strict=True)
    }
