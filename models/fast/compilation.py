"""`torch.compile` for training. Only a layer's parts are compiled, so all layers share the minute that it takes."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

log = logging.getLogger(__name__)

LEAST_VALUES = 2**21
"""Below this many activations, compiling takes longer than it is likely to save."""

MOST_SHAPES = 2**16
"""In effect no limit. Past torch's own, of 8, a function runs uncompiled, and FlexAttention builds the full matrix."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    _announce()
    fast = torch.compile(function, dynamic=False)

    def call(*arguments: Any, **options: Any) -> Any:
        # For each call: the setting belongs to a thread, and activation checkpointing calls from autograd's.
        with torch._dynamo.config.patch(recompile_limit=MOST_SHAPES, accumulated_recompile_limit=MOST_SHAPES):
            return fast(*arguments, **options)

    return call


@cache
def _announce() -> None:
    log.info("Compiling the layers, which takes about a minute the first time.")
