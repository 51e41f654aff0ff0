from typing import Literal

from pydantic import Field

from ..stopping import CHECKPOINT_GRACE
from .section import BatchSize, Real, Section, Whole


class Compute(Section):
    """How the work is done. None of it is part of an artifact's key."""

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto`, `cpu` or `cuda`")
    precision: Literal["auto", "float32", "bfloat16"] = Field("auto", description="`auto` is bfloat16 where native")
    processes: Whole = Field(1, ge=1, le=1024, description="Processes that a flow launches for a stage")
    micro_batch: BatchSize | None = Field(None, description="Samples a process holds at once; gradients accumulate")
    recompute: bool = Field(False, description="Activation checkpointing: less memory, a third more time")
    fan_out: Whole = Field(1, ge=1, le=1024, description="Prefect runs that share generation, or a study")
    grace_period: Real = Field(CHECKPOINT_GRACE, ge=0, le=86_400, description="Seconds from SIGTERM to SIGKILL")
    timeout: Real = Field(300.0, ge=1, le=86_400, description="Seconds that a process may be silent, or stall a step")
