"""Gives any diffusers pipeline the defaults that its student was distilled with, and refuses what that cannot do."""

import functools
import inspect
import math
import re
import warnings
from typing import Any

from .own_teacher import MERGED_LORA, holds_lora, lora_checksum, with_loras_merged

GUIDANCE_RANGE = 1.5
"""Beyond this factor from the guidance that the steps were fitted at, colours and contrast drift."""
REPLACED = (
    "This pipeline's fitted steps were its scheduler, which has been replaced, so it needs as many steps as its "
    "teacher. To keep its speed, remove the line that sets the scheduler."
)
TWO_PASSES = (
    "A student takes any if it is distilled with student.keep_guidance=true and without dmd, or by xyzflow.fit "
    "without a budget."
)


def network_of(pipeline: Any) -> Any:
    return getattr(pipeline, "unet", getattr(pipeline, "transformer", None))


@functools.cache
def with_student_defaults(stock: Any) -> type:
    """A subclass of the same name, so that diffusers saves it, and finds its relatives, as it does the stock one."""
    signature = inspect.signature(stock.__call__)

    @functools.wraps(stock.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        if hasattr(self, "_student"):
            given |= _arguments(self._student, given, signature.parameters)
        if not hasattr(self.scheduler, "request"):
            if hasattr(self, "_student"):
                warnings.warn(REPLACED, stacklevel=2)
            return stock.__call__(self, **given)
        with self.scheduler.request(network_of(self), given) as passed:
            return stock.__call__(self, **passed)

    def get_timesteps(self: Any, num_inference_steps: int, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self.scheduler, "start_late"):
            return stock.get_timesteps(self, num_inference_steps, *args, **kwargs)
        return self.scheduler.start_late(lambda holder, steps: stock.get_timesteps(holder, steps, *args, **kwargs))

    def load_lora_weights(self: Any, pretrained_model_name_or_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        source = pretrained_model_name_or_path_or_dict
        if _is_merged(self, source, kwargs):
            warnings.warn("This pipeline's weights hold that LoRA already, so it is not added again.", stacklevel=2)
        else:
            stock.load_lora_weights(self, source, *args, **kwargs)

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        stock.save_pretrained(with_loras_merged(self), *args, **kwargs)

    def to_json_string(self: Any) -> str:
        """`DDIMPipeline` and `PNDMPipeline` would replace these steps when they are loaded."""
        index = stock.to_json_string(self)
        return re.sub('"(DDIM|PNDM)Pipeline"', '"DDPMPipeline"', index) if hasattr(self.scheduler, "request") else index

    methods = load_lora_weights, get_timesteps, save_pretrained, to_json_string
    members = {"__call__": call, "__module__": stock.__module__, "_stock_class": stock}
    members |= {method.__name__: method for method in methods if hasattr(stock, method.__name__)}
    return type(stock.__name__, (stock,), members)


def _arguments(student: dict[str, Any], given: dict[str, Any], parameters: Any) -> dict[str, Any]:
    """What a call passes on in place of the `given` arguments, or beside them."""
    asked = {name: value for name, value in given.items() if value is not None}
    defaults = {name: value for name, value in student["defaults"].items() if name in parameters}
    if "image" in asked:  # it has a size of its own
        defaults = {name: value for name, value in defaults.items() if name not in ("height", "width")}
    negative = defaults.pop("negative_prompt", None)
    arguments = {name: value for name, value in defaults.items() if name not in asked}

    has_negative = asked.keys() & {"negative_prompt", "negative_prompt_embeds"}
    if negative is not None and not (has_negative or student["one_pass"]):
        prompts = asked.get("prompt", asked.get("prompt_embeds", ""))
        arguments["negative_prompt"] = negative if isinstance(prompts, str) else [negative] * len(prompts)
    if student["guidance_name"] in defaults:
        arguments[student["guidance_name"]] = _guidance(student, asked.get(student["guidance_name"]))
    if student["one_pass"]:
        _check_built_in(asked, negative or "", defaults.get("guidance_rescale", 0))
    return arguments


def _check_built_in(asked: dict[str, Any], negative: str, rescale: float) -> None:
    """diffusers reads these arguments only for a second pass."""
    has = f"This student takes one pass a call, with the negative prompt {negative!r} built in"
    others = asked.get("negative_prompt", [])
    if {*([others] if isinstance(others, str) else others)} - {negative}:
        raise ValueError(f"{has}. Leave negative_prompt out. {TWO_PASSES}")
    if asked.get("guidance_rescale", 0) not in (0, rescale):
        raise ValueError(f"{has}, and guidance_rescale={rescale:g}. Leave guidance_rescale out. {TWO_PASSES}")
    if "negative_prompt_embeds" in asked:  # they may be those of that prompt
        warnings.warn(f"{has}, so negative_prompt_embeds has no effect. {TWO_PASSES}", stacklevel=4)


def _guidance(student: dict[str, Any], asked: float | None) -> float:
    name, unguided = student["guidance_name"], student["unguided"]
    distilled = student["defaults"][name]
    if asked is None or math.isclose(asked, distilled):
        return student["guidance"]
    if student["one_pass"]:
        if asked > unguided:  # less asks for no second pass
            own = f"guidance {distilled:g}" if distilled > unguided else "any guidance that it was distilled at"
            raise ValueError(
                f"This student has {own} built in, and cannot give {asked:g}. "
                f"Leave {name} out, or distil a student at that guidance."
            )
        return student["guidance"]
    low, high = student["guidances"][0], student["guidances"][-1]
    if not low / GUIDANCE_RANGE <= asked <= high * GUIDANCE_RANGE:
        fitted = f"{low:g}" if low == high else f"{low:g} to {high:g}"
        warnings.warn(
            f"This student was distilled at {name}={fitted}. At {asked:g} it is further from its teacher.",
            stacklevel=4,
        )
    return asked


def checksum_as_loaded(pipeline: Any, source: Any, options: dict[str, Any]) -> float:
    found = pipeline.lora_state_dict(dict(source) if isinstance(source, dict) else source, **options)
    return lora_checksum(found[0] if isinstance(found, tuple) else found)


def _is_merged(pipeline: Any, source: Any, options: dict[str, Any]) -> bool:
    network = network_of(pipeline)
    return MERGED_LORA in network.config and holds_lora(network, checksum_as_loaded(pipeline, source, options))
