"""A diffusers pipeline's files, or those of a checkpoint of its training, read as a teacher."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..autoencoder import Autoencoder, decoded_shape, facts_of, find_autoencoder, latent_geometry
from ..errors import ModelError
from ..files.component import CONFIG, WEIGHTS, Component
from ..files.repository import LocalRepository, Repository
from ..files.weights import fingerprint
from ..networks.denoiser import DIT, UNET, Denoiser
from .base import TeacherFacts
from .schedulers import choose_solver
from .whole_image import WholeImageTeacher

log = logging.getLogger(__name__)

INDEX = "model_index.json"

_SCHEDULERS = ("scheduler_config.json", "scheduler/scheduler_config.json")
_NETWORKS = ("transformer/", "unet/", "")  # the oldest pipelines have no subfolders
_EMA_NETWORKS = ("transformer_ema/", "unet_ema/")
_EMA_SETTINGS = ("decay", "min_decay", "optimization_step", "update_after_step", "use_ema_warmup", "inv_gamma", "power")
"""What `EMAModel.save_pretrained` adds to a network's config."""
_SWITCHES = ("use_clipped_model_output", "set_alpha_to_one")


class StoredPipeline:
    """Only JSON is read on construction, so a pipeline that cannot teach is refused before its weights download."""

    def __init__(self, network: Component, source: str, options: Mapping[str, Any], scheduler: str | None) -> None:
        self.options, self.kind = dict(options), _kind(network)
        self.shape = _shape(network, self.kind)
        self.network = replace(network, variant=options.get("variant"))
        self._check_options()
        self.pipeline = pipeline = find_pipeline(network)
        self.source = source if pipeline is network.repository else pipeline.name
        self.index = pipeline.json(INDEX) if pipeline.has(INDEX) else {}
        listed = [part for part, kind in self.index.items() if kind != [None, None]]
        parts = listed or [part for part in ("vae", "vqvae") if pipeline.has(f"{part}/{CONFIG}")]
        part = next((part for part in ("vae", "vqvae") if part in parts), None)
        self.autoencoder = find_autoencoder(pipeline, f"{part}/") if part else None
        if self.autoencoder and (channels := latent_geometry(self.autoencoder)[0]) != self.shape[0]:
            raise ModelError(
                f"{self.network} makes {self.shape[0]} channels, but {self.autoencoder} decodes {channels}. "
                "Put the autoencoder that it was trained with there."
            )
        saved = pipeline.json(scheduler_file(pipeline))
        switches = {name: options[name] for name in _SWITCHES if name in options}
        where = f"{pipeline} ({saved.get('_class_name')})"
        self.solver = choose_solver(saved, scheduler, part is None, where, **switches)

    def facts(self) -> TeacherFacts:
        autoencoder, classes = facts_of(self.autoencoder) if self.autoencoder else None, self._classes()
        # An option counts by its effect: `variant` through the weights, and a switch only where it changes the states.
        options = {key: value for key, value in self.options.items() if key not in ("variant", *_SWITCHES)}
        content = self.network.fingerprint(), self.solver.config, autoencoder
        return TeacherFacts(
            fingerprint(*content, options, *self.solver.departures()),
            self.shape,
            decoded_shape(self.shape, autoencoder.downscale if autoencoder else None),
            classes,
            self.source if autoencoder else None,
            takes_guidance=self._null_class is not None,
            solver=self.solver,
            weights=self.network.weights(),
            former_fingerprint=fingerprint(*content, classes, options, *self.solver.departures()),
        )

    def open(self) -> WholeImageTeacher:
        facts, weights = self.facts(), self.network.weights().name
        if not self.network.repository.has(INDEX) or weights != WEIGHTS:
            _say_once(f"{self.network}/{weights}", f"{self.pipeline}/{scheduler_file(self.pipeline)}")
        autoencoder = Autoencoder.of(self.autoencoder) if self.autoencoder else None
        denoiser = Denoiser(self.network.load(self.kind), self._null_class, self.options.get("guided_channels"))
        return WholeImageTeacher(denoiser, self.solver, autoencoder, facts)

    @property
    def _rows(self) -> int:
        """Of the class table. A DiT's has one more than its classes."""
        config = self.network.config
        return config.get("num_embeds_ada_norm", 1000) + 1 if self.kind == DIT else config.get("num_class_embeds") or 0

    @property
    def _null_class(self) -> int | None:
        return self._rows - 1 if self.kind == DIT else self.options.get("null_class")

    def _classes(self) -> tuple[str, ...]:
        names, rows = self.index.get("id2label") or {}, [row for row in range(self._rows) if row != self._null_class]
        return tuple(str(names.get(str(row), label)) for label, row in enumerate(rows or [0]))

    def _check_options(self) -> None:
        ranges = {"guided_channels": range(1, self.shape[0] + 1)} if self.kind == DIT else {}
        ranges |= {"null_class": range(self._rows)} if self.kind == UNET and self._rows > 1 else {}
        known = ["variant", *_SWITCHES, *ranges]
        for key, value in self.options.items():
            if key not in known:
                raise ModelError(f"This teacher has no option {key}. It takes {', '.join(known)}.")
            if key in _SWITCHES and type(value) is not bool:
                raise ModelError(f"{key} is true or false, not {value}.")
            if key in ranges and (type(value) is not int or value not in ranges[key]):
                raise ModelError(f"{key} is a whole number from {ranges[key][0]} to {ranges[key][-1]}, not {value}.")


@cache
def _say_once(weights: str, scheduler: str) -> None:
    log.info("The teacher's weights are %s, and its scheduler is %s", weights, scheduler)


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


def find_pipeline(network: Component) -> Repository:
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


def scheduler_file(pipeline: Repository) -> str:
    return next(filter(pipeline.has, _SCHEDULERS), _SCHEDULERS[-1])


def _not_about_ema_settings(record: logging.LogRecord) -> bool:
    """diffusers tells the user to verify a config that has them, though it wrote them itself."""
    return "'optimization_step'" not in record.getMessage()


def _kind(network: Component) -> str:
    config, kind = network.config, network.kind
    if kind == "Transformer2DModel" and config.get("norm_type") == "ada_norm_zero":
        kind = DIT  # its name when DiT-XL/2 was published

    if kind not in (DIT, UNET) or config.get("class_embed_type"):
        raise ModelError(
            f"{network} is a {kind} that cannot teach as it is. Name a whole text-to-image pipeline, or one with a "
            f"{DIT} or a {UNET} that has a table of classes or none. Any other network can teach as a plug-in: see "
            "docs/teachers.md."
        )
    return kind


def _shape(network: Component, kind: str) -> tuple[int, int, int]:
    config = network.config
    channels, size = config.get("in_channels"), config.get("sample_size")
    sides: Any = size if isinstance(size, list) else [size, size]
    if not channels or [type(side) for side in sides] != [int, int] or (kind == DIT and sides[0] != sides[1]):
        wanted = "one side" if kind == DIT else "a side, or the height and the width"
        raise ModelError(f"{network} has sample_size {size}. Its config.json must give {wanted}.")
    if (config.get("out_channels") or channels) < channels:
        raise ModelError(
            f"{network} has in_channels {channels} but out_channels {config['out_channels']}, so it needs an input "
            "besides noise. It can teach as a plug-in: see docs/teachers.md."
        )
    if kind == DIT:
        multiple = config.get("patch_size") or 2
        cause = f"patch_size {multiple}"
    else:
        levels = len(config.get("down_block_types") or range(4))
        multiple, cause = 2 ** (levels - 1), f"{levels} levels"
    if side := next((side for side in sides if side % multiple), None):
        raise ModelError(
            f"{network} cannot run at its sample_size {size}: with {cause}, a side must be a multiple of {multiple}. "
            f"Set sample_size in its config.json to the size that it was trained at, such as {side + -side % multiple}."
        )
    return channels, sides[0], sides[1]
