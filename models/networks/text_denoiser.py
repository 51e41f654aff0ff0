"""A text-to-image pipeline's network behind one call. The pipeline makes that call, guidance included."""

from copy import copy
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..text.condition import TextCondition
from ..text.design import explained
from ..text.encoders import TextEncoders
from ..text.stand_ins import OneStep
from .denoiser import Denoiser, accepted


class TextDenoiser(Denoiser):
    text: TextCondition

    def __init__(self, module: Any, encoders: TextEncoders) -> None:
        super().__init__(module)
        self.design, self.text = encoders.design, TextCondition(encoders)
        # An export's scheduler cannot tell the height and width of packed latents, so their steps have no filters.
        self.filter_side = 3 if self.design.packing is None else 1
        self._pipeline = self.design.build()

    def record(self) -> dict[str, Any]:
        return {"kind": self.kind, "config": accepted(self.kind, self.module.config), "pipeline": asdict(self.design)}

    def place(self, device: torch.device, dtype: torch.dtype | None) -> Self:
        self.text.encoders.place(device, dtype)
        return super().place(device, dtype)

    def conditions(self, labels: Tensor) -> Tensor:
        return self.text.of_labels(labels)

    def passes(self, guidance: float) -> int:
        return self.design.passes(guidance)

    def forward(self, x: Tensor, timestep: float, labels: Tensor, guidance: float = 1.0) -> Tensor:
        design, packing, dtype = self.design, self.design.packing, self.module.dtype
        encoded = iter(self.text.layout.encoded(self.conditions(labels), dtype))
        scheduler = OneStep(design.configs["scheduler"], torch.full((1,), float(timestep), device=x.device))
        pipe = copy(self._pipeline)  # a server may sample on several threads
        vars(pipe).update({design.part: self._bare(), "scheduler": scheduler})
        pipe.encode_prompt = lambda *_, **__: next(encoded)
        latents = x if packing is None else x.flatten(1)[:, packing]
        with explained(design.kind, (AttributeError, LookupError, StopIteration, TypeError, ValueError)):
            output = design.call(pipe, [""] * len(x), latents=latents.to(dtype), guidance_scale=guidance).float()
        if packing is None:
            return output[:, : x.shape[1]].contiguous()
        return output.flatten(1)[:, packing.flatten().argsort()].view_as(x)

    def _bare(self) -> nn.Module:
        """Without PEFT's wrapper. The adapters lie in its layers."""
        return self.module.get_base_model() if hasattr(self.module, "get_base_model") else self.module
