"""The section of fine-tuning: the keys that all losses share, and each loss's own."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from ..training.losses.table import LOSSES, PluginLoss, loss_named
from .method import Training
from .section import BatchSize, Count, CountOrZero, Whole, named_or_plugin


class FineTuningSettings(Training):
    steps: CountOrZero = Field(40_000, description="Training steps; 0 skips the stage")
    batch_size: BatchSize = Field(48, description="Samples a step, over all processes")
    validate_every: Count = Field(1000, description="Steps between the candidates for the best weights")
    validation_samples: Whole = Field(2048, ge=8, le=20_000, description="Images behind each validation score")
    loss: Annotated[str, named_or_plugin(LOSSES)] = Field("hinge", description="`hinge` is the paper's GAN")

    CADENCE: ClassVar[set[str]] = {"checkpoint_every", "log_every"}

    def recipe(self) -> dict[str, Any]:
        shared = self.model_dump(mode="json", include=FineTuningSettings.model_fields.keys() - self.CADENCE)
        return shared | self.origin() | loss_named(self.loss).key(self)

    @model_validator(mode="before")
    @classmethod
    def _rates_of_the_loss(cls, given: Any) -> Any:
        return loss_named(given.get("loss", "hinge")).rates | given if isinstance(given, dict) else given


class Adversarial(*(loss.Settings for loss in (*LOSSES.values(), PluginLoss)), FineTuningSettings):  # type: ignore[misc]
    """It takes the keys of every loss, so that one config can serve a comparison of them."""
