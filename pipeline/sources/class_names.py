"""`data.class_names`: the label space, and where a source's own classes lie in it."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..errors import PipelineError
from .collection import MAX_CLASSES

MAX_BYTES = 16 * 2**20

_WORDNET = re.compile(r"(n\d{8})(?:[\s,:]+(.*))?")


class ClassName(NamedTuple):
    name: str
    wordnet: str | None  # ImageNet's folders are named by it


def read_class_names(given: str | tuple[str, ...]) -> list[ClassName]:
    lines = _lines(Path(given).expanduser()) if isinstance(given, str) else given
    classes = []
    for line in filter(None, (unicodedata.normalize("NFC", " ".join(line.split())) for line in lines)):
        match = _WORDNET.fullmatch(line)
        classes.append(ClassName(match[2] or match[1], match[1]) if match else ClassName(line, None))
    if not 1 <= len(classes) <= MAX_CLASSES:
        raise PipelineError(f"data.class_names lists {len(classes):,} classes. Give 1 to {MAX_CLASSES:,}, one a line.")
    plain = [name for name, wordnet in classes if wordnet is None]
    if 0 < len(plain) < len(classes):  # a title would shift every label by one
        raise PipelineError(f"In data.class_names, {plain[0][:80]!r} has no WordNet id, as others have. Remove it.")
    return classes


def labels_for_names(own: tuple[str, ...], classes: list[ClassName]) -> list[int]:
    """By name. Where no name matches, in order if there are as many names as classes, or else by their numbers."""
    matches = dict(zip(own, _matches(own, classes), strict=True))
    if not any(matches.values()):
        numbers = all(name.isdecimal() for name in own)
        if len(own) == len(classes) and (numbers or not any(wordnet for _, wordnet in classes)):
            return list(range(len(own)))
        if numbers and max(map(int, own)) < len(classes):
            return [int(name) for name in own]
    for name, labels in matches.items():
        if len(labels) != 1:
            problem = f"{len(labels)} classes" if labels else f"none of the {len(classes):,} classes"
            raise PipelineError(
                f"The source's class {name} matches {problem} in data.class_names. List it once, or rename the class."
            )
    return [min(labels) for labels in matches.values()]


def labels_by_name(own: tuple[str, ...], classes: list[ClassName]) -> list[int] | None:
    """For a source that both numbers and names its classes. None unless every name is listed, once."""
    matches = _matches(own, classes)
    if all(name.isdecimal() for name in own) or any(len(labels) != 1 for labels in matches):
        return None
    return [min(labels) for labels in matches]


def _matches(own: tuple[str, ...], classes: list[ClassName]) -> list[set[int]]:
    exact, loose = defaultdict(set), defaultdict(set)
    for label, (name, wordnet) in enumerate(classes):
        exact[wordnet or name].add(label)
        loose[_plain(name)].add(label)
    return [exact[name] or loose[_plain(name)] for name in own]


def _plain(name: str) -> str:
    return name.casefold().replace("_", " ")


def _lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise PipelineError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for data.class_names.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise PipelineError(
            f"Cannot read data.class_names {path}: {error.strerror}. Give a file, or a list such as [cat, dog]."
        ) from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or path.suffix.lower() in (".json", ".yaml", ".yml", ".csv", ".tsv"):
        raise PipelineError(f"data.class_names {path} is not plain UTF-8 text. Save it as that, with one class a line.")
    return text.splitlines()
