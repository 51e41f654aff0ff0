"""Scores any samples against any reference, with no config and no model."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...models.fast.hardware import best_device
from ...storage.artifacts import Workdir
from ...storage.folder import Folder
from ...storage.remote import shown
from ...storage.scratch import scratch
from ..config.evaluate import FLOOR, NAME_LENGTH
from ..errors import PipelineError
from ..metrics import adm
from ..metrics.cache import Cache
from ..metrics.choice import examples_in, pretrained_extractor
from ..metrics.comparison import Comparison
from ..metrics.image_sets import open_images
from ..metrics.reference import Reference, require_enough
from ..reporting.plots import save_pictures
from ..reporting.results import Results
from ..sources.decoding import Unreadable
from ..sources.finding import find_collection
from ..sources.source import reading

INSPECTED = 32
"""Images of a folder that are looked at to learn their size."""


def score(
    samples: Sequence[str],
    reference: str,
    features: str = "auto",
    *,
    size: int | None = None,
    pad: bool = False,
    out: str | None = None,
    workdir: str | None = None,
) -> Results:
    """Each of `samples`, and `reference`, is an `.npz`, an `.npy` or a data source, such as a folder of images.

    Images are compared at the size of the first samples, or at `size`. `pad` is as `data.pad`.
    `out` receives the results and pictures, and `workdir` keeps features for the next call.
    """
    if not samples:
        raise PipelineError("Name at least one folder or .npz of samples.")
    side = _side(samples[0]) if size is None else size
    if not 2 <= side <= adm.MAX_SIDE:
        raise PipelineError(f"The size is a side from 2 to {adm.MAX_SIDE:,} pixels, not {side}.")
    shape = (3, side, side)
    sets = [open_images(name, source, shape, pad) for name, source in zip(_names(samples), samples, strict=True)]
    for source, images in zip(samples, sets, strict=True):
        require_enough(shown(source), images.count)
    target = Reference.open(reference, shape, pad)
    real = target.images
    pretrained = pretrained_extractor(features, shape, target, lambda: examples_in(real) if real else None)
    if pretrained is None and real is None:
        raise PipelineError(f"The classifier learns from the reference's images, and {target.name} has none.")

    with scratch() as temporary:
        cache = Cache(Workdir(workdir or temporary / "cache"))
        extractor = pretrained or cache.classifier(real)  # type: ignore[arg-type]
        comparison = Comparison(target, None, sets[0].count, extractor, cache, best_device())
        for images in sets:
            comparison.add(images)
        results = comparison.results()
        if out is not None:
            draft = temporary / "out"
            results.save(draft)
            save_pictures(results, comparison.pictures, draft)
            comparison.save_statistics(draft / "statistics.npz", shape[1])
            Folder(out).upload(draft)
    return results


def _side(source: str) -> int:
    sizes: set[tuple[int, ...]] = set()
    if adm.is_array_file(source):
        sizes.add(adm.image_layout(Path(source).expanduser())[1][1:])
    else:
        with reading(shown(source)):
            collection = find_collection(source, False)
            count = len(collection.labels)
            for index in range(0, count, -(-count // INSPECTED)):
                with suppress(Unreadable):
                    sizes.add(collection.image(index).size)
    sides = {side for size in sizes for side in size}
    if len(sides) != 1:
        raise PipelineError(
            f"The images in {shown(source)} are not squares of one size. Give the size to compare them at: --size."
        )
    return sides.pop()


def _names(sources: Sequence[str]) -> list[str]:
    """Names that are safe in files and spreadsheets, and that differ."""
    names: list[str] = []
    for source in map(shown, sources):
        stem = Path(source).stem if adm.is_array_file(source) else Path(source).resolve().name
        base = name = re.sub(r"[^\w ()+-]", "_", stem).lstrip(" ()+-")[:NAME_LENGTH] or "samples"
        number = 1
        while name.casefold() in map(str.casefold, [FLOOR, *names]):
            number += 1
            name = f"{base[: NAME_LENGTH - 4]} {number}"
        names.append(name)
    return names
