"""Writes a student that is the teacher's own network as a diffusers pipeline, which needs no XYZFlow."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from .. import fitted_pipeline, fitted_scheduler
from ..model import Model
from ..networks.denoiser import DIT
from ..networks.fitted import FittedNetwork
from .component import CONFIG, WEIGHTS
from .model_folder import EXPORTED_FITTED

LORA = "lora"


def write_pipeline(model: Model, folder: Path) -> None:
    """A LoRA is written in PEFT's format too, and is merged into the model's weights."""
    network, autoencoder = model.network, model.autoencoder
    assert isinstance(network, FittedNetwork)
    if network.lora_rank:
        network.denoiser.module.save_pretrained(folder / LORA, save_embedding_layers=False)
        (folder / LORA / "README.md").unlink()  # an empty template
        network.merge_lora()

    denoiser, index = network.denoiser, _index(model, network, folder)
    part, latent = "transformer" if denoiser.kind == DIT else "unet", "vqvae" if "vqvae" in index else "vae"
    if denoiser.text is not None:
        part = denoiser.text.encoders.design.part
        denoiser.text.encoders.save(folder)
    _write(folder / part / CONFIG, {"_class_name": denoiser.kind, **denoiser.record()["config"]})
    weights = {name: weight.contiguous() for name, weight in denoiser.module.state_dict().items()}
    save_file(weights, folder / part / WEIGHTS, metadata={"format": "pt"})
    if autoencoder is not None:
        autoencoder.save(folder / latent)
        index[latent] = ["diffusers", type(autoencoder.module).__name__]

    scheduler = fitted_scheduler.FittedScheduler(
        [call.timestep for call in network.calls],
        [call.guess for call in network.calls],
        [step.tolist() for step in network.steps],
        denoiser.filter_side,
    )
    scheduler.save_pretrained(folder / "scheduler")
    index["scheduler"] = [scheduler.__module__, type(scheduler).__name__]
    _write(folder / "model_index.json", index | {part: ["diffusers", denoiser.kind]})
    files = {"weights": f"{part}/{WEIGHTS}", "autoencoder": f"{latent}/", "text": ""}
    _write(folder / EXPORTED_FITTED.description, model.record() | {"files": files})


def _index(model: Model, network: FittedNetwork, folder: Path) -> dict[str, Any]:
    """diffusers' own pipeline wherever its defaults give the student's images. `DDIMPipeline` takes no scheduler."""
    denoiser, autoencoder = network.denoiser, model.autoencoder
    if denoiser.text is not None:
        return {"_class_name": (design := denoiser.text.encoders.design).kind, **design.index}
    shift, scale = (part.flatten().tolist() for part in autoencoder.normalisation()) if autoencoder else ([0], [1])
    if denoiser.kind != DIT and denoiser.module.class_embedding is None:
        if autoencoder is None:
            return {"_class_name": "DDPMPipeline"}
        if type(autoencoder.module).__name__ == "VQModel" and type(denoiser.module.config.sample_size) is int:
            return {"_class_name": "LDMPipeline", "vqvae": None}
    pipeline = fitted_pipeline.FittedDiTPipeline if denoiser.kind == DIT else fitted_pipeline.FittedUNetPipeline
    source = Path(fitted_pipeline.__file__)
    shutil.copyfile(source, folder / source.name)  # diffusers finds other classes than its own only there
    sampling = {"shape": model.grid.shape, "classes": network.classes, "guidance": network.guidance}
    sampling |= {"null_class": denoiser.null_class, "guided_channels": denoiser.guided_channels}
    return {
        "_class_name": [source.stem, pipeline.__name__],
        "sampling": sampling | {"latent_shift": shift, "latent_scale": scale},
        "id2label": dict(enumerate(model.classes)),
        "vae": [None, None],
    }


def _write(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")
