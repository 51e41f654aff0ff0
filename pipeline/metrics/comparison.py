"""Scores sets of images against one reference, in one extractor's features."""

from pathlib import Path

import torch
from torch.nn.functional import mse_loss

from ...models.autoencoder import from_uint8
from ..config.evaluate import FLOOR
from ..reporting.pictures import Samples, captions
from ..reporting.results import Results, Row
from . import adm
from .cache import Cache
from .extractor import Extractor, Features
from .image_sets import ImageSet
from .neighbours import can_search, distance_to_training
from .quality import MIN_IMAGES, Target, scores, shuffled
from .reference import Reference, require_enough

SHOWN = 40  # images in a row's grid


class Comparison:
    """Collects a row of metrics for each set of images, and the floor: the score of real images.

    `training` is the real data that the models learnt from, and is the reference unless one is given.
    `samples` is the number of images from each model, which the floor matches where there are enough.
    """

    def __init__(
        self,
        reference: Reference | None,
        training: ImageSet | None,
        samples: int,
        extractor: Extractor,
        cache: Cache,
        device: torch.device,
        floor_name: str = FLOOR,
    ) -> None:
        self.extractor, self.cache, self.device, self.floor_name = extractor, cache, device, floor_name
        self.rows: list[Row] = []
        self.pictures: dict[str, Samples] = {}
        self.notes: list[str] = []
        self.prompts: list[str] = []  # those of the pictures
        self.floor: Row | None = None
        self.training, self.usual_distance = training, 0.0
        if reference is not None:
            self._against_reference(reference, training, samples)
        else:
            assert training is not None
            self._against_training(training, samples)

    def add(self, images: ImageSet, steps: int | None = None, seconds: float | None = None) -> Row:
        row = self._row(images.name, images, self._features(images), self.target, steps)
        if self.training and self.usual_distance:
            row.metrics["novelty"] = distance_to_training(images, self.training) / self.usual_distance
        if seconds is not None:
            row.metrics["seconds_per_image"] = seconds
        self.rows.append(row)
        return row

    def results(self, timing: str | None = None) -> Results:
        name, distance = self.extractor.name, self.extractor.distance
        return Results(name, distance, self.reference, self.rows, self.floor, self.notes, timing, self.prompts)

    def save_statistics(self, path: Path, side: int) -> None:
        adm.write_statistics(path, self.target.mean, self.target.cov, self.extractor.fingerprint, side)

    def _against_training(self, images: ImageSet, samples: int) -> None:
        require_enough("the training data", images.count, 2 * MIN_IMAGES)
        features = self._features(images)
        if len(features) >= 2 * samples:
            order = shuffled(len(features))
            aside, features = features[order[:samples]], features[order[samples:]]
            self.target = Target.of(features.points, self.device)
            self.floor = self._row(self.floor_name, images, aside, self.target)
            self.notes.append(f"The floor is {samples:,} other training images, against the same reference.")
        else:
            self.target = Target.of(features.points, self.device)
            self._floor_of_halves(images, features)
        self.reference = f"{len(features):,} training images"

    def _against_reference(self, reference: Reference, training: ImageSet | None, samples: int) -> None:
        given, images = reference.usable_statistics(self.extractor), reference.images
        if images is None:
            assert given is not None
            self.target, self.reference = Target(given.mean, given.cov), f"the statistics in {reference.name}"
            self.notes.append("KID, precision and recall need the reference's images, and it has only mu and sigma.")
        else:
            features = self._features(images, 2 * MIN_IMAGES)
            self.target = Target.of(features.points, self.device, (given.mean, given.cov) if given else None)
            self.reference = f"{'the statistics and ' if given else ''}{len(features):,} images of {reference.name}"
            if training and can_search(training):
                self.usual_distance = distance_to_training(images, training)  # 0 if they are training images
            if reference.statistics and not given:
                self.notes.append("The reference's mu and sigma are another extractor's, so its images serve instead.")
        if training is not None and training.count >= MIN_IMAGES:
            training = training.first(samples)
            self.floor = self._row(self.floor_name, training, self._features(training), self.target)
            self.notes.append(f"The floor is {training.count:,} training images, against the same reference.")
        elif images is not None:
            self._floor_of_halves(images, features)
        else:
            self.notes.append("There is no floor: it needs real images.")

    def _floor_of_halves(self, images: ImageSet, features: Features) -> None:
        one, other = (features[rows] for rows in shuffled(len(features)).tensor_split(2))
        self.floor = self._row(self.floor_name, images, one, Target.of(other.points, self.device))
        self.notes.append(
            f"The floor is {len(one):,} of the reference's images against its other {len(other):,}. "
            f"Smaller sets raise {self.extractor.distance}, so a model can fall below it."
        )

    def _features(self, images: ImageSet, least: int = MIN_IMAGES) -> Features:
        features = self.cache.features(images, self.extractor, self.device)
        require_enough(images.name, len(features), least)
        return features

    def _row(self, name: str, images: ImageSet, features: Features, target: Target, steps: int | None = None) -> Row:
        self.pictures[name] = _grid_images(images)
        labelled = images.classes == self.extractor.classes
        return Row(name, len(features), steps, scores(features, target, self.extractor.head(), labelled))


def mean_square_error(images: ImageSet, others: ImageSet) -> float:
    """Between each image and the one at its place among `others`, on pixels from −1 to 1, in thousandths."""
    pairs = zip(*((image for batch, _ in it.batches() for image in batch) for it in (images, others)), strict=True)
    return 1000 * sum(float(mse_loss(from_uint8(one), from_uint8(other))) for one, other in pairs) / images.count


def _grid_images(images: ImageSet) -> Samples:
    """The first images, in the order of balanced labels where they allow it, so that columns match across rows."""
    classes = len(images.classes)
    batches, batch_labels = zip(*images.first(SHOWN * min(classes, 10)).batches(), strict=True)
    pixels, labels = torch.cat(batches), torch.cat(batch_labels)
    earlier = (labels[:, None] == labels).tril(-1).sum(1)  # images of the same class before this one
    shown = (earlier * classes + labels).argsort()[:SHOWN]
    return Samples(pixels[shown], captions(labels[shown].tolist(), images.classes))
