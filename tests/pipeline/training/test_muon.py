import pytest
import torch

from xyzflow.pipeline.training.muon import Muon


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (8, 4, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_takes_the_steps_of_torchs_own(shape, dtype):
    random = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=random)
    ours, theirs = start.clone(), start.flatten(1).clone()
    if ours.ndim == 4:
        ours = ours.contiguous(memory_format=torch.channels_last)
    rule = Muon([ours], momentum=0.9, weight_decay=0.1, dtype=dtype)
    rule.param_groups[0]["lr"] = 0.01
    reference = torch.optim.Muon([theirs], lr=0.01, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        ours.grad = torch.randn(shape, generator=random)
        theirs.grad = ours.grad.flatten(1).clone()
        rule.step()
        reference.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (ours - start).norm()  # torch's iterates in bfloat16
