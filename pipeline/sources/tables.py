"""Files that list images with their labels: Hugging Face's metadata files, and StyleGAN's and EDM's dataset.json."""

import csv
import io
import json
import logging
import posixpath
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from ..errors import PipelineError
from .columns import GLANCE, label_column, plain
from .labels import OR_UNLABELLED, Labels, as_text, encoded

log = logging.getLogger(__name__)

Row = dict[str, Any]

_FILE_COLUMNS = (
    "file_name", "image_file_name", "filename", "file", "file_path", "filepath", "path", "image_path", "image_name",
    "image", "img",
)  # fmt: skip
_TITLE_LINES = 20
_SURPLUS = "\0"  # marks a row that is longer than the header


def is_table_name(name: str) -> bool:
    return posixpath.basename(name).lower() in _READERS


def listed_labels(
    images: Iterable[str], tables: Iterable[str], opened: Callable[[str], BinaryIO], root: str, column: str | None
) -> Labels | None:
    """All paths start at `root`. None where no table gives a label, as when they hold only captions."""
    top, labels = posixpath.basename(root), dict[str, str]()
    for table in tables:
        shown = posixpath.normpath(f"{root}/{table}")
        with opened(table) as file:
            for name, label in _labelled_files(file, shown, column):
                path = _tidy(f"{top}/{posixpath.dirname(table)}/{name}")
                if name.startswith(f"{root}/"):
                    path = _tidy(top + name.removeprefix(root))
                if table.startswith("../") and not path.startswith(f"{top}/"):
                    continue  # of another split
                if labels.setdefault(path, sys.intern(label)) != label:
                    raise PipelineError(
                        f"{shown} gives {name} the label {label}, but it already has the label {labels[path]}. "
                        f"Keep one, {OR_UNLABELLED}"
                    )
    if not labels and column is not None:
        raise PipelineError(
            f"data.label_column is set, but no metadata file in {root} gives labels. Add a metadata.csv with the "
            f"columns file_name and {column}, or set data.label_column=null."
        )
    if not labels:
        return None
    found = encoded(labels.pop(_tidy(f"{top}/{image}"), "") for image in images)
    if not found.values:
        raise PipelineError(
            f"{shown} lists none of the images in {root}: there is no {next(iter(labels))}. Give each image's path "
            f"from the table's folder, with its suffix, {OR_UNLABELLED}"
        )
    if labels:
        log.warning("%s lists %s images that are not there, such as %s.", shown, f"{len(labels):,}", next(iter(labels)))
    return found


def _tidy(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def _labelled_files(file: BinaryIO, table: str, chosen: str | None) -> Iterator[tuple[str, str]]:
    try:
        rows = _READERS[posixpath.basename(table).lower()](file)
        if not (first := list(islice(rows, GLANCE))):
            if table.lower().endswith("dataset.json"):
                return
            raise ValueError("it has no rows")
        sample = {column: [row.get(column) for row in first] for column in dict.fromkeys(chain(*first))}
        files = _file_column(sample)
        others = {name: values for name, values in sample.items() if name not in (files, _SURPLUS)}
        if (column := label_column(others, chosen, table)) is None:
            return
        if files is None:
            raise ValueError("it has no header with the column file_name")
        for row in chain(first, rows):
            if _SURPLUS in row:
                raise ValueError(f"the row of {row[files]} has more values than the header, so it may lack quotes")
            if label := as_text(row.get(column)):
                label.encode()  # the bytes of another encoding do harm only here
                yield str(row.get(files) or "").strip(), label
    except (ValueError, RecursionError, csv.Error) as error:
        problem = "it is not UTF-8 text" if isinstance(error, UnicodeError) else str(error).rstrip(".")
        raise PipelineError(f"Cannot read {table}: {problem}. Mend it, {OR_UNLABELLED}") from None


def _file_column(columns: Iterable[str]) -> str | None:
    named = {plain(column): column for column in columns}
    return next((named[name] for name in _FILE_COLUMNS if name in named), None)


def _csv(file: BinaryIO) -> Iterator[Row]:
    """Every value stays text, so that a class may be called NA or null. A title above the header is passed over."""
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="") as lines:
        start = list(islice(lines, _TITLE_LINES))
        if "\0" in "".join(start):
            raise UnicodeError
        headers = [
            (number, mark, header)
            for number, line in enumerate(start)
            for mark in ",;\t|"
            if len(header := next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])) > 1
        ]
        number, mark, header = next(chain((it for it in headers if _file_column(it[2])), headers), (0, ",", [""]))
        for row in csv.reader(chain(start[number + 1 :], lines), delimiter=mark, skipinitialspace=True):
            if row != header and "".join(row).strip():
                surplus = {_SURPLUS: True} if "".join(row[len(header) :]).strip() else {}
                yield dict(zip(header, row, strict=False)) | surplus


def _jsonl(file: BinaryIO) -> Iterator[Row]:
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line.strip() or "{}")
            except json.JSONDecodeError:
                row = None
            if not isinstance(row, dict):
                raise ValueError(f"line {number:,} is no JSON object")
            if row:
                yield row


def _parquet(file: BinaryIO) -> Iterator[Row]:
    from .parquet import named_rows

    return named_rows(file)


def _stylegan(file: BinaryIO) -> Iterator[Row]:
    """{"labels": [[path, label], ...]}, or null for the list. Other programs use the file's name for other things."""
    content = file.read()
    record = json.loads(content) if b'"labels"' in content.replace(b"\0", b"") else None
    pairs = record.get("labels") if isinstance(record, dict) else None
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        yield from ({"file_name": name, "label": label} for name, label in pairs)


_READERS: dict[str, Callable[[BinaryIO], Iterator[Row]]] = {
    "metadata.csv": _csv,
    "metadata.jsonl": _jsonl,
    "metadata.parquet": _parquet,
    "dataset.json": _stylegan,
}
