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


def test_a_kernel_moves_as_its_matrix_does_also_from_adams_state():
    torch.manual_seed(0)
    kernel = torch.randn(6, 4, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    matrix = kernel.detach().flatten(1).clone().requires_grad_()
    muon = Muon([kernel, matrix], 0.9, 0.1, torch.float32)
    muon.param_groups[0]["lr"] = 0.1
    muon.state[kernel] = {"exp_avg": torch.ones_like(kernel)}  # in a checkpoint of 0.3, AdamW trained it
    for _ in range(2):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        muon.step()
    torch.testing.assert_close(kernel.flatten(1), matrix)
