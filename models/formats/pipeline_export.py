"""Writes a student that is the teacher's own network as a diffusers pipeline, which needs no XYZFlow."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..diffusion.denoiser import DIT, ClassDenoiser
from ..diffusion.student import DiffusionStudent
from ..diffusion.text.text_denoiser import TextDenoiser
from ..files.component import CONFIG, WEIGHTS, settings
from ..files.outputs import link_or_copy
from ..files.weights import check_finite
from ..portable import class_pipeline
from ..portable.learned_scheduler import LORA_FILE, RANGES, STUDENT, LearnedScheduler
from ..portable.own_teacher import MERGED_LORA, architecture, lora_checksum
from ..portable.plans import encoded
from .model_folder import EXPORTED_PIPELINE

log = logging.getLogger(__name__)

LORA = "lora"
UNKNOWN_SCHEDULER = {
    "beta_schedule": "This student does not record its teacher's noise schedule. Export it from its work directory, or "
    "load the teacher's scheduler with from_pretrained. An unknown schedule"
}
"""Any diffusers scheduler refuses it, with these words, where it would otherwise take its own default betas."""


def write_pipeline(model: DiffusionStudent, folder: Path, dtype: torch.dtype | None = None) -> None:
    """The network is written as it was loaded. The other components take `dtype`, or stay as the teacher has them."""
    denoiser, autoencoder = model.denoiser, model.autoencoder
    config = denoiser.record()["config"]
    part = _part(model)
    if isinstance(denoiser, TextDenoiser):
        spec = denoiser.spec
        index = {"_class_name": spec.kind, **spec.index}
        config |= {name: value for name, value in spec.probe().network.items() if name == "sample_size"}
    else:
        index = _class_index(model, folder)

    merged = [checksum for *_, checksum in model.origin.loras if checksum is not None]
    if model.network.lora_rank and not model.origin.tuned_base:
        merged.append(_write_lora(model, folder / LORA))
    elif model.network.lora_rank:
        unknown = "it does not record what it began from. For that, export it from its work directory"
        cause = unknown if model.origin.guidance is None else "it began from weights that were tuned already"
        log.warning("This student's export has no lora/ for the teacher, since %s.", cause)
    if merged:
        config[MERGED_LORA] = merged
    model.network.merge_lora()
    tuned, model.network.base = model.network.base is None, None
    _write(folder / part / CONFIG, {"_class_name": denoiser.kind, **config})
    weights = {name: weight.contiguous() for name, weight in denoiser.module.state_dict().items()}
    check_finite(weights, "the export")
    save_file(weights, folder / part / WEIGHTS, metadata={"format": "pt"})
    index[part] = ["diffusers", denoiser.kind]

    model.condition.save(folder, shutil.copyfile, dtype)
    latent = "vqvae" if "vqvae" in index else "vae"
    if autoencoder is not None:
        ranges = model.decoder_ranges()
        autoencoder.save(folder / latent, dtype, **({RANGES: encoded(ranges)} if ranges else {}))
        index[latent] = ["diffusers", type(autoencoder.module).__name__]
    if model.origin.variant and dtype in (None, getattr(torch, model.origin.dtype)):
        _add_variant(folder, model.origin.variant)
    learned_scheduler(model, tuned=tuned).save_pretrained(folder / "scheduler")
    index["scheduler"] = [LearnedScheduler.__module__, LearnedScheduler.__name__]
    _write(folder / "model_index.json", index)
    files = {"weights": f"{part}/{WEIGHTS}", "autoencoder": f"{latent}/", "text": ""}
    _write(folder / EXPORTED_PIPELINE.description, model.record() | {"files": files})


def write_steps(model: DiffusionStudent, folder: Path) -> None:
    """The steps and any LoRA alone, for a user's own copy of the teacher."""
    scheduler = learned_scheduler(model, with_lora=bool(model.network.lora_rank))
    if model.network.lora_rank:
        scheduler.lora = _adapter(model)
    scheduler.save_pretrained(folder)


def learned_scheduler(model: DiffusionStudent, with_lora: bool = False, tuned: bool = False) -> LearnedScheduler:
    """With the teacher's config, the student's steps, and the arguments of the call that they were fitted for.

    Steps that are `tuned` belong to weights that they do not carry.
    """
    denoiser, origin = model.denoiser, model.origin
    defaults: dict[str, Any] = {denoiser.guidance_name: origin.guidance or model.guidance} | denoiser.call_options()
    teachers = origin.scheduler or UNKNOWN_SCHEDULER
    if isinstance(denoiser, TextDenoiser):
        teachers = denoiser.spec.configs["scheduler"]
        one_pass = denoiser.spec.has_second_pass and denoiser.passes(model.guidance) == 1
    else:
        one_pass = denoiser.passes(model.guidance) == 1
    student = {
        "calls": [call._asdict() for call in model.network.calls],
        "weights": [step.tolist() for step in model.network.steps],
        "learned": model.network.learned.record(),
        "filter_side": denoiser.filter_side,
        "own_history": model.own_history,
        "defaults": defaults,
        "guidance": model.guidance,
        "guidances": model.guidances,
        "size": model.image_shape[1:],
        "one_pass": one_pass,
        "guidance_name": denoiser.guidance_name,
        "unguided": denoiser.unguided,
        "architecture": architecture(denoiser.bare()),
        "class_pipeline": _class_arguments(model),
        "with_lora": with_lora,
        "tuned": tuned,
        "scheduler": (origin.scheduler or {}).get("_class_name"),
    }
    return LearnedScheduler(**settings(teachers), **{STUDENT: student})


def _add_variant(folder: Path, variant: str) -> None:
    """Gives the weights a second name, so that the pipeline loads with the teacher's `variant`, and without."""
    for path in list(folder.glob("*/*model.*")):
        stem, _, ending = path.name.partition(".")
        if path.parent.name != LORA and ending in ("safetensors", "bin"):
            link_or_copy(path, path.with_name(f"{stem}.{variant}.{ending}"))
        elif ending.endswith(".index.json"):
            link_or_copy(path, path.with_suffix(f".{variant}.json"))


def _write_lora(model: DiffusionStudent, folder: Path) -> float:
    """For PEFT, and for `load_lora_weights`. Returns its checksum."""
    model.denoiser.module.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()  # an empty template
    adapter = _adapter(model)
    save_file(adapter, folder / LORA_FILE, metadata={"format": "pt"})
    return lora_checksum(adapter)


def _adapter(model: DiffusionStudent) -> dict[str, torch.Tensor]:
    """Under the names that diffusers gives a LoRA's weights."""
    from peft import get_peft_model_state_dict

    adapter, part = get_peft_model_state_dict(model.denoiser.module, save_embedding_layers=False), _part(model)
    return {f"{part}.{name.removeprefix('base_model.model.')}": it.contiguous() for name, it in adapter.items()}


def _part(model: DiffusionStudent) -> str:
    if isinstance(model.denoiser, TextDenoiser):
        return model.denoiser.spec.part
    return "transformer" if model.denoiser.kind == DIT else "unet"


def _class_index(model: DiffusionStudent, folder: Path) -> dict[str, Any]:
    arguments = _class_arguments(model)
    if arguments is None:
        return {"_class_name": "LDMPipeline", "vqvae": None} if model.autoencoder else {"_class_name": "DDPMPipeline"}
    pipeline = class_pipeline.StudentDiTPipeline if model.denoiser.kind == DIT else class_pipeline.StudentUNetPipeline
    source = Path(class_pipeline.__file__)
    shutil.copyfile(source, folder / source.name)  # diffusers finds other classes than its own only there
    return {"_class_name": [source.stem, pipeline.__name__], **arguments, "vae": [None, None]}


def _class_arguments(model: DiffusionStudent) -> dict[str, Any] | None:
    """Those of our pipelines for classes. None wherever one of diffusers' own gives the student's images."""
    denoiser, autoencoder = model.denoiser, model.autoencoder
    if not isinstance(denoiser, ClassDenoiser):
        return None
    if denoiser.kind != DIT and denoiser.module.class_embedding is None:
        is_ldm = type(autoencoder and autoencoder.module).__name__ == "VQModel"
        if autoencoder is None or (is_ldm and type(denoiser.module.config.sample_size) is int):
            return None
    shift, scale = (part.flatten().tolist() for part in autoencoder.normalisation()) if autoencoder else ([0], [1])
    sampling = {
        "shape": model.shape,
        "classes": len(model.classes),
        "guidance": model.guidance,
        "null_class": denoiser.null_class,
        "guided_channels": denoiser.guided_channels,
        "latent_shift": shift,
        "latent_scale": scale,
    }
    return {"sampling": sampling, "id2label": dict(enumerate(model.classes))}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")
