"""An exported model's card. It states only metrics that were measured on these weights."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...models.labels import numbered
from ...models.model import Model
from ...models.teachers.base import decoded_shape
from .results import Results, Row


@dataclass(frozen=True)
class Measurement:
    results: Results
    row: Row  # the model's own
    guidance: float | list[float] | None  # a teacher's, in that evaluation


def model_card(
    model: Model, measurements: Sequence[Measurement], name: str, fitted: dict[str, Any] | None = None
) -> str:
    """`fitted` is the record of a student that is the teacher's own network."""
    role = "student" if model.is_student else "teacher"
    downscale = model.autoencoder.downscale if model.autoencoder else None
    channels, height, width = decoded_shape(model.grid.shape, downscale)
    parameters = sum(parameter.numel() for parameter in model.network.parameters())
    conditional = len(model.classes) > 1
    labels = [0, len(model.classes) - 1 if conditional else 0]
    guidance = "its teacher's, built in" if model.is_student else model.guidance
    autoencoder = type(model.autoencoder.module).__name__ if model.autoencoder else "none: it generates pixels"
    path = ascii(name).replace("`", r"\x60")
    how, steps = f"patch by patch, in {sum(model.schedule.steps)} steps", "Steps for each patch"
    needs = "Install XYZFlow first. The folder's only code is one line that imports the pipeline from it."
    tag = "distilled" if fitted else "flow-matching"
    ours = "With XYZFlow, this gives images from other noise," if fitted else "This gives the same images"
    if fitted:
        how, steps = f"in {model.schedule} calls of its teacher's network", "Calls"
        needs = "It needs only diffusers. The scheduler's steps are fixed, so `num_inference_steps` has no effect."
        if fitted["guidance"] != 1:
            guidance = f"{fitted['guidance']}, at two passes a call"
        if fitted["lora_rank"]:
            needs += " The tuning is merged into the weights, and `lora/` has it as a PEFT adapter of the teacher."
    return f"""\
---
library_name: diffusers
{"" if conditional else "pipeline_tag: unconditional-image-generation"}
tags: [xyzflow, {tag}, image-generation{", class-conditional" if conditional else ""}]
---

# {_text(name)}

An XYZFlow {role}. It generates {width}×{height} {"grey" if channels == 1 else "colour"} images {how}.

| Property | Value |
|---|---|
| Parameters | {parameters:,} |
| {steps} | {model.schedule} |
| Guidance | {guidance if fitted else _text(str(guidance))} |
| Classes | {len(model.classes) if conditional else "none"} |
| Autoencoder | {autoencoder} |

## Use

{needs}

```python
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained({path}, trust_remote_code=True)
images = pipe({f"class_labels={labels}" if conditional else "batch_size=2"}, generator=torch.manual_seed(0)).images
```

{ours} as a uint8 tensor, and runs no code from the folder:

```python
import xyzflow

images = xyzflow.load({path}).sample({labels}, seed=0)
```

## Measured metrics

{_metrics(measurements)}
{_classes(model.classes, named=not fitted)}"""


def _metrics(measurements: Sequence[Measurement]) -> str:
    if not measurements:
        return "None: no finished evaluation of these weights was found when they were exported."
    return "\n\n".join(map(_measured, measurements))


def _measured(measurement: Measurement) -> str:
    results, row = measurement.results, measurement.row
    lead = f"These weights are those of the row `{row.name}`, scored on {row.samples:,} images"
    if measurement.guidance is not None:
        lead += f" with {row.steps} steps in all and guidance {measurement.guidance}"
    caveat = "" if results.distance == "FID" else " The distance is not FID, and compares only rows of this table."
    return f"{lead}.{caveat}\n\n{textwrap.indent(results.table(), '    ')}"  # in a code block, names stay text


def _classes(classes: Sequence[str], named: bool) -> str:
    if tuple(classes) == numbered(len(classes)):
        return ""
    rows = "".join(f"| {index} | {_text(name)} |\n" for index, name in enumerate(classes))
    takes = "numbers or names" if named else "these numbers"
    return f"\n## Classes\n\n`class_labels` takes {takes}.\n\n| Label | Name |\n|---|---|\n{rows}"


def _text(text: str) -> str:
    """Escape text with character references, which are plain text in both Markdown and HTML."""
    return re.sub(r"[^\w ,'-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)
