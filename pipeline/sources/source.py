"""`data.source` as one sequence of labelled images, whatever kind of files it names."""

import hashlib
import os
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from ...models.labels import numbered
from ..config.data import Data
from ..errors import PipelineError
from .class_names import labels_by_name, labels_for_names, read_class_names
from .collection import Collection
from .decoding import fit
from .finding import find_collection
from .urls import shown


class Source:
    """The order is fixed, and every stretch from its start holds each class in proportion."""

    def __init__(self, data: Data) -> None:
        if data.source is None:
            raise PipelineError("There are no real images to read. Set data.source.")
        self.name, self.pad = shown(data.source), data.pad
        try:
            self._collection = find_collection(data.source, data.labelled, data.label_column)
        except OSError as error:
            raise self.cannot_read(error) from None
        self.labelled = data.labelled and self._collection.names is not None
        if self.labelled:
            self.classes, labels = _classes_and_labels(self._collection, data)
        else:
            self.classes, labels = numbered(1), np.zeros_like(self._collection.labels)
        self._order = _mixed(labels)[: data.limit]
        self.labels = labels[self._order].astype(np.int64)
        self.reported: set[str] = set()  # unreadable images that the user has been told of

    def __len__(self) -> int:
        return len(self._order)

    @cached_property
    def fingerprint(self) -> str:
        """Of the images, their labels and their order. Moving, copying or touching the files leaves it as it is."""
        try:
            digest = hashlib.sha256(self._collection.digest().encode())
        except OSError as error:
            raise self.cannot_read(error) from None
        for array in self._order, self.labels:
            digest.update(array.astype("<i8").data)
        return digest.hexdigest()

    def pixels(self, position: int, image_shape: tuple[int, ...]) -> np.ndarray:
        """uint8 (C, H, W). Raises `Unreadable`."""
        try:
            return fit(self._collection.image(int(self._order[position])), image_shape, self.pad)
        except OSError as error:
            raise self.cannot_read(error) from None

    def item_name(self, position: int) -> str:
        return os.fsencode(self._collection.item_name(int(self._order[position]))).decode(errors="backslashreplace")

    def cannot_read(self, error: OSError) -> PipelineError:
        return PipelineError(
            f"Cannot read {error.filename or self.name}: {error.strerror}. Make it readable, and run again."
        )


def open_source(data: Data) -> Source:
    """A process lists each source once."""
    return _opened(data, Path.cwd())


@lru_cache(maxsize=8)
def _opened(data: Data, relative_to: Path) -> Source:
    return Source(data)


def _classes_and_labels(collection: Collection, data: Data) -> tuple[tuple[str, ...], np.ndarray]:
    assert collection.names is not None
    if data.class_names is None:
        return collection.names, collection.labels
    classes = read_class_names(data.class_names)
    names = tuple(name for name, _ in classes)
    if not collection.numbered:
        return names, np.array(labels_for_names(collection.names, classes), np.int32)[collection.labels]
    if (labels := labels_by_name(collection.names, classes)) is not None:
        return names, np.array(labels, np.int32)[collection.labels]
    if len(collection.names) > len(names):
        raise PipelineError(
            f"{shown(data.source or '')} has labels up to {len(collection.names) - 1}, but data.class_names lists "
            f"{len(names)} classes. Name every label from 0 on."
        )
    return names, collection.labels


def _mixed(labels: np.ndarray) -> np.ndarray:
    """A shuffle in which the k-th of a class's n items lies (k + ½) / n of the way along."""
    shuffled = np.random.RandomState(0).permutation(len(labels))  # NumPy promises never to change this stream
    counts = np.bincount(labels)
    place = np.empty(len(labels))
    place[np.argsort(labels[shuffled], kind="stable")] = np.concatenate([(np.arange(n) + 0.5) / n for n in counts])
    return shuffled[np.argsort(place, kind="stable")]
