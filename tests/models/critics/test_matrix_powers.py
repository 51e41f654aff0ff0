import pytest
import torch

from xyzflow.models.critics.matrix_powers import RIDGE, inverse_root, iterated_inverse_root


@pytest.mark.parametrize("way", [inverse_root, iterated_inverse_root])
@pytest.mark.parametrize("largest", [0, 1, 1e4])
def test_the_inverse_root_is_that_of_the_clamped_eigenvalues(way, largest):
    axes, _ = torch.linalg.qr(torch.randn(96, 96, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))
    values = largest * torch.logspace(0, -12, 96, dtype=torch.float64)
    values[-3:] = torch.tensor([0, RIDGE, 1.001 * RIDGE])
    expected = axes * values.clamp_min(RIDGE).rsqrt() @ axes.T
    torch.testing.assert_close(way(axes * values @ axes.T), expected, rtol=0, atol=1e-4 * RIDGE**-0.5)
