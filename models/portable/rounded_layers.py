"""Linear layers and convolutions that run in 8 bits: int8 through oneDNN on a CPU, float8 through torchao on a GPU.

Their inputs are rounded, but their outputs are not, so the residual stream stays in 16 or 32 bits. The layers keep
their float weights, for training, saving and any device without 8 bits.
"""

import importlib.util
import platform
import warnings
import weakref
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, pad

_prepared: weakref.WeakKeyDictionary[nn.Module, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def why_not_8_bits(device: torch.device) -> str | None:
    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9):
            return "this GPU has no float8, which came with NVIDIA's Ada"
        return None if importlib.util.find_spec("torchao") else "float8 needs `pip install torchao`"
    x86 = device.type == "cpu" and platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()
    return None if x86 and torch.cpu._is_vnni_supported() else "this processor has no 8-bit instructions (AVX-512 VNNI)"


class Int8Kernel:
    """A linear layer or a convolution, with one scale for each output channel."""

    def __init__(self, weight: Tensor, bias: Tensor | None, extremes: Tensor, convolution: tuple[Any, ...] = ()):
        """`convolution` has its stride, padding and dilation."""
        weight, (low, high) = weight.detach().float(), extremes
        channels = (-1, *[1] * (weight.ndim - 2))
        # SmoothQuant (Xiao et al., 2023): a channel with large inputs hands half of that range to its weights.
        largest = weight.abs().transpose(0, 1).flatten(1).amax(1).clamp_min(1e-8)
        smoothing = (torch.maximum(high, -low).clamp_min(1e-5) / largest).sqrt()
        least, most = (low / smoothing).min().clamp_max(0), (high / smoothing).max().clamp_min(1e-8)
        steps = (smoothing * (most - least) / 255).view(channels)
        self.zero = round(float(-255 * least / (most - least)))
        none = torch.zeros(len(low))
        self.scaling = none, none + 1, 1 / steps.flatten(), none + self.zero  # as a batch norm, which takes one pass

        weight = weight * steps
        self.scales = weight.abs().flatten(1).amax(1).clamp_min(1e-12) / 127
        rounded = (weight / self.scales.view(-1, *[1] * (weight.ndim - 1))).round().to(torch.int8)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        # oneDNN would work out this correction for the inputs' zero in every call.
        self.bias = -self.zero * self.scales * rounded.flatten(1).sum(1)
        if bias is not None:
            self.bias += bias.detach().float()
        self.padding, self.geometry = (0, 0), []
        if convolution:
            stride, self.padding, dilation = convolution
            self.geometry = [list(stride), [0, 0], list(dilation), 1]
            self.packed = torch.ops.onednn.qconv_prepack(rounded, self.scales, 1.0, 0, *self.geometry, None)
        else:
            self.packed = torch.ops.onednn.qlinear_prepack(rounded.contiguous(), None)

    def __call__(self, x: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        weights = 1.0, 0, self.packed, self.scales, self.zeros, self.bias
        output: Any = 1.0, 0, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32, "none", [], ""
        if not self.geometry:
            return torch.ops.onednn.qlinear_pointwise(self._rounded(x), *weights, *output).to(dtype)
        above, beside = self.padding
        padded = pad(self._rounded(x.movedim(1, -1)), (0, 0, beside, beside, above, above), value=self.zero)
        return torch.ops.onednn.qconv_pointwise(padded.movedim(-1, 1), *weights, *self.geometry, *output).to(dtype)

    def _rounded(self, x: Tensor) -> Tensor:
        """`x` has its channels last. oneDNN's cast rounds and saturates."""
        scaled = batch_norm(x.flatten(0, -2).contiguous(), *self.scaling, eps=1e-12)
        return scaled.to_mkldnn(torch.uint8).to_dense().view(x.shape)


class DoublingKernel(Int8Kernel):
    """A 3×3 convolution of an image whose positions are repeated 2×2, in 4/9 of the multiplications.

    Each output sees only 2×2 different inputs, so each of the four places in a block has a 2×2 kernel of its own.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, extremes: Tensor) -> None:
        merged = torch.tensor([[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])  # (place, new tap, old tap)
        with torch.autocast("cpu", enabled=False):
            weights = torch.einsum("ayh,bxw,oihw->aboiyx", merged, merged, weight.detach().float()).flatten(0, 2)
        super().__init__(weights.contiguous(), None if bias is None else bias.repeat(4), extremes, ((1, 1),) * 3)

    def __call__(self, x: Tensor) -> Tensor:
        count, _, height, width = x.shape
        places = super().__call__(x).movedim(1, -1).unflatten(-1, (2, 2, -1))
        blocks = places.new_empty(count, height, 2, width, 2, places.shape[-1])
        for row, column in product(range(2), repeat=2):
            blocks[:, :, row, :, column] = places[:, row : row + height, column : column + width, row, column]
        return blocks.view(count, 2 * height, 2 * width, -1).movedim(-1, 1)


def _float8_kernel(layer: Any, x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """None where it does not give the layer's own output."""
    try:
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, quantize_

        twin = nn.Sequential(nn.Linear(layer.in_features, layer.out_features, device="meta"))
        twin[0].weight, twin[0].bias = nn.Parameter(layer.weight.detach(), requires_grad=False), layer.bias
        quantize_(twin, Float8DynamicActivationFloat8WeightConfig())
        expected = nn.Linear.forward(layer, x).float()
        if (twin(x) - expected).norm() <= 0.15 * expected.norm():
            return twin
        cause = "its results are off"
    except Exception as error:  # each of torchao, torch and the driver has its own
        cause = str(error).partition("\n")[0]
    warnings.warn(f"A layer runs in floats, since float8 failed: {cause}", stacklevel=1)
    return None


def kernel_of(layer: Any, x: Tensor, doubling: bool = False) -> Callable[[Tensor], Tensor] | None:
    """It is made anew when the weights move or change, as they do in training and when a LoRA is fused."""
    if not hasattr(layer, "input_range"):  # a LoRA's wrapper, or its adapters, which PEFT makes of the layer's class
        return None
    weight = layer.weight
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return None
    sample = float(weight.detach()[:2].float().sum()) if x.is_cpu else None  # PEFT's merge leaves the version alone
    version = weight.data_ptr(), 0 if weight.is_inference() else weight._version, sample, doubling
    if _prepared.get(layer, (None,))[0] != version:
        kernel: Callable[[Tensor], Tensor] | None = None
        convolution = (layer.stride, layer.padding, layer.dilation) if isinstance(layer, nn.Conv2d) else ()
        if why_not_8_bits(x.device) is None and x.is_cpu:
            parts = weight, layer.bias, layer.input_range
            kernel = DoublingKernel(*parts) if doubling else Int8Kernel(*parts, convolution)
        elif why_not_8_bits(x.device) is None and not convolution:
            kernel = _float8_kernel(layer, x)
        _prepared[layer] = version, kernel
    return _prepared[layer][1]


class EightBitLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return (kernel_of(self, input) or super().forward)(input)


class EightBitConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return (kernel_of(self, input) or super().forward)(input)
