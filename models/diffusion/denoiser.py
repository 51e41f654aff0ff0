"""A diffusers network behind one call: `prediction = denoiser(x, t, condition)`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, rms_norm

from ..errors import ModelError
from ..networks.trainable import Trainable
from ..portable.cpu_layers import use_cpu_norms

DIT, UNET = "DiTTransformer2DModel", "UNet2DModel"


class Denoiser(Trainable, ABC):
    packing: Tensor | None = None
    """For a pipeline that packs its latents into tokens, the place of each packed value in (C, H, W)."""
    guidance_name, unguided = "guidance_scale", 1.0
    """The guidance's argument in its pipeline's call, and the value that means none."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module: Any = module
        self.kind = type(module).__name__

    @abstractmethod
    def forward(self, x: Tensor, t: Tensor, condition: Tensor, guidance: float = 1.0) -> Tensor:
        """What a scheduler takes as the model's output, in float32. `t` has a timestep for each sample, or for all."""

    @abstractmethod
    def passes(self, guidance: float) -> int:
        """Of the network, in one call."""

    @abstractmethod
    def summary(self, condition: Tensor) -> Tensor:
        """(N, width): what a discriminator knows of each condition."""

    @property
    def filter_side(self) -> int:
        """Of the steps' filters. An export's scheduler cannot tell the height and width of packed latents."""
        return 3 if self.packing is None else 1

    def bare(self) -> Any:
        """diffusers' network, without PEFT's wrapper. Any adapters lie in its layers."""
        return self.module.get_base_model() if hasattr(self.module, "get_base_model") else self.module

    def add_adapters(self, rank: int) -> None:
        """A LoRA on the linear layers and convolutions. It changes no output yet."""
        from peft import LoraConfig, get_peft_model

        vars(self.module).pop("peft_config", None)
        layers = [name for name, layer in self.module.named_modules() if _takes_lora(layer)]
        self.module = get_peft_model(self.module, LoraConfig(r=rank, lora_alpha=rank, target_modules=layers)).eval()

    def on_same_weights(self) -> Self:
        """Another denoiser, without this one's adapters or 8-bit layers. It takes no memory."""
        named = self.bare().state_dict(keep_vars=True).items()
        weights = {name.replace(".base_layer.", "."): weight for name, weight in named if ".lora_" not in name}
        module = empty_network(self.kind, self.module.config).requires_grad_(False)
        module.load_state_dict(weights, assign=True)
        return deepcopy(self, {id(self.module): module})

    def state_shape(self, height: int, width: int) -> tuple[int, int, int] | None:
        """For images of another size. None if it takes only its own."""
        return None

    def call_options(self) -> dict[str, Any]:
        """The arguments of its pipeline's call that it was set up with, beside the guidance."""
        return {}

    def record(self) -> dict[str, Any]:
        """What `model.json` needs to build it again."""
        return {"kind": self.kind, "config": accepted(self.kind, self.module.config)}

    def place(self, device: torch.device, dtype: torch.dtype | None) -> Self:
        """Get ready to sample."""
        if dtype is not None and dtype.itemsize == 1:
            raise ModelError("A diffusers model runs in 8 bits once it is distilled with student.precision=int8.")
        if device.type == "cpu" and dtype == torch.bfloat16:
            use_cpu_norms(self.module)
        return self.to(device=device, dtype=dtype).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def feature_blocks(self) -> list[nn.Module]:
        """A transformer's blocks, or a UNet's encoder, which sees every scale and costs a third of a pass."""
        if hasattr(self.module, "noise_refiner"):  # the later blocks mix in prompts of any length
            return list(self.module.noise_refiner)
        if not hasattr(self.module, "down_blocks"):
            return list(self.module.transformer_blocks)
        return [block for block in [*self.module.down_blocks, self.module.mid_block] if block is not None]


class ClassDenoiser(Denoiser):
    """A UNet or a DiT, with a table of classes or none."""

    def __init__(
        self, module: Any, classes: int, null_class: int | None = None, guided_channels: int | None = None
    ) -> None:
        super().__init__(module)
        self.classes, self.null_class, self.guided_channels = classes, null_class, guided_channels

    def forward(self, x: Tensor, t: Tensor, condition: Tensor, guidance: float = 1.0) -> Tensor:
        from ..portable.class_pipeline import guided_prediction  # it imports diffusers

        return guided_prediction(self.module, x, t, condition, guidance, self.null_class, self.guided_channels)

    def passes(self, guidance: float) -> int:
        return 1 if guidance == 1 or self.null_class is None else 2

    def summary(self, condition: Tensor) -> Tensor:
        if self.kind != DIT:
            return one_hot(condition, self.classes).float()
        table = self.module.transformer_blocks[0].norm1.emb.class_embedder.embedding_table
        return rms_norm(table(condition).float(), table.weight.shape[-1:])  # a DiT's null class is its last row

    def record(self) -> dict[str, Any]:
        return super().record() | {"null_class": self.null_class, "guided_channels": self.guided_channels}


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


def _takes_lora(layer: nn.Module) -> bool:
    """PEFT cannot merge an adapter into a grouped convolution, such as Sana's depthwise ones."""
    return isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
