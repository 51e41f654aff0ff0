"""A diffusers autoencoder, with its latents scaled as the networks see them."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Autoencoder:
    def __init__(self, module: Any) -> None:
        self.module = module.eval().requires_grad_(False)

    @classmethod
    def load(cls, source: str | Path) -> Self:
        from diffusers import AutoencoderKL

        return cls(AutoencoderKL.from_pretrained(source, use_safetensors=True))

    def save(self, folder: Path) -> None:
        self.module.save_pretrained(folder)

    def to(self, device: str | torch.device, dtype: torch.dtype | None = None) -> Self:
        torch.nn.Module.to(self.module, device=device, dtype=dtype)
        return self

    def latent_shape(self, image_size: int) -> tuple[int, int, int]:
        side = image_size // 2 ** (len(self.module.config.block_out_channels) - 1)
        return self.module.config.latent_channels, side, side

    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels from −1 to 1, to float32 latents."""
        posterior = self.module.encode(pixels.to(self.module.device, self.module.dtype)).latent_dist
        return posterior.mode().float() * self.module.config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        unscaled = latents / self.module.config.scaling_factor
        return self.module.decode(unscaled.to(self.module.device, self.module.dtype)).sample.float()


class AutoencoderFacts(NamedTuple):
    fingerprint: str
    channels: int
    downscale: int


def describe_autoencoder(source: str) -> AutoencoderFacts:
    """Without loading its weights."""
    raise NotImplementedError
