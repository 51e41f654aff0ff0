import copy

import pytest
import torch
from diffusers.models.attention_processor import Attention
from torch import nn

from xyzflow.models.portable.cpu_layers import use_cpu_layers


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("positions", [(4, 6), (8, 12), (32, 32), (24,), (96,), (1024,)])
@torch.no_grad()
def test_a_group_norm_gives_what_that_of_pytorch_does_though_the_mean_is_far_from_0(positions, dtype, tolerance):
    torch.manual_seed(0)
    exact, x = nn.GroupNorm(4, 16), (5 + torch.randn(3, *positions, 16)).to(dtype).movedim(-1, 1)
    exact.weight.uniform_(0.5, 1)
    exact.bias.normal_()
    fast = copy.deepcopy(exact).to(dtype)
    use_cpu_layers(fast)
    torch.testing.assert_close(fast(x).float(), exact(x.float().contiguous()), atol=tolerance, rtol=tolerance)


@torch.no_grad()
def test_a_wide_head_attends_as_in_diffusers():
    torch.manual_seed(0)
    exact = Attention(128, heads=1, dim_head=128, norm_num_groups=8, residual_connection=True, upcast_softmax=True)
    fast, x = copy.deepcopy(exact), torch.randn(2, 4, 4, 128).movedim(-1, 1)
    use_cpu_layers(fast)
    assert type(fast.processor) is not type(exact.processor)
    torch.testing.assert_close(fast(x), exact(x), atol=1e-5, rtol=1e-5)
