"""Whether samples copy training images. It goes by pixels, in which no loss has been fitted to single images."""

import torch

from .image_sets import ImageSet

ASKED = 2000
MAX_TRAINING_VALUES = 2**28
"""Larger training sets would take longer to search than all the rest of an evaluation."""


def can_search(training: ImageSet) -> bool:
    channels, height, width = training.shape
    return training.count * channels * height * width <= MAX_TRAINING_VALUES


def distance_to_training(images: ImageSet, training: ImageSet) -> float:
    """The median, over the first images, of the distance to the nearest training image."""
    asked = torch.cat([batch for batch, _ in images.first(ASKED).batches()]).flatten(1).double()
    nearest = [torch.cdist(asked, batch.flatten(1).double()).amin(1) for batch, _ in training.batches()]
    return float(torch.stack(nearest).amin(0).median())
