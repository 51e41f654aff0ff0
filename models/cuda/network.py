"""The transformer's cached pass, in eight kernels a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..cache import KVCache, Visit
from ..layers import Layer
from ..transformer import Transformer
from .layer_kernels import add_and_modulate, attend, gated


class _Matrices:
    def __init__(self, layer: Layer, dtype: torch.dtype, float8: bool) -> None:
        def cast(weight: Tensor, bias: Tensor, float8: bool):
            if not float8:
                return weight.to(dtype), bias.to(dtype)
            scale = weight.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / 448
            return ((weight / scale).to(torch.float8_e4m3fn), scale), bias.to(dtype)

        self.qkv = cast(layer.qkv.weight, layer.qkv.bias, float8)
        self.attention_out = cast(layer.attention_out.weight, layer.attention_out.bias, False)
        self.mlp_in, self.mlp_out = (cast(*pair, float8) for pair in layer.aligned_mlp())


def _product(x, weight, bias):
    if isinstance(x, Tensor):
        return linear(x, weight, bias)
    return torch._scaled_mm(x[0], weight[0].T, x[1], weight[1].T, bias, out_dtype=bias.dtype, use_fast_accum=True)


class FusedNetwork:
    """Stands in for a `Transformer` in one rollout. Casts and padded copies of its weights live only that long."""

    def __init__(self, network: Transformer, dtype: torch.dtype, float8: bool = False) -> None:
        self.network, self.dtype = network, dtype
        self.inputs = torch.float8_e4m3fn if float8 else dtype
        self.classes, self.modulations = network.classes, network.modulations
        self.layers = [_Matrices(layer, dtype, float8) for layer in network.layers]  # type: ignore[arg-type]

    def __call__(self, blocks: Tensor, patches: Sequence[int], modulations: Sequence[Tensor], visit: Visit) -> Tensor:
        network = self.network
        x, positions = network.enter(blocks, patches)
        branch = gate = None  # each branch is added by the kernel that next reads the sum
        for index, (layer, modulation) in enumerate(zip(self.layers, modulations, strict=True)):
            if index == network.size.depth // 2:
                x, branch, gate = network.halfway(_added(x, branch, gate), positions), None, None
            attention_gate, mlp_gate, scale, mlp_scale, shift, mlp_shift = modulation.chunk(6, dim=-1)
            qkv = _product(add_and_modulate(x, branch, gate, scale, shift, self.inputs), *layer.qkv)
            branch = linear(self._attention(qkv.view(*x.shape[:3], -1), index, visit), *layer.attention_out)
            normed = add_and_modulate(x, branch, attention_gate, mlp_scale, mlp_shift, self.inputs)
            branch, gate = _product(gated(_product(normed, *layer.mlp_in), self.inputs), *layer.mlp_out), mlp_gate
        return network.leave(_added(x, branch, gate))

    def _attention(self, qkv: Tensor, layer: int, visit: Visit) -> Tensor:
        cache, call = visit
        assert isinstance(cache, KVCache)
        out = qkv.new_empty(*qkv.shape[:3], self.network.size.width)
        for index, (block, slot, past) in enumerate(zip(call.blocks, call.slots, call.past, strict=True)):
            attend(
                qkv[:, index],
                self.network.rotary[block.patch],
                cache.read(layer, past) if past else None,
                cache.read(layer, (range(slot, slot + 1),)) if call.kept[index] else None,
                out[:, index],
            )
        return out.flatten(0, 2)


def _added(x: Tensor, branch: Tensor | None, gate: Tensor | None) -> Tensor:
    return x if branch is None or gate is None else torch.addcmul(x, gate, branch.view(x.shape))
