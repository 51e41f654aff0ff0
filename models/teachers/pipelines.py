"""A diffusers pipeline's files, or those of a checkpoint of its training, read as a teacher."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..autoencoder import Autoencoder, facts_of, find_autoencoder
from ..errors import ModelError
from ..files.component import CONFIG, WEIGHTS, Component, settings
from ..files.weights import fingerprint
from ..labels import numbered
from .ddim import DDIM
from .facts import TeacherFacts, decoded_shape
from .layouts import INDEX, find_pipeline, scheduler_file
from .whole_image import DiTTeacher, UNetTeacher, WholeImageTeacher

log = logging.getLogger(__name__)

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
        self.pipeline = pipeline = find_pipeline(network)
        self.source = source if pipeline is network.repository else pipeline.name
        self.index = pipeline.json(INDEX) if pipeline.has(INDEX) else {}
        parts = self.index or [part for part in ("vae", "vqvae") if pipeline.has(f"{part}/{CONFIG}")]
        part = next((part for part in ("vae", "vqvae") if part in parts), None)
        self.autoencoder = find_autoencoder(pipeline, f"{part}/") if part else None
        scheduler = pipeline.json(scheduler_file(pipeline))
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
            scheduler = f"{self.pipeline}/{scheduler_file(self.pipeline)}"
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
