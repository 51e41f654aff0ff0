"""linear.c as a differentiable function. Activations are (unit, channel, LANES tokens), in float32."""

from enum import IntEnum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from .library import LANES, TILE, Arguments, address, aligned, empty, fields


class Before(IntEnum):
    """What happens to the input ahead of the matmul."""

    PLAIN = 0
    NORM = 1  # an RMS norm, times 1 + scale, plus shift
    GELU = 2  # GELU of the first half of the channels, times the second half


class Matrix:
    """A linear layer's weights in the matmuls' dtype. It is good until they change."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        self.parameters, (self.outputs, self.inputs) = (layer.weight, layer.bias), layer.weight.shape
        self.weight, self.bias = _in_words(layer.weight.detach().to(dtype)), layer.bias.detach().float().contiguous()

    @cached_property
    def transposed(self) -> Tensor:
        return _in_words(self.weight[:, : self.inputs].T)


def linear(
    dtype: torch.dtype,
    x: Tensor,
    matrix: Matrix | None,
    before: Before = Before.PLAIN,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + gate · matrix(before(x)).

    `scale` and `shift`, or else `gate`, have a row for each run of units, and `residual` repeats until it fits.
    """
    if not torch.is_grad_enabled():
        return _forward(dtype, matrix, before, x, scale, shift, gate, residual, keep=False)[0]
    parameters = matrix.parameters if matrix else (None, None)
    return _Linear.apply(dtype, matrix, before, x, scale, shift, gate, residual, *parameters)


class _Arguments(Arguments):
    _fields_ = fields(
        "units inputs outputs before x weight bias scale shift gate group stride residual period branch y "
        "dy dx dscale dshift dgate dweight dbias left right"
    )

    def __init__(
        self,
        matrix: Matrix | None,
        before: Before,
        x: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        gate: Tensor | None,
    ) -> None:
        self.units, channels, _ = x.shape
        self.inputs, self.outputs = (matrix.inputs, matrix.outputs) if matrix else (channels, channels)
        self.before, self.x = before, x.data_ptr()
        if (rows := gate if scale is None else scale) is not None:
            self.scale, self.shift, self.gate = address(scale), address(shift), address(gate)
            self.group, self.stride = self.units // rows.shape[0], rows.stride(0)


def _forward(
    dtype: torch.dtype,
    matrix: Matrix | None,
    before: Before,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and with `keep` the matmul's own."""
    op = _Arguments(matrix, before, x, scale, shift, gate)
    y = empty(op.units, op.outputs, LANES)
    branch = torch.empty_like(y) if keep else y
    op.y, op.branch = y.data_ptr(), branch.data_ptr()
    if matrix:
        op.weight, op.bias = matrix.weight.data_ptr(), matrix.bias.data_ptr()
    if residual is not None:
        op.residual, op.period = residual.data_ptr(), residual.shape[0]
    op.run("linear_forward", dtype, (TILE + 1) * (op.inputs + 1))
    return y, branch


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, matrix: Matrix | None, before: Before, *tensors: Any) -> Tensor:
        x, scale, shift, gate, residual, weight, _ = tensors
        y, branch = _forward(dtype, matrix, before, x, scale, shift, gate, residual, keep=gate is not None)
        ctx.settings = dtype, matrix, before, 0 if residual is None else residual.shape[0]
        # The weight only so that autograd notices if it changes before the backward pass.
        ctx.save_for_backward(x, scale, shift, gate, None if gate is None else branch, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (dtype, matrix, before, period), (x, scale, shift, gate, branch, _) = ctx.settings, ctx.saved_tensors
        op, dy, dx = _Arguments(matrix, before, x, scale, shift, gate), aligned(dy), torch.empty_like(x)
        units, inputs, outputs = op.units, op.inputs, op.outputs
        by_unit = [None if rows is None else empty(units, rows.shape[1]) for rows in (scale, shift, gate)]
        op.dy, op.dx, op.branch = dy.data_ptr(), dx.data_ptr(), address(branch)
        op.dscale, op.dshift, op.dgate = map(address, by_unit)
        padded, dweight, dbias = _rounded_up(inputs, TILE * LANES), None, None
        if matrix:
            op.weight = matrix.transposed.data_ptr()
        if any(ctx.needs_input_grad[-2:]):
            words = _rounded_up(units, TILE) * LANES * dtype.itemsize // 4
            dweight, dbias = empty(outputs, padded)[:, :inputs], empty(outputs)
            left, right = empty(outputs, words + LANES), empty(words, padded)
            op.dweight, op.dbias, op.left, op.right = map(address, (dweight, dbias, left, right))
        op.run("linear_backward", dtype, padded + TILE * (inputs + 2 * outputs + 2))
        by_row = [d if d is None or op.group == 1 else d.unflatten(0, (-1, op.group)).sum(1) for d in by_unit]
        dresidual = None if not period else dy if period == units else dy.unflatten(0, (-1, period)).sum(0)
        return None, None, None, dx, *by_row, dresidual, dweight, dbias


def _in_words(weight: Tensor) -> Tensor:
    """Contiguous rows of whole 32-bit words."""
    return (pad(weight, (0, 1)) if weight.shape[1] * weight.itemsize % 4 else weight).contiguous()


def _rounded_up(count: int, size: int) -> int:
    return -(-count // size) * size
