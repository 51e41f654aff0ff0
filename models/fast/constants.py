"""Small tensors that every training step needs. A copy from the host waits for the device, so each is made once."""

from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=256)
def constant(values: tuple[object, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Callers share the result, so they must not change it."""
    with torch.inference_mode(False):  # it may be used for training later
        return torch.tensor(values, dtype=dtype, device=device)
