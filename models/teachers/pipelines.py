"""A diffusers pipeline's files, or those of a checkpoint of its training, read as a teacher."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..autoencoder import Autoencoder, facts_of, find_autoencoder
from ..errors import ModelError
from ..files.component import CONFIG, WEIGHTS, Component, settings
from ..files.repository import LocalRepository, Repository
from ..files.weights import fingerprint
from ..labels import numbered
from .base import TeacherFacts, decoded_shape
from .ddim import DDIM
from .whole_image import DiTTeacher, UNetTeacher, WholeImageTeacher

log = logging.getLogger(__name__)

INDEX = "model_index.json"

_SCHEDULERS = ("scheduler_config.json", "scheduler/scheduler_config.json")
_NETWORKS = ("transformer/", "unet/", "")  # the oldest pipelines have no subfolders
_EMA_NETWORKS = ("transformer_ema/", "unet_ema/")
_EMA_SETTINGS = ("decay", "min_decay", "optimization_step", "update_after_step", "use_ema_warmup", "inv_gamma", "power")
"""What `EMAModel.save_pretrained` adds to a network's config."""
_DIT = "DiTTransformer2DModel"
_UNET = "UNet2DModel"
_SWITCHES = ("use_clipped_model_output", "set_alpha_to_one")


class StoredPipeline:
    """Only JSON is read on construction, so a pipeline that cannot teach is refused before its weights download."""

    def __init__(self, network: Component, source: str, options: Mapping[str, Any]) -> None:
        self.options, self.kind = dict(options), _kind(network)
        self.shape = _shape(network, self.kind)
        self._check_options()
        self.network = replace(network, variant=options.get("variant"))
        self.pipeline = pipeline = _find_pipeline(network)
        self.source = source if pipeline is network.repository else pipeline.name
        self.index = pipeline.json(INDEX) if pipeline.has(INDEX) else {}
        parts = self.index or [part for part in ("vae", "vqvae") if pipeline.has(f"{part}/{CONFIG}")]
        part = next((part for part in ("vae", "vqvae") if part in parts), None)
        self.autoencoder = find_autoencoder(pipeline, f"{part}/") if part else None
        scheduler = pipeline.json(_scheduler_file(pipeline))
        # DDIM clips to ±1 unless told otherwise, which would ruin latents. Other schedulers' configs do not tell it.
        config = {"clip_sample": part is None, **settings(scheduler)}
        self.ddim = DDIM(config, **{name: options[name] for name in _SWITCHES if name in options})
        self.ddim.check(f"{pipeline} ({scheduler.get('_class_name')})")

    def facts(self) -> TeacherFacts:
        autoencoder = facts_of(self.autoencoder) if self.autoencoder else None
        if autoencoder and autoencoder.channels != self.shape[0]:
            raise ModelError(
                f"{self.network} makes {self.shape[0]} channels, but {self.autoencoder} decodes "
                f"{autoencoder.channels}. Put the autoencoder that it was trained with there."
            )
        classes = self._classes()
        # An option counts by its effect: `variant` through the weights, and a switch only where it changes the states.
        options = {key: value for key, value in self.options.items() if key not in ("variant", *_SWITCHES)}
        content = self.network.fingerprint(), self.ddim.config, autoencoder
        return TeacherFacts(
            fingerprint(*content, options, *self.ddim.departures()),
            self.shape,
            decoded_shape(self.shape, autoencoder.downscale if autoencoder else None),
            classes,
            self.source if autoencoder else None,
            takes_guidance=self.kind == _DIT,
            ddim=self.ddim,
            former_fingerprint=fingerprint(*content, classes, options, *self.ddim.departures()),
        )

    def open(self) -> WholeImageTeacher:
        facts, weights = self.facts(), self.network.weights().name
        if not self.network.repository.has(INDEX) or weights != WEIGHTS:
            scheduler = f"{self.pipeline}/{_scheduler_file(self.pipeline)}"
            log.info("The teacher's weights are %s/%s, and its scheduler is %s", self.network, weights, scheduler)
        autoencoder = Autoencoder.of(self.autoencoder) if self.autoencoder else None
        if self.kind == _UNET:
            return UNetTeacher(self.network.load(_UNET), self.ddim, autoencoder, facts)
        teacher = DiTTeacher(self.network.load(_DIT), self.ddim, autoencoder, facts)
        teacher.guided_channels = self.options.get("guided_channels")
        return teacher

    def _classes(self) -> tuple[str, ...]:
        config = self.network.config
        count = config.get("num_embeds_ada_norm", 1000) if self.kind == _DIT else config.get("num_class_embeds")
        names = self.index.get("id2label") or {}
        return tuple(str(names.get(number, number)) for number in numbered(count or 1))

    def _check_options(self) -> None:
        known = ["variant", *_SWITCHES] + ["guided_channels"] * (self.kind == _DIT)
        for key, value in self.options.items():
            if key not in known:
                raise ModelError(f"This teacher has no option {key}. It takes {', '.join(known)}.")
            if key in _SWITCHES and type(value) is not bool:
                raise ModelError(f"{key} is true or false, not {value}.")
            if key == "guided_channels" and (type(value) is not int or not 1 <= value <= self.shape[0]):
                raise ModelError(f"guided_channels is a whole number from 1 to {self.shape[0]}, not {value}.")


def find_network(repository: Repository) -> Component | None:
    """A pipeline's network, a checkpoint's (its EMA, if it has one), or the one that `repository` is."""
    if repository.has(INDEX):
        if network := Component.find(repository, *_NETWORKS):
            return network
        raise ModelError(f"{repository} has no transformer/ or unet/ with a config.json. Copy or download it again.")
    if (network := Component.find(repository, *_EMA_NETWORKS, *_NETWORKS)) is None:
        return None
    logging.getLogger("diffusers.configuration_utils").addFilter(_not_about_ema_settings)
    return replace(network, config={key: value for key, value in network.config.items() if key not in _EMA_SETTINGS})


def _find_pipeline(network: Component) -> Repository:
    """The nearest folder with a scheduler, up to the run's: RUN/checkpoint-500/unet_ema has it in RUN."""
    repository = network.repository
    if repository.has(INDEX) or any(map(repository.has, _SCHEDULERS)):
        return repository
    if isinstance(repository, LocalRepository):
        given = Path(os.path.abspath(repository.name))  # noqa: PTH100  (either side of a link may be in the run)
        levels = 1 if network.prefix else 2
        for folder in *given.parents[:levels], *given.resolve().parents[:levels]:
            if any(map((above := LocalRepository(str(folder))).has, _SCHEDULERS)):
                return above
    folder = Path(repository.name if isinstance(repository, LocalRepository) else "LOCAL_COPY")
    raise ModelError(
        f"{network} has no scheduler_config.json beside or above it, so its noise schedule and what it predicts are "
        "unknown. Training scripts save that file only with the whole pipeline. Save it with the settings that you "
        'trained with, such as: diffusers.DDPMScheduler(num_train_timesteps=1000, beta_schedule="linear", '
        f'prediction_type="epsilon").save_pretrained("{folder / "scheduler"}")'
    )


def _scheduler_file(pipeline: Repository) -> str:
    return next(filter(pipeline.has, _SCHEDULERS), _SCHEDULERS[-1])


def _not_about_ema_settings(record: logging.LogRecord) -> bool:
    """diffusers tells the user to verify a config that has them, though it wrote them itself."""
    return "'optimization_step'" not in record.getMessage()


def _kind(network: Component) -> str:
    config, kind = network.config, network.kind
    if kind == "Transformer2DModel" and config.get("norm_type") == "ada_norm_zero":
        kind = _DIT  # its name when DiT-XL/2 was published

    if kind not in (_DIT, _UNET) or config.get("class_embed_type"):
        raise ModelError(
            f"{network} is a {kind} that cannot teach as it is. A pipeline needs a {_DIT} or a {_UNET}, with a "
            "table of classes or none. Any other network can teach as a plug-in: see docs/teachers.md."
        )
    return kind


def _shape(network: Component, kind: str) -> tuple[int, int, int]:
    config = network.config
    channels, size = config.get("in_channels"), config.get("sample_size")
    sides: set[Any] = set(size) if isinstance(size, list) else {size}
    if not channels or len(sides) != 1 or None in sides:
        raise ModelError(f"{network} has sample_size {size}. Its config.json must give one square size.")
    (side,) = sides
    if (config.get("out_channels") or channels) < channels:
        raise ModelError(
            f"{network} has in_channels {channels} but out_channels {config['out_channels']}, so it needs an input "
            "besides noise. It can teach as a plug-in: see docs/teachers.md."
        )
    if kind == _DIT:
        multiple = config.get("patch_size") or 2
        cause = f"patch_size {multiple}"
    else:
        levels = len(config.get("down_block_types") or range(4))
        multiple, cause = 2 ** (levels - 1), f"{levels} levels"
    if side % multiple:
        raise ModelError(
            f"{network} cannot run at its sample_size {side}: with {cause}, the side must be a multiple of {multiple}. "
            f"Set sample_size in its config.json to the size that it was trained at, such as {side + -side % multiple}."
        )
    return channels, side, side
