"""A diffusers pipeline's files, read as a teacher."""

from collections.abc import Mapping
from typing import Any

from ..autoencoder import Autoencoder, facts_of, find_autoencoder
from ..component import Component, settings
from ..errors import ModelError
from ..labels import numbered
from ..repository import Repository
from ..weights import fingerprint
from .facts import TeacherFacts, decoded_shape
from .whole_image import DiTTeacher, UNetTeacher, WholeImageTeacher

INDEX = "model_index.json"

_DIT = "DiTTransformer2DModel"
_UNET = "UNet2DModel"
_BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")


class StoredPipeline:
    """Only JSON is read on construction, so a pipeline that cannot teach is refused before its weights download."""

    def __init__(self, repository: Repository, source: str, options: Mapping[str, Any]) -> None:
        self.source, self.options = source, dict(options)
        self.index = repository.json(INDEX)
        self.network, self.kind = _network(repository)
        part = next((part for part in ("vae", "vqvae") if part in self.index), None)
        self.autoencoder = find_autoencoder(repository, f"{part}/") if part else None
        self.scheduler = _scheduler(repository, latent=part is not None)
        self.shape = self._shape()
        self._check_options()

    def facts(self) -> TeacherFacts:
        autoencoder = facts_of(self.autoencoder) if self.autoencoder else None
        classes = self._classes()
        content = self.network.fingerprint(), self.scheduler, autoencoder, classes, self.options
        return TeacherFacts(
            fingerprint(*content),
            self.shape,
            decoded_shape(self.shape, autoencoder.downscale if autoencoder else None),
            classes,
            self.source if autoencoder else None,
            takes_guidance=self.kind == _DIT,
        )

    def open(self) -> WholeImageTeacher:
        facts = self.facts()
        autoencoder = Autoencoder.of(self.autoencoder) if self.autoencoder else None
        if self.kind == _UNET:
            return UNetTeacher(self.network.load(_UNET), self.scheduler, autoencoder, facts)
        teacher = DiTTeacher(self.network.load(_DIT), self.scheduler, autoencoder, facts)
        teacher.guided_channels = self.options.get("guided_channels")
        return teacher

    def _shape(self) -> tuple[int, int, int]:
        channels, size = self.network.config.get("in_channels"), self.network.config.get("sample_size")
        sides: set[Any] = set(size) if isinstance(size, list) else {size}
        if not channels or len(sides) != 1 or None in sides:
            raise ModelError(f"{self.network} has sample_size {size}. Its config.json must give one square size.")
        (side,) = sides
        return channels, side, side

    def _classes(self) -> tuple[str, ...]:
        config = self.network.config
        count = config.get("num_embeds_ada_norm", 1000) if self.kind == _DIT else config.get("num_class_embeds")
        names = self.index.get("id2label") or {}
        return tuple(str(names.get(number, number)) for number in numbered(count or 1))

    def _check_options(self) -> None:
        for key, value in self.options.items():
            if (self.kind, key) != (_DIT, "guided_channels"):
                known = "Its one option is guided_channels." if self.kind == _DIT else "It takes none."
                raise ModelError(f"This teacher has no option {key}. {known}")
            if type(value) is not int or not 1 <= value <= self.shape[0]:
                raise ModelError(f"guided_channels is a whole number from 1 to {self.shape[0]}, not {value}.")


def _network(repository: Repository) -> tuple[Component, str]:
    network = Component.find(repository, "transformer/", "unet/", "")  # the oldest pipelines have no subfolders
    if network is None:
        raise ModelError(f"{repository} has no transformer/ or unet/ with a config.json. Copy or download it again.")
    config, kind = network.config, network.kind
    if kind == "Transformer2DModel" and config.get("norm_type") == "ada_norm_zero":
        kind = _DIT  # its name when DiT-XL/2 was published

    if kind not in (_DIT, _UNET) or config.get("class_embed_type"):
        raise ModelError(
            f"{network} is a {kind} that cannot teach as it is. A pipeline needs a {_DIT} or a {_UNET}, with a "
            "table of classes or none. Any other network can teach as a plug-in: see docs/teachers.md."
        )
    return network, kind


def _scheduler(repository: Repository, latent: bool) -> dict[str, Any]:
    name = "scheduler_config.json"
    config = repository.json(name if repository.has(name) else f"scheduler/{name}")
    if config.get("beta_schedule") not in _BETA_SCHEDULES and not config.get("trained_betas"):
        raise ModelError(
            f"DDIM cannot follow the noise schedule of {repository} ({config.get('_class_name')}). "
            "It can teach as a plug-in: see docs/teachers.md."
        )
    # DDIM clips to ±1 unless told otherwise, which would ruin latents. Other schedulers' configs do not tell it.
    return {"clip_sample": not latent, **settings(config)}
