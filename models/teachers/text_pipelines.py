"""A text-to-image pipeline's files, read as a teacher."""

import inspect
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ..autoencoder import Autoencoder, decoded_shape, facts_of, find_autoencoder
from ..errors import ModelError
from ..files.component import Component, settings
from ..files.weights import fingerprint
from ..networks.denoiser import network_class
from ..networks.text_denoiser import TextDenoiser
from ..text.design import OPTIONS, PipelineDesign, pipeline_class
from ..text.encoders import ENCODER, TOKENIZER, TextEncoders
from .base import TeacherFacts
from .pipelines import INDEX, find_pipeline, scheduler_file
from .plms import PLMS, PNDM
from .schedulers import DDIM_NAME, choose_solver
from .solver import FLOW_EULER, SigmaSolver, Solver
from .whole_image import WholeImageTeacher

log = logging.getLogger(__name__)


def takes_text(network: Component) -> bool:
    """Whether the pipeline that it belongs to has a tokenizer."""
    pipeline = find_pipeline(network)
    return pipeline.has(INDEX) and any(name.startswith((ENCODER, TOKENIZER)) for name in pipeline.json(INDEX))


class StoredTextPipeline:
    """Only JSON is read on construction, so a pipeline that cannot teach is refused before its weights download."""

    def __init__(self, network: Component, source: str, options: Mapping[str, Any], scheduler: str | None) -> None:
        pipeline = find_pipeline(network)
        index = pipeline.json(INDEX)
        pipeline_class(kind := str(index.get("_class_name")))
        self.source = source if pipeline is network.repository else pipeline.name
        self.network = replace(network, variant=options.get("variant"))
        self.autoencoder = vae = find_autoencoder(pipeline, "vae/")
        part, saved = "unet" if "unet" in index else "transformer", pipeline.json(scheduler_file(pipeline))
        configs = {part: _whole(network), "vae": _whole(vae) | {"_class_name": vae.kind}, "scheduler": settings(saved)}
        given = {name: value for name, value in options.items() if name != "variant"}
        self.design = design = PipelineDesign(kind, settings(index), part, configs, given)
        _check_options(design)
        if not (design.components(ENCODER) and design.components(TOKENIZER)):
            raise ModelError(f"{pipeline} lists no text encoder with its tokenizer. Save the whole pipeline again.")
        _check_channels(network, design)
        self.encoders = TextEncoders(design, pipeline)
        self.solver = _solver(design, str(saved.get("_class_name")), scheduler, str(pipeline))

    def facts(self) -> TeacherFacts:
        design, autoencoder, solver = self.design, facts_of(self.autoencoder), self.solver
        content = self.network.fingerprint(), self.encoders.fingerprint(), autoencoder
        sampling = design.shape, design.options.get("guidance_rescale"), solver.config, solver.departures()
        return TeacherFacts(
            fingerprint(*content, *sampling),
            design.shape,
            decoded_shape(design.shape, autoencoder.downscale),
            ("0",),
            self.source,
            solver=solver,
            weights=self.network.weights(),
            text=self.encoders,
        )

    def open(self) -> WholeImageTeacher:
        denoiser = TextDenoiser(self.network.load(), self.encoders)
        return WholeImageTeacher(denoiser, self.solver, Autoencoder.of(self.autoencoder), self.facts())


def call_defaults(network: Component) -> tuple[int, float]:
    """The steps and the guidance of its pipeline's own call."""
    kind = pipeline_class(str(find_pipeline(network).json(INDEX).get("_class_name")))
    parameters = inspect.signature(kind.__call__).parameters
    return parameters["num_inference_steps"].default, float(parameters["guidance_scale"].default)


def _whole(component: Component) -> dict[str, Any]:
    """Its config, with the defaults of the settings that are newer than it."""
    parameters = inspect.signature(network_class(component.kind).__init__).parameters.values()
    return {it.name: it.default for it in parameters if it.default is not it.empty} | component.config


def _check_options(design: PipelineDesign) -> None:
    known = [name for name in OPTIONS if name in design.parameters and (design.doubles or name != "negative_prompt")]
    kinds: dict[str, list[type]] = {
        "negative_prompt": [str],
        "use_resolution_binning": [bool],
        "guidance_rescale": [int, float],
    }
    for name, value in design.options.items():
        if name not in known:
            own = {"guidance_scale": "generate.guidance", "num_inference_steps": "generate.steps"}.get(name)
            advice = f"Set {own} instead." if own else f"It takes variant, {', '.join(known)}."
            raise ModelError(f"This teacher has no option {name}. {advice}")
        if type(value) not in kinds.get(name, [int]) or (name not in kinds and not 1 <= value <= 16_384):
            wanted = {str: "a text", bool: "true or false", int: "a number"}[kinds[name][0]] if name in kinds else ""
            raise ModelError(f"teacher.options.{name} is {wanted or 'a whole number up to 16,384'}, not {value}.")
    if ("height" in design.options) != ("width" in design.options):  # Stable Diffusion would ignore the one
        raise ModelError("Give both teacher.options.height and teacher.options.width, or neither.")


def _check_channels(network: Component, design: PipelineDesign) -> None:
    channels = design.shape[0] if design.packing is None else design.packing.shape[-1]
    if network.config.get("in_channels", channels) != channels:
        raise ModelError(f"{network} takes more channels than noise has, as for inpainting, so it cannot teach.")


def _solver(design: PipelineDesign, own: str, asked: str | None, where: str) -> Solver:
    """Where it can, the pipeline's own scheduler, set up as the pipeline does it."""
    survey = design.survey()
    config = dict(survey.scheduler)
    if (asked or own) == own == PNDM and config.get("skip_prk_steps"):
        return PLMS(PNDM, config)
    static = config | {"use_dynamic_shifting": False}
    if config.get("use_dynamic_shifting") and (mu := survey.arguments.get("mu")) is not None:
        shift = math.exp(mu) if config.get("time_shift_type", "exponential") == "exponential" else mu
        static |= {"shift": shift, "flow_shift": shift}  # for another scheduler, the same at this size
    solver = choose_solver(static | {"_class_name": own}, asked, False, f"{where} ({own})")
    if solver.name == DDIM_NAME:
        solver = replace(solver, use_clipped_model_output=False, set_alpha_to_one=False)  # type: ignore[call-arg]
    if solver.name == own == FLOW_EULER:
        dynamic = {"use_dynamic_shifting": bool(config.get("use_dynamic_shifting"))}
        return SigmaSolver(own, solver.config | dynamic, lambda steps: design.survey(steps).arguments)
    if solver.name != own and not asked:
        _say_once(own, solver.name)
    return solver


@cache
def _say_once(own: str, taken: str) -> None:
    log.warning("The pipeline's %s is random or takes several calls a step, so its teacher uses %s.", own, taken)
