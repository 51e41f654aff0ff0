"""An exported model's card. It states only metrics that were measured on these weights."""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...models.condition import numbered
from ...models.diffusion.student import DiffusionStudent
from ...models.model import Model, PatchwiseModel
from ..reporting.ranking import DISTANCE, Row
from ..reporting.results import Results

_LIBRARIES = {"pt2": "pytorch", "steps": "diffusers"}


@dataclass(frozen=True)
class Measurement:
    results: Results
    row: Row  # the model's own
    guidance: float | list[float] | None  # a teacher's, in that evaluation


class _About(NamedTuple):
    """What a card says of one family."""

    tag: str
    how: str
    properties: dict[str, object]
    needs: str  # of the diffusers export
    same_noise: bool  # whether that takes class names and seeds as XYZFlow does


def model_card(model: Model, measurements: Sequence[Measurement], name: str, form: str = "diffusers") -> str:
    about = _about_student(model) if isinstance(model, DiffusionStudent) else _about_patchwise(model)
    channels, height, width = model.image_shape
    items, conditional, prompted = model.condition.examples(), len(model.classes) > 1, len(model.condition) == 0
    task = "pipeline_tag: " + ("text-to-image" if prompted else "unconditional-image-generation")
    properties = {
        "Parameters": f"{sum(parameter.numel() for parameter in model.network.parameters()):,}",
        **about.properties,
        "Classes": len(model.classes) if conditional else "none: it takes prompts" if prompted else "none",
        "Autoencoder": type(model.autoencoder.module).__name__ if model.autoencoder else "none: it generates pixels",
    }
    rows = "".join(f"| {key} | {value} |\n" for key, value in properties.items())
    if form == "diffusers":
        arguments = f"prompt={items}" if prompted else f"class_labels={items}" if conditional else "batch_size=2"
        use, named = _pipeline_use(items, arguments, name, about), about.same_noise
    elif form == "steps":
        use, named = _steps_use(name), False
    elif form == "mlflow":
        use, named = _served_use(items), True
    else:
        use, named = _graph_use(items, name, model, form), False
    return f"""\
---
library_name: {_LIBRARIES.get(form, form)}
{"" if conditional else task}
tags: [xyzflow, {about.tag}, image-generation{", class-conditional" if conditional else ""}]
---

# {_text(name)}

An XYZFlow {"student" if model.is_student else "teacher"}. \
It generates {width}×{height} {"grey" if channels == 1 else "colour"} images {about.how}.

| Property | Value |
|---|---|
{rows}
## Use

{use}

## Measured metrics

{_metrics(measurements)}
{_classes(model.classes, "class_labels" if form in ("diffusers", "steps") else "labels", named)}"""


def _about_patchwise(model: Model) -> _About:
    assert isinstance(model, PatchwiseModel)
    guidance = "its teacher's, built in" if model.is_student else _text(str(model.guidance))
    properties: dict[str, object] = {"Steps for each patch": model.schedule, "Guidance": guidance}
    needs = "Install XYZFlow first. The folder's only code is one line that imports the pipeline from it."
    return _About("flow-matching", f"patch by patch, in {model.steps} steps", properties, needs, True)


def _about_student(model: DiffusionStudent) -> _About:
    passes = "two passes" if model.denoiser.passes(model.guidance) == 2 else "one pass"
    guidance = f"{model.origin.guidance or model.guidance:g}"
    if model.origin.guidance not in (None, model.guidance):
        guidance += ", built in"
    elif len(model.guidances) > 1:
        guidance += f", or {model.guidances[0]:g} to {model.guidances[-1]:g}"
    counts = " or ".join(map(str, dict.fromkeys([model.steps, *model.counts])))
    options = {name: _text(str(value)) for name, value in model.denoiser.call_options().items()}
    properties: dict[str, object] = {"Calls": f"{counts}, of {passes} each", "Guidance": guidance, **options}
    if model.network.learned.ranges or model.decoder_ranges():
        properties["Precision"] = "8 bits, on a CPU with AVX-512 VNNI or a GPU with float8. Elsewhere floats"
    if model.origin.loras:
        properties["LoRAs in its weights"] = ", ".join(
            f"{_text(name)} at {scale:g}" for name, scale, _ in model.origin.loras
        )
    needs = (
        "It needs only diffusers. Its defaults are those that it was distilled with, and `num_inference_steps` picks "
        "the nearest number of calls."
    )
    if model.network.lora_rank and not model.origin.tuned_base:
        needs += " The tuning is merged into the weights, and `lora/` has it as an adapter of the teacher."
        if model.origin.loras:
            needs += " On the teacher's base model, load the LoRAs above at their scales as well."
    calls = "one call" if model.steps == 1 else f"{model.steps} calls"
    return _About("distilled", f"in {calls} of its teacher's network", properties, needs, False)


def _pipeline_use(items: list[Any], arguments: str, name: str, about: _About) -> str:
    ours = "This gives the same images" if about.same_noise else "With XYZFlow, this gives images from other noise,"
    return f"""\
{about.needs}

```python
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained({_literal(name)}, trust_remote_code=True)
images = pipe({arguments}, generator=torch.manual_seed(0)).images
```

{ours} as a uint8 tensor, and runs no code from the folder:

```python
import xyzflow

images = xyzflow.load({_literal(name)}).sample({items}, seed=0)
```"""


def _steps_use(name: str) -> str:
    return f"""\
It needs only diffusers, and `pipe`: your own copy of the teacher, with any LoRAs that are listed above.

```python
steps = diffusers.AutoModel.from_pretrained({_literal(name)}, trust_remote_code=True)
pipe = steps.speed_up(pipe)
```"""


def _served_use(labels: list[Any]) -> str:
    return f"""\
In this folder, run the commands below. The answer's `predictions` are PNG files in base64, one for each of the inputs.

```sh
pip install -r requirements.txt
mlflow models serve -m . --env-manager local --port 5001
curl 127.0.0.1:5001/invocations --json '{{"inputs": {json.dumps(labels)}, "params": {{"format": "png"}}}}'
```"""


def _graph_use(labels: list[int], name: str, model: Model, form: str) -> str:
    path, shape = _literal(f"{name}/model.{form}"), (len(labels), *model.grid.shape)
    onnx = f"""\
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession({path})
noise = np.random.default_rng(0).standard_normal({shape}, np.float32)
(images,) = session.run(None, {{"labels": np.array({labels}, np.int64), "noise": noise}})"""
    pt2 = f"""\
import torch

sampler = torch.export.load({path}).module()
images = sampler(torch.tensor({labels}), torch.randn{shape})"""
    return f"""\
It needs only {"ONNX Runtime" if form == "onnx" else f"torch {torch.__version__.partition('+')[0]} or later"}. \
It takes any number of labels, each with its own noise, and gives uint8 images, (N, C, H, W).

```python
{onnx if form == "onnx" else pt2}
```"""


def _literal(text: str) -> str:
    """As Python, and unable to end a code block."""
    return ascii(text).replace("`", r"\x60")


def _metrics(measurements: Sequence[Measurement]) -> str:
    if not measurements:
        return "None: no finished evaluation of these weights was found when they were exported."
    return "\n\n".join(map(_measured, measurements))


def _measured(measurement: Measurement) -> str:
    results, row = measurement.results, measurement.row
    lead = f"These weights are those of the row `{row.name}`, scored on {row.samples:,} images"
    if measurement.guidance is not None:
        lead += f" with {row.steps} steps in all and guidance {measurement.guidance}"
    caveat = ""
    if results.distance != "FID" and DISTANCE in row.metrics:
        caveat = " The distance is not FID, and compares only rows of this table."
    gain = f"\n\n**{results.gains[row.name]}**" if row.name in results.gains else ""
    return f"{lead}.{caveat}{gain}\n\n{textwrap.indent(results.table(), '    ')}"  # in a code block, names stay text


def _classes(classes: Sequence[str], argument: str, named: bool) -> str:
    if tuple(classes) == numbered(len(classes)):
        return ""
    rows = "".join(f"| {index} | {_text(name)} |\n" for index, name in enumerate(classes))
    takes = "numbers or names" if named else "these numbers"
    return f"\n## Classes\n\n`{argument}` takes {takes}.\n\n| Label | Name |\n|---|---|\n{rows}"


def _text(text: str) -> str:
    """Escape text with character references, which are plain text in both Markdown and HTML."""
    return re.sub(r"[^\w ,'-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)
