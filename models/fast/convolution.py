"""Rewrites of frozen convolutional networks that leave their results as they are."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fold_batch_norms(network: nn.Module) -> None:
    """Into the convolutions before them, in a network of `transformers` that is in evaluation mode."""
    for layer in list(network.modules()):
        convolution, norm = getattr(layer, "convolution", None), getattr(layer, "normalization", None)
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            layer.convolution, layer.normalization = fuse_conv_bn_eval(convolution, norm), nn.Identity()


class SpaceToDepth(nn.Module):
    """A convolution of stride 2, as one of stride 1 on four times the channels.

    On a CPU, the gradient of an image's three channels would leave most of every vector idle.
    """

    def __init__(self, strided: nn.Conv2d) -> None:
        super().__init__()
        self.strided = strided

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.requires_grad):
            return self.strided(x)
        weight, margin = self.strided.weight, int(self.strided.padding[0])
        rows, columns = ((side + 2 * margin - weight.shape[-1]) // 2 + 1 for side in x.shape[2:])
        reach = -(-weight.shape[-1] // 2)
        x = _blocks(x, margin, rows + reach - 1, columns + reach - 1)
        return conv2d(x, _blocks(weight, 0, reach, reach), self.strided.bias)


def _blocks(x: Tensor, margin: int, rows: int, columns: int) -> Tensor:
    """Padded by `margin` in front, and cut into that many blocks of 2 × 2, each of which becomes one position."""
    x = pad(x, (margin, 2 * columns - margin - x.shape[3], margin, 2 * rows - margin - x.shape[2]))
    cut = x.movedim(1, 3).reshape(len(x), rows, 2, columns, -1).transpose(2, 3)
    return cut.flatten(3).movedim(3, 1).contiguous(memory_format=torch.channels_last)
