"""Which column of a table holds the classes."""

import logging
import re
from collections.abc import Mapping, Sequence

from ..errors import PipelineError
from .labels import OR_UNLABELLED, as_text

log = logging.getLogger(__name__)

GLANCE = 1000  # rows

_LABELS = ("label", "labels", "cls", "class", "fine_label", "class_name", "category")
_OTHER_THINGS = re.compile(
    r"(.*_)?(text|caption|prompt|description|title|tag|url|path|file|filename|key|seed|width|height|size|resolution"
    r"|channel|format|mode|split|set|subset|fold|source|licen[cs]e|author|date|time|timestamp|score|status|note)s?(_.*)?"
    r"|id|index|idx|"
)


def plain(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().casefold())


def label_column(
    sample: Mapping[str, Sequence[object]], chosen: str | None, table: str, declared: Sequence[str] = ()
) -> str | None:
    """`sample` has the first values of each column but the image's. The table calls `declared` columns classes."""
    columns = {plain(column): column for column in sample}
    if chosen is not None:
        if plain(chosen) not in columns:
            raise PipelineError(
                f"{table} has no column {chosen}, which data.label_column names. It has: {', '.join(sample) or 'none'}."
            )
        return columns[plain(chosen)]
    known = [columns[name] for name in _LABELS if name in columns]
    if known and (not declared or known[0] in declared or plain(known[0]) == "label"):
        return known[0]
    likely = list(declared) or [
        column for column, values in sample.items() if not _OTHER_THINGS.fullmatch(plain(column)) and _repeat(values)
    ]
    if not likely:
        return None
    if len(declared) == 1 or len(sample) == 1:
        log.info("Taking the classes from the column %s of %s.", likely[0], table)
        return likely[0]
    raise PipelineError(
        f"{table} has no column named label, but {' or '.join(likely[:5])} may hold classes. Rename the right one to "
        f"label, set data.label_column={likely[0]}, {OR_UNLABELLED}"
    )


def _repeat(values: Sequence[object]) -> bool:
    """As classes do, and captions, measurements and serial numbers do not."""
    texts = [text for value in values if isinstance(value, str | int) and (text := as_text(value))]
    return 0 < len(set(texts)) <= 0.9 * len(texts) and not any(re.fullmatch(r"-?\d*\.\d+", text) for text in texts)
