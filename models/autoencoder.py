"""A diffusers autoencoder, with its latents scaled as the networks see them."""

import json
import os
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from torch.utils.checkpoint import checkpoint

from .errors import ModelError
from .fast.cuda import TILE
from .fast.hardware import can_fuse
from .fast.self_checks import trusted
from .files.component import CONFIG, WEIGHTS, Component, settings
from .files.repository import Repository, Source, open_repository
from .files.weights import HOST, Placement
from .portable.cpu_layers import use_cpu_norms
from .portable.eight_bits import calibrate

VIDEO = "AutoencoderKLQwenImage"
"""It takes an image as a video of one frame."""
PATCH = "latent_patch"
"""Our own setting: latents are stacked in patches of this side, and scaled by the autoencoder's batch norm."""
_LEVELS = {
    "AutoencoderKL": "block_out_channels",
    "AutoencoderKLFlux2": "block_out_channels",
    VIDEO: "dim_mult",
    "AsymmetricAutoencoderKL": "down_block_out_channels",
    "AutoencoderDC": "encoder_block_out_channels",
    "AutoencoderTiny": "encoder_block_out_channels",
    "VQModel": "block_out_channels",
}
"""diffusers' deterministic image autoencoders, each with the setting that lists its resolutions."""

BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**21}
"""Pixels that pass through at once: 1 or 32 images of 256×256, which need about 0.25 GB each."""
GRADIENT_PIXELS = 2**18
"""With gradients an image needs about ten times as much."""
CALIBRATED_IMAGES, CALIBRATED_SIDE = 8, 256


class AutoencoderFacts(NamedTuple):
    fingerprint: str
    channels: int
    downscale: int


class Autoencoder:
    source: str | None = None
    """What it was loaded from."""

    def __init__(self, module: Any, patch: int = 1) -> None:
        self.module, self.patch = module.eval().requires_grad_(False), patch
        self._of_video = type(module).__name__ == VIDEO
        # `save` writes these, so a run in bfloat16 costs the saved model no precision.
        self._config = settings(dict(module.config))
        self._weights: Mapping[str, Tensor] = module.state_dict()
        self._shift, self._scale = self.normalisation()

    @classmethod
    def load(cls, source: Source) -> Self:
        """From a folder or hub name: of the autoencoder itself, of a pipeline or of a MODEL."""
        autoencoder = cls.of(autoencoder_component(source))
        autoencoder.source = os.fspath(source)
        return autoencoder

    @classmethod
    def of(cls, component: Component, placement: Placement = HOST) -> Self:
        if placement.dtype == torch.float16:  # `to` decides whether it can run in that
            placement = placement.in_float32()
        autoencoder = cls(component.load(placement), component.config.get(PATCH, 1))
        # diffusers adds settings and renames old tensors. As they were, a saved copy keeps its fingerprint.
        autoencoder._config, autoencoder._weights = component.config, dict(component.tensors())
        with torch.no_grad():
            if not autoencoder.decode(torch.zeros(1, latent_geometry(component)[0], 4, 4)).isfinite().all():
                raise ModelError(f"{component} decodes to values that are not finite. Put a sound autoencoder there.")
        return autoencoder

    def save(self, folder: Path, dtype: torch.dtype | None = None, **notes: Any) -> None:
        """By default as it was stored."""
        folder.mkdir(parents=True, exist_ok=True)
        weights = {name: Placement(HOST.device, dtype or it.dtype).take(it) for name, it in self._weights.items()}
        save_file({name: it.contiguous() for name, it in weights.items()}, folder / WEIGHTS, metadata={"format": "pt"})
        config = {"_class_name": type(self.module).__name__, **self._config, **notes}
        config.pop(PATCH, None)
        (folder / CONFIG).write_text(json.dumps(config, indent=1), encoding="utf-8")

    def to(self, device: str | torch.device, dtype: torch.dtype | None = None) -> Self:
        if dtype == torch.float16 and self.module.config.get("force_upcast"):
            dtype = torch.float32  # its activations overflow float16
        torch.nn.Module.to(self.module, device=device, dtype=dtype)
        if not self._of_video:
            torch.nn.Module.to(self.module, memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
            if torch.device(device).type == "cpu" and dtype == torch.bfloat16:
                use_cpu_norms(self.module)
        self._shift, self._scale = self.normalisation()
        return self

    @property
    def downscale(self) -> int:
        return geometry(type(self.module).__name__, self.module.config)[1] * self.patch

    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels from −1 to 1, to float32 latents: the posterior's mean, where there is a posterior."""

        def run(batch: Tensor) -> Tensor:
            if self._of_video:
                return copy(self.module).encode(batch.unsqueeze(2)).latent_dist.mode().squeeze(2)
            code = self.module.encode(batch, return_dict=False)[0]
            return code if isinstance(code, Tensor) else code.mode()

        latents = self._in_batches(run, pixels, pixels.shape[-2:].numel())
        return ((pixel_unshuffle(latents, self.patch) if self.patch > 1 else latents) - self._shift) * self._scale

    def decode(self, latents: Tensor) -> Tensor:
        unscaled = latents.to(self.module.device) / self._scale + self._shift
        if self.patch > 1:
            unscaled = pixel_shuffle(unscaled, self.patch)
        return self._in_batches(self._decode, unscaled, latents.shape[-2:].numel() * self.downscale**2)

    def input_ranges(self, latents: Tensor) -> dict[str, Tensor]:
        """For decoding in 8 bits. Of large images, the middle serves."""
        side = max(1, CALIBRATED_SIDE // self.downscale)
        top, left = (max(0, length - side) // 2 for length in latents.shape[2:])
        middles = latents[:CALIBRATED_IMAGES, :, top : top + side, left : left + side]
        return calibrate(self.module, lambda: self.decode(middles))

    def _decode(self, latents: Tensor) -> Tensor:
        if self._of_video:  # it keeps its frames in attributes, and a server decodes on several threads
            return copy(self.module).decode(latents.unsqueeze(2)).sample.squeeze(2)
        if can_fuse(latents.device) and not latents.requires_grad and _can_be_fused(self.module):
            corner = latents[:1, :, :32, :32].contiguous(memory_format=torch.channels_last)
            fused = partial(_decode_fused, self.module)
            case = self.module.config.block_out_channels[-1], corner.shape, corner.dtype, corner.device
            with torch.cuda.device_of(latents):
                if trusted("the fused decoder", case, lambda: fused(corner), lambda: self.module.decode(corner).sample):
                    return fused(latents)
        return self.module.decode(latents).sample

    def _in_batches(self, run: Callable[[Tensor], Tensor], inputs: Tensor, pixels: int) -> Tensor:
        device, dtype = self.module.device, self.module.dtype
        size = images_at_once(pixels, device.type, inputs.requires_grad)
        batches = [inputs] if torch.compiler.is_exporting() else inputs.split(size)  # a graph has no loop
        if inputs.requires_grad and torch.is_grad_enabled() and len(batches) > 1:
            run = partial(checkpoint, run, use_reentrant=False)  # the backward pass then holds one batch at a time
        outputs = [run(batch.to(device, dtype, memory_format=torch.channels_last)).float() for batch in batches]
        return torch.cat(outputs).contiguous()

    def normalisation(self) -> tuple[Tensor, Tensor]:
        """Shift and scale, by channel. They stay on the device: a copy would wait for the sampler to end."""
        config = self.module.config
        shift = torch.tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0)
        scale = (config.get("scaling_factor") or 1.0) / torch.tensor(config.get("latents_std") or 1.0)
        if self.patch > 1:
            shift = self.module.bn.running_mean.float()
            scale = (self.module.bn.running_var.float() + config.batch_norm_eps).rsqrt()
        return shift.view(-1, 1, 1).to(self.module.device), scale.view(-1, 1, 1).to(self.module.device)


def _can_be_fused(module: Any) -> bool:
    """KL-16 can, and Stable Diffusion's autoencoders can."""
    config = module.config
    return (
        type(module).__name__ == "AutoencoderKL"
        and config.act_fn in ("silu", "swish")
        and set(config.up_block_types) == {"UpDecoderBlock2D"}
        and all(n.bit_count() == 1 and n <= TILE for n in (*config.block_out_channels, config.norm_num_groups))
        and not module.use_tiling
    )


def _decode_fused(module: Any, latents: Tensor) -> Tensor:
    from .fast.cuda.fused_decoder import decode  # it imports Triton

    return decode(module, latents)


def images_at_once(pixels: int, device: str, gradient: bool) -> int:
    most = BATCH_PIXELS.get(device, BATCH_PIXELS["cpu"])
    return max(1, (min(most, GRADIENT_PIXELS) if gradient else most) // pixels)


def facts_of(component: Component) -> AutoencoderFacts:
    sizes = latent_geometry(component)
    return AutoencoderFacts(component.fingerprint(), *sizes)


def latent_geometry(component: Component) -> tuple[int, int]:
    """From its config alone, so no weights are downloaded."""
    try:
        return geometry(component.kind, component.config)
    except (KeyError, TypeError) as error:
        raise ModelError(f"The {CONFIG} of {component} is damaged ({error}). Copy or download it again.") from error


def find_autoencoder(repository: Repository, *prefixes: str, default_scale: bool = False) -> Component:
    """A `VQModel` that gives no `scaling_factor` has 1, or with `default_scale` diffusers' later 0.18215."""
    component = Component.find(repository, *prefixes)
    if component is None:
        raise ModelError(f"{repository} holds no autoencoder: it has no {prefixes[0]}{CONFIG}. Check that it is whole.")
    if component.kind not in _LEVELS:
        raise ModelError(
            f"{component} is not an image autoencoder: its class is {component.kind}. Use one of {', '.join(_LEVELS)}."
        )
    if component.kind == "VQModel" and not default_scale:
        return replace(component, config={"scaling_factor": 1.0} | component.config)
    return component


def as_pipelines_use_it(component: Component) -> Component:
    """FLUX.2's pipelines stack and scale its latents. A patch-wise model takes them as they are."""
    if component.kind != "AutoencoderKLFlux2":
        return component
    return replace(component, config=component.config | {PATCH: 2})


def autoencoder_component(source: Source) -> Component:
    if isinstance(source, str) and source.count("/") == 2 and not Path(source).expanduser().exists():
        source = source.removesuffix("/vae")  # owner/pipeline/vae
    return find_autoencoder(open_repository(source), "", "vae/", "vqvae/", "autoencoder/")


def geometry(kind: str, config: Mapping[str, Any]) -> tuple[int, int]:
    """Latent channels, and pixels to a latent position."""
    channels = config.get("vq_embed_dim") or config.get("z_dim") or config["latent_channels"]
    patch = config.get(PATCH, 1)
    return channels * patch**2, patch * 2 ** (len(config[_LEVELS[kind]]) - 1)


def decoded_shape(shape: tuple[int, int, int], downscale: int | None) -> tuple[int, int, int]:
    """The images' shape. `downscale` is the autoencoder's, if there is one."""
    return shape if downscale is None else (3, shape[1] * downscale, shape[2] * downscale)


def from_uint8(images: Tensor) -> Tensor:
    return images.float() / 127.5 - 1


def to_uint8(pixels: Tensor) -> Tensor:
    return ((pixels.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
