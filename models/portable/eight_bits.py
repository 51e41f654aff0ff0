"""Chooses which of a network's layers run in 8 bits, and measures the ranges of their inputs."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .cpu_layers import use_cpu_layers
from .rounded_layers import EightBitConv2d, EightBitLinear

LEAST_CHANNELS = 32


def calibrate(network: nn.Module, run: Callable[[], object], least_work: int = 0) -> dict[str, Tensor]:
    """For each layer that gains from 8 bits, the least and the greatest value of each input channel during `run`.

    The first and the last layer are left out, with all that read the residual stream itself or one row a sample.
    So is one with fewer than `least_work` multiplications a sample.
    """
    ranges: dict[str, Tensor] = {}
    called: dict[str, None] = {}

    def observe(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].ndim <= 2:
            return
        called[name] = None
        if inputs[0][0].numel() * layer.weight[:, 0].numel() >= least_work:
            rows = (inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]).flatten(0, -2)
            low, high = rows.amin(0).float().cpu(), rows.amax(0).float().cpu()
            known = ranges.get(name, (low, high))
            ranges[name] = torch.stack([torch.minimum(low, known[0]), torch.maximum(high, known[1])])

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(observe, name)))
        run()
    inner = list(called)[1:-1]
    return {name: ranges[name] for name in inner if name in ranges and _gains(network.get_submodule(name))}


def _gains(layer: Any) -> bool:
    if isinstance(layer, nn.Conv2d) and (layer.groups > 1 or layer.kernel_size == (1, 1)):  # a shortcut is 1×1
        return False
    plain = type(layer) in (nn.Linear, nn.Conv2d) and getattr(layer, "padding_mode", "zeros") == "zeros"
    return plain and min(layer.weight.shape[:2]) >= LEAST_CHANNELS


def use_8_bits(network: nn.Module, ranges: Mapping[str, Tensor]) -> None:
    """From now on these layers run in 8 bits, wherever they need no gradient and the device has them."""
    for name, extremes in ranges.items():
        layer: Any = network.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)  # under a LoRA
        layer.__class__ = EightBitConv2d if isinstance(layer, nn.Conv2d) else EightBitLinear
        layer.input_range = extremes
    if ranges:
        use_cpu_layers(network)
    if ranges and any(type(module).__module__.startswith("diffusers.") for module in network.modules()):
        from .blocks import use_fast_blocks  # it imports diffusers

        use_fast_blocks(network)


def ranges_in(network: nn.Module) -> dict[str, Tensor]:
    """Those that `use_8_bits` was given."""
    return {name: vars(layer)["input_range"] for name, layer in network.named_modules() if "input_range" in vars(layer)}
