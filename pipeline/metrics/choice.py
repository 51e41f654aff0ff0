"""What `evaluate.features` may name, and which extractor suits when it names none."""

from pathlib import Path

from ..errors import PipelineError
from .image_sets import Shape
from .pretrained import DINOV2, Dinov2, Inception
from .reference import Reference

SMALL = 64
"""Up to this side, the classifier sees enough of an image."""


def pretrained_extractor(features: str, shape: Shape, reference: Reference | None) -> Inception | Dinov2 | None:
    """None stands for the classifier, which has yet to be trained. What cannot work is refused."""
    statistics = reference.statistics if reference else None
    if features == "auto":
        adm = statistics is not None and statistics.extractor is None
        features = "inception" if adm or shape[1] > SMALL else "classifier"
    extractor = _named(features)
    if extractor is not None and shape[0] not in (1, 3):
        raise PipelineError(
            f"{extractor.name} takes grey or RGB images, and these have {shape[0]} channels. "
            "Give the teacher its autoencoder, or use the features `classifier`."
        )
    # A classifier's own statistics can be told from another's only once it is trained.
    if reference and not (extractor is None and statistics and statistics.extractor):
        reference.usable_statistics(extractor)
    return extractor


def _named(features: str) -> Inception | Dinov2 | None:
    if features.lower() == "classifier":
        return None
    if features.lower() == "inception":
        return Inception(None)
    if features.lower() == "dinov2":
        return Dinov2(DINOV2)
    if features.lower().endswith((".pth", ".pt")):
        return Inception(Path(features).expanduser())
    if "/" in features or Path(features).is_dir():
        return Dinov2(features)
    raise PipelineError(
        f"There are no features {features!r}. Use auto, classifier, inception, a .pth file of Inception's "
        "weights, dinov2, or a DINOv2 model's hub name or folder."
    )
