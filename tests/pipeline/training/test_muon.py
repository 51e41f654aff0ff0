import pytest
import torch

from xyzflow.pipeline.training.muon import Muon


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_takes_the_steps_of_torchs_own(shape):
    random = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=random)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    rule = Muon([ours], momentum=0.9, weight_decay=0.1)
    rule.param_groups[0]["lr"] = 0.01
    reference = torch.optim.Muon([theirs], lr=0.01, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        ours.grad = torch.randn(shape, generator=random)
        theirs.grad = ours.grad.clone()
        rule.step()
        reference.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # torch's iterates in bfloat16
