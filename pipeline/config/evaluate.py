from pydantic import Field

from .section import BatchSize, Section, Whole


class Evaluate(Section):
    samples: Whole = Field(10_000, ge=8, le=1_000_000, description="Images drawn from each model")
    features: str = Field("classifier", description="The feature extractor")
    batch_size: BatchSize = Field(256, description="Images drawn at a time")
