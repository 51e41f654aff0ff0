"""Networks see pixels from −1 to 1; users and metrics see uint8."""

import torch
from torch import Tensor


def from_uint8(images: Tensor) -> Tensor:
    return images.float() / 127.5 - 1


def to_uint8(pixels: Tensor) -> Tensor:
    return ((pixels.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
