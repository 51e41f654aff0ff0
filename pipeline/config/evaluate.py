import re
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator

from .section import BatchSize, Section, Steps, Whole, listed

ModelName = Literal["teacher", "undistilled", "dpm-solver++", "unipc", "fitted", "regression", "adversarial"]
MODELS: tuple[ModelName, ...] = get_args(ModelName)
BASELINES: tuple[ModelName, ...] = ("dpm-solver++", "unipc", "fitted")
"""The rows that only a student that is the teacher's own network has."""
FLOOR = "real data"
NAME_LENGTH = 17
TRAINING_REFERENCE = 50_000


class Evaluate(Section):
    samples: Whole = Field(10_000, ge=8, le=1_000_000, description="Images sampled from each model")
    models: Annotated[tuple[ModelName, ...], BeforeValidator(listed)] = Field(
        MODELS, min_length=1, description="The table's rows; by default all that the config has"
    )
    prompts: str | None = Field(None, min_length=1, description="A file of prompts; by default those held out")
    prompt_column: str | None = Field(None, min_length=1, description="Its column of prompts, if it is a table")
    clip: str | None = Field("auto", min_length=1, description="The CLIP score's model; `auto` is one if it can be had")
    schedule: Steps | None = Field(None, description="What the students are sampled with; by default their own")
    others: dict[str, str] = Field({}, max_length=32, description="More rows: a name, and a folder or .npz of samples")
    features: str = Field(
        "auto",
        min_length=1,
        description="`classifier`, `inception` or its .pth file, `dinov2` or its hub name; `auto` goes by the images",
    )
    reference: str | None = Field(None, description="ADM's .npz or a data source; by default the training images")
    training_images: Whole = Field(
        TRAINING_REFERENCE, ge=8, le=1_000_000, description="The most training images in the default reference"
    )
    save_samples: bool = Field(False, description="Write each model's samples as an .npz in ADM's format")
    batch_size: BatchSize = Field(256, description="Images that a process samples at a time")

    @field_validator("models")
    @classmethod
    def _in_order(cls, models: tuple[ModelName, ...]) -> tuple[ModelName, ...]:
        return tuple(name for name in MODELS if name in models)

    @field_validator("others")
    @classmethod
    def _plain_names(cls, others: dict[str, str]) -> dict[str, str]:
        """A name becomes a file's name and a spreadsheet's cell."""
        taken = {*MODELS, FLOOR, "reference"} - {*BASELINES}  # the stage checks those, where it has them
        for name in others:
            if not re.fullmatch(r"\w[\w ()+-]*", name) or len(name) > NAME_LENGTH:
                raise ValueError(
                    f"the name {name!r} must be up to {NAME_LENGTH} letters, digits, spaces and ( ) + - _, "
                    "and start with a letter or digit"
                )
            if name.casefold() in taken:
                raise ValueError(f"the name {name!r} is taken by another row")
            taken.add(name.casefold())
        return others
