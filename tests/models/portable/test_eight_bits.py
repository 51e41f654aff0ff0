import copy

import pytest
import torch
from diffusers.models.upsampling import Upsample2D
from torch import nn

from xyzflow.models.portable.eight_bits import calibrate, use_8_bits
from xyzflow.models.portable.rounded_layers import why_not_8_bits

from .. import small_models as small

pytestmark = pytest.mark.skipif(bool(why_not_8_bits(torch.device("cpu"))), reason="needs 8-bit instructions")


def relative_error(found, expected):
    return float((found.float() - expected).square().mean() / expected.square().mean())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "layer",
    [nn.Linear(32, 48), nn.Conv2d(32, 48, 3, padding=1), nn.Conv2d(32, 48, 3, 2, (0, 2), 2, bias=False)],
    ids=["linear", "padded", "strided"],
)
@torch.no_grad()
def test_a_layer_in_int8_is_near_its_float_self_though_channels_differ_in_range(layer, dtype):
    torch.manual_seed(0)
    x = nn.functional.silu(torch.randn(3, 9, 10, 32)) * torch.logspace(-1, 1, 32)
    extremes = torch.stack(x.flatten(0, 2).aminmax(dim=0))
    x = x if isinstance(layer, nn.Linear) else x.movedim(-1, 1)
    rounded = nn.Sequential(copy.deepcopy(layer)).to(dtype)
    use_8_bits(rounded, {"0": extremes})
    found = rounded(x.to(dtype))
    assert found.dtype == dtype and 1e-6 < relative_error(found, layer(x)) < 5e-4


def test_the_residual_stream_stays_in_floats_and_so_does_training_whose_weights_the_8_bits_then_follow():
    network = small.unet(block_out_channels=(32, 64)).requires_grad_(False)
    x, exact = torch.randn(4, 3, 8, 8, generator=torch.manual_seed(0)), copy.deepcopy(network)
    ranges = calibrate(network, lambda: network(x, 500))
    assert ranges and not [name for name in ranges if any(it in name for it in ("shortcut", "time", "conv_"))]
    use_8_bits(network, ranges)
    for _ in range(2):
        assert 1e-7 < relative_error(network(x, 500).sample, exact(x, 500).sample) < 2e-3
        for each in network, exact:
            each.get_submodule(next(iter(ranges))).weight.data *= -1
    assert torch.equal(network(x.requires_grad_(), 500).sample, exact(x, 500).sample)


@pytest.mark.parametrize("size", [None, (10, 14), (9, 13)])
@torch.no_grad()
def test_an_upsampler_in_int8_is_near_that_of_diffusers_at_any_output_size(size):
    torch.manual_seed(0)
    exact, x = nn.Sequential(Upsample2D(32, use_conv=True)), torch.randn(2, 32, 5, 7)
    rounded = copy.deepcopy(exact)
    use_8_bits(rounded, {"0.conv": torch.stack(x.movedim(1, -1).flatten(0, 2).aminmax(dim=0))})
    assert type(rounded[0]) is not Upsample2D
    assert 1e-6 < relative_error(rounded[0](x, size), exact[0](x, size)) < 5e-4
