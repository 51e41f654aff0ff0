"""Captions as a data set writes them."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

NAMES = ("prompt", "caption", "text", "prompts", "captions", "txt", "description", "sentence")


class Captions(NamedTuple):
    """In place of the name of a column of classes, it asks a source for its captions."""

    column: str | None


Column = str | Captions | None


def plain(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().casefold())


def caption_column(columns: Iterable[str], chosen: str | None) -> str | None:
    named = {plain(column): column for column in columns}
    return next((named[name] for name in ([plain(chosen)] if chosen else NAMES) if name in named), None)


def caption_text(value: object) -> str:
    """One spelling, whatever the file's format. Of several captions, the first."""
    if isinstance(value, list | tuple):
        value = value[0] if value else None
    if isinstance(value, dict | bytes):
        raise ValueError(f"a caption is {str(value)[:40]}, which is no text")
    return "" if value is None or value != value else unicodedata.normalize("NFC", " ".join(str(value).split()))
