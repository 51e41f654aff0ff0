import copy

import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D

from xyzflow.models.portable.blocks import use_fast_blocks


@pytest.mark.parametrize(
    ("options", "replaced"),
    [
        ({}, True),
        ({"out_channels": 16}, True),
        ({"temb_channels": None, "time_embedding_norm": "group"}, True),  # an autoencoder's
        ({"time_embedding_norm": "scale_shift"}, False),
        ({"output_scale_factor": 2.0}, False),
        ({"non_linearity": "mish"}, False),
        ({"skip_time_act": True}, False),
        ({"up": True}, False),
        ({"down": True}, False),
    ],
)
@torch.no_grad()
def test_a_resnet_block_gives_what_that_of_diffusers_does_and_leaves_its_inputs_alone(options, replaced):
    torch.manual_seed(0)
    exact = ResnetBlock2D(**{"in_channels": 8, "temb_channels": 4, "groups": 2} | options).eval()
    fast, x, time = copy.deepcopy(exact), torch.randn(2, 8, 4, 6), torch.randn(2, 4)
    use_fast_blocks(fast)
    assert (type(fast) is not ResnetBlock2D) == replaced
    first = fast(x, time)
    assert torch.equal(first, exact(x, time))
