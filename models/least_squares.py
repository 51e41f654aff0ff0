"""Ridge regression from sums over batches, which is how fitted steps get their weights."""

import torch
from torch import Tensor


def moments(columns: Tensor) -> Tensor:
    """The products of all pairs of columns, the last axis, summed over the other axes in float64."""
    rows = columns.flatten(0, -2).double()
    return rows.T @ rows


def ridge(gram: Tensor, products: Tensor, share: float) -> Tensor:
    """The weights of inputs with these moments, and these `products` with the targets.

    The penalty is a `share` of each input's own energy. Successive states are nearly equal, so it cannot be 0.
    """
    return torch.linalg.solve(gram + (share * gram.diag() + 1e-12).diag(), products).float()
