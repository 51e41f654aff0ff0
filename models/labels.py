"""Class labels as users give them: numbers or names."""

import difflib
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .errors import ModelError

Labels = int | str | Sequence[int | str] | Tensor


def numbered(count: int) -> tuple[str, ...]:
    """Names for classes that have none. A model without classes has the one label 0."""
    return tuple(map(str, range(count)))


def label_indices(labels: Labels, classes: Sequence[str]) -> Tensor:
    """A name matches in any case and with _ as a space, whole or as one of its comma-separated synonyms.

    One text, such as "3,7", lists several labels, unless it is the whole name of a class.
    """
    items = labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(items, str):
        items = [items] if plain_name(items) in map(plain_name, classes) else [*filter(str.strip, items.split(","))]
    elif not isinstance(items, Iterable):
        items = [items]
    return torch.tensor([_index(label, classes) for label in items], dtype=torch.long)


def misplaced(names: Sequence[str], classes: Sequence[str]) -> tuple[int, int] | None:
    """The place of a name in `names`, and its other place in `classes`, if the two lists disagree on their order."""
    if tuple(classes) == numbered(len(classes)) and set(names) != set(classes):
        return None  # 1 to 10 may well name the labels 0 to 9
    pairs = [(_synonyms(name), _synonyms(known)) for name, known in zip(names, classes, strict=True)]
    unmatched = {label: pair for label, pair in enumerate(pairs) if not pair[0] & pair[1]}
    places = {synonym: label for label, (_, known) in unmatched.items() for synonym in known}
    moved = ((label, places[name]) for label, (given, _) in unmatched.items() for name in given if name in places)
    return next(moved, None)


def _index(label: int | str, classes: Sequence[str]) -> int:
    if isinstance(label, str):
        return _named(label.strip(), classes)
    try:
        index = operator.index(label)
    except TypeError:
        raise ModelError(f"A label is a class's number or name, not {label!r}.") from None
    if not 0 <= index < len(classes):
        known = "no classes: use label 0" if len(classes) == 1 else f"labels 0 to {len(classes) - 1}"
        raise ModelError(f"Label {index} is out of range. This model has {known}.")
    return index


def _named(name: str, classes: Sequence[str]) -> int:
    if name in classes:
        return classes.index(name)
    if name.removeprefix("-").isdecimal():
        return _index(int(name), classes)
    synonyms = list(map(_synonyms, classes))
    matches = [index for index, names in enumerate(synonyms) if plain_name(name) in names]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ModelError(f"{name!r} names classes {', '.join(map(str, matches))}. Give the number that you mean.")
    close = difflib.get_close_matches(plain_name(name), sorted(set().union(*synonyms)), n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else f"Its classes begin: {', '.join(classes[:10])}."
    raise ModelError(f"This model has no class {name!r}. {hint}")


def _synonyms(name: str) -> set[str]:
    return set(map(plain_name, [name, *name.split(",")]))


def plain_name(name: str) -> str:
    return name.casefold().replace("_", " ").strip()
