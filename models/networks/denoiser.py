"""A diffusers UNet or DiT behind one call, with its classes and classifier-free guidance."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from ..errors import ModelError

if TYPE_CHECKING:
    from ..text.condition import TextCondition

DIT, UNET = "DiTTransformer2DModel", "UNet2DModel"


class Denoiser(nn.Module):
    text: "TextCondition | None" = None
    filter_side = 3
    """Of the filters in the steps that are fitted to it."""

    def __init__(self, module: Any, null_class: int | None = None, guided_channels: int | None = None) -> None:
        """`null_class` is the row of the class table that means no class. Labels count the other rows.

        diffusers guides every channel, and DiT's original code the first `guided_channels`.
        """
        super().__init__()
        self.module: Any = module
        self.kind, self.null_class, self.guided_channels = type(module).__name__, null_class, guided_channels

    @classmethod
    def without_weights(cls, kind: str, config: dict[str, Any], **options: Any) -> Self:
        """From its `record`."""
        return cls(empty_network(kind, config), **options)

    def record(self) -> dict[str, Any]:
        options = {"null_class": self.null_class, "guided_channels": self.guided_channels}
        return {"kind": self.kind, "config": accepted(self.kind, self.module.config), **options}

    def place(self, device: torch.device, dtype: torch.dtype | None) -> Self:
        """Get ready to sample."""
        return self.to(device=device, dtype=dtype).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor, timestep: float, labels: Tensor, guidance: float = 1.0) -> Tensor:
        """What a scheduler takes as the model's output, in float32 and without any learned variance."""
        rows = self.rows(labels)
        if guidance == 1 or self.null_class is None:
            return self._pass(x, timestep, rows)
        both = torch.cat([rows, torch.full_like(rows, self.null_class)])
        conditional, unconditional = self._pass(torch.cat([x, x]), timestep, both).unflatten(0, (2, -1))
        guided, count = unconditional + guidance * (conditional - unconditional), self.guided_channels or x.shape[1]
        return torch.cat([guided[:, :count], conditional[:, count:]], dim=1)

    def conditions(self, labels: Tensor) -> Tensor:
        """What to pass in place of `labels`, so that they are looked up once for all of a trajectory's calls."""
        return labels

    def passes(self, guidance: float) -> int:
        """Of the network, in one call."""
        return 1 if guidance == 1 else 2

    def feature_blocks(self) -> list[nn.Module]:
        """A transformer's blocks, or a UNet's encoder, which sees every scale and costs a third of a pass."""
        if not hasattr(self.module, "down_blocks"):
            return list(self.module.transformer_blocks)
        return [block for block in [*self.module.down_blocks, self.module.mid_block] if block is not None]

    def activations(self, positions: int) -> int:
        """As `Network.activations`, for one pass over this many positions of a state."""
        config = self.module.config
        if hasattr(self.module, "down_blocks"):
            return positions * config.block_out_channels[0] * 4 * len(self.module.down_blocks[0].resnets)
        tokens = positions // max(config.get("patch_size") or 1, 1 if self.filter_side > 1 else 2) ** 2
        return tokens * getattr(self.module, "inner_dim", 0) * (config.num_layers + config.get("num_single_layers", 0))

    def rows(self, labels: Tensor) -> Tensor:
        return labels if self.null_class is None else labels + (labels >= self.null_class)

    def _pass(self, x: Tensor, timestep: float, rows: Tensor) -> Tensor:
        conditional = self.kind == DIT or self.module.class_embedding is not None
        inputs = x.to(self.module.dtype, memory_format=torch.channels_last)
        output = self.module(inputs, torch.full(x.shape[:1], timestep, device=x.device), rows if conditional else None)
        return output.sample[:, : x.shape[1]].float().contiguous()


def empty_network(kind: str, config: Mapping[str, Any]) -> Any:
    """diffusers' network of that class, without weights."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        return network_class(kind)(**accepted(kind, config)).eval()


def network_class(kind: str) -> Any:
    import diffusers

    found = getattr(diffusers, kind, None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise ModelError(f"This release of diffusers cannot build a {kind}. Upgrade it.")
    return found


def accepted(kind: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `config` that diffusers' class `kind` takes."""
    import diffusers

    names = inspect.signature(getattr(diffusers, kind).__init__).parameters
    return {name: value for name, value in config.items() if name in names}
