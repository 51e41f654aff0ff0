"""Pipelines for the students that diffusers' own would call with the wrong classes, guidance or latents.

Exported pipelines hold a copy of this file, so it imports only torch and diffusers.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, DiTPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor


class _Sampling:
    _optional_components = ["vae"]  # noqa: RUF012

    @torch.no_grad()
    def __call__(
        self: Any,
        class_labels: Sequence[int] | int | None = None,
        guidance_scale: float | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        num_inference_steps: int | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        batch_size: int = 1,
    ) -> ImagePipelineOutput | tuple[Any]:
        """One image for each of `class_labels`, or `batch_size` images from a model without classes.

        `guidance_scale` is by default the one that the steps were fitted for. The number of steps is fixed.
        """
        own, device = self.config.sampling, self._execution_device
        network = self.transformer if "transformer" in self.config else self.unet
        guidance = own["guidance"] if guidance_scale is None else guidance_scale
        if guidance != 1 and own["guidance"] == 1:
            raise ValueError("This student has no guidance, or has it built in. Leave guidance_scale out.")
        labels: Any = [0] * batch_size if class_labels is None and own["classes"] == 1 else class_labels
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        labels = [labels] if isinstance(labels, int) else labels
        if not labels or not all(label in range(own["classes"]) for label in labels):
            raise ValueError(f"Give class_labels: a number from 0 to {own['classes'] - 1} for each image.")
        rows = torch.tensor(labels, device=device)
        if own["null_class"] is not None:
            rows = rows + (rows >= own["null_class"])
        if guidance != 1:
            rows = torch.cat([rows, torch.full_like(rows, own["null_class"])])
        conditional = "transformer" in self.config or network.class_embedding is not None

        x = randn_tensor((len(labels), *own["shape"]), generator, device, network.dtype)
        self.scheduler.set_timesteps(device=device)
        for timestep in self.progress_bar(self.scheduler.timesteps):
            inputs = x if guidance == 1 else torch.cat([x, x])
            output = network(inputs, timestep.expand(len(inputs)), rows if conditional else None).sample
            if guidance != 1:
                output, plain = output.chunk(2)
                count = own["guided_channels"] or x.shape[1]
                output[:, :count] = (plain + guidance * (output - plain))[:, :count]
            x = self.scheduler.step(output, timestep, x).prev_sample

        if self.vae is not None:
            shift, scale = (x.new_tensor(own[name]).view(-1, 1, 1) for name in ("latent_shift", "latent_scale"))
            x = self.vae.decode((x / scale + shift).to(self.vae.dtype)).sample
        images = (x / 2 + 0.5).clamp(0, 1)
        if output_type != "pt":
            images = images.permute(0, 2, 3, 1).float().cpu().numpy()
            images = self.numpy_to_pil(images) if output_type == "pil" else images
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    def save_config(self: Any, save_directory: str | Path, **_: Any) -> None:
        """diffusers would look for the class among its own."""
        index = json.loads(self.to_json_string()) | {"_class_name": [Path(__file__).stem, type(self).__name__]}
        Path(save_directory, self.config_name).write_text(json.dumps(index, indent=1), encoding="utf-8")
        Path(save_directory, Path(__file__).name).write_bytes(Path(__file__).read_bytes())


class FittedDiTPipeline(_Sampling, DiTPipeline):
    """`DiTPipeline` always takes label 1,000 for no class, and guides with 4 unless told otherwise."""

    def __init__(self, transformer, scheduler, vae=None, sampling=None, id2label=None):  # type: ignore[no-untyped-def]
        super().__init__(transformer, vae, scheduler, id2label)
        self.register_to_config(sampling=sampling, id2label=id2label)


class FittedUNetPipeline(_Sampling, DiffusionPipeline):
    """diffusers has no pipeline for a UNet with classes and guidance."""

    def __init__(self, unet, scheduler, vae=None, sampling=None, id2label=None):  # type: ignore[no-untyped-def]
        super().__init__()
        self.register_modules(unet=unet, vae=vae, scheduler=scheduler)
        self.register_to_config(sampling=sampling, id2label=id2label)
