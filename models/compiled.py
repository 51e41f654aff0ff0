"""`torch.compile` for training. Only a layer's parts are compiled, so all layers share the minute that it takes."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

log = logging.getLogger(__name__)

LEAST_VALUES = 2**21
"""Below this many activations, compiling takes longer than it is likely to save."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    _announce()
    return torch.compile(function, dynamic=False)


@cache
def _announce() -> None:
    log.info("Compiling the layers, which takes about a minute the first time.")
