"""Parquet as Hugging Face's `datasets` writes it: a column of image files' bytes, and perhaps one of labels."""

import hashlib
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features

from ..errors import PipelineError
from .columns import GLANCE, label_column, plain
from .index import Index
from .labels import as_text, encoded

_ROWS_AT_ONCE = 32


def unpack_parquet(path: Path, copy: Path, name: str, labelled: bool, chosen: str | None) -> Index:
    """Writes the images to `copy` end to end. Parquet itself gives one row only by decoding hundreds."""
    try:
        with _opened(path) as table, copy.open("wb") as out:
            images, classes = _image_column(table.schema_arrow, name), _class_names(table)
            column = None
            if labelled:
                others = [it for it in table.schema_arrow.names if not _holds_files(table.schema_arrow.field(it).type)]
                first = list(islice(_rows(table, others), GLANCE))
                column = label_column({it: [row[it] for row in first] for it in others}, chosen, name, list(classes))
            places, texts, digest = array("q"), [], hashlib.sha256()
            for number, row in enumerate(_rows(table, [images, column] if column else [images])):
                content = _content(row[images], name)
                places.extend((number, out.tell(), len(content)))
                out.write(content)
                digest.update(hashlib.sha256(content).digest())
                texts.append(as_text(row[column]) if column else "")
    except (pa.ArrowException, ValueError, OSError) as error:
        if getattr(error, "errno", None):
            raise  # the machine's fault, not the file's
        raise PipelineError(
            f"{name} is cut short, damaged or no parquet file: {str(error).strip().rstrip('.')}. Download it again."
        ) from None
    declared = classes.get(column or "", ())
    return Index(np.array(places, np.int64).reshape(-1, 3), digest.digest(), encoded(texts), declared=declared)


def named_rows(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """With the names of classes in place of their numbers."""
    table = _opened(file)
    classes = {column: dict(enumerate(names)) for column, names in _class_names(table).items()}
    for row in _rows(table, None):
        yield row | {column: names.get(row[column]) for column, names in classes.items()}


def _opened(file: Path | BinaryIO) -> pq.ParquetFile:
    """A page at a time. By default a whole row group is read, which may be the whole file."""
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def _rows(table: pq.ParquetFile, columns: list[str] | None) -> Iterator[dict[str, Any]]:
    for batch in table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
        yield from batch.to_pylist()


def _class_names(table: pq.ParquetFile) -> dict[str, tuple[str, ...]]:
    features = Features.from_arrow_schema(table.schema_arrow)
    return {column: tuple(it.names) for column, it in features.items() if isinstance(it, ClassLabel)}


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        return True
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _image_column(schema: pa.Schema, name: str) -> str:
    columns = [field.name for field in schema if _holds_files(field.type)]
    columns = [column for column in columns if plain(column) in ("image", "img")] or columns
    if len(columns) != 1:
        raise PipelineError(
            f"{name} has {len(columns)} columns of image files among its columns {', '.join(schema.names)}. "
            "It needs one named image, which holds each file's bytes."
        )
    return columns[0]


def _content(cell: bytes | dict[str, Any] | None, name: str) -> bytes:
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"] is None and cell.get("path"):
        raise PipelineError(f"{name} holds only the paths of its images. Give the folder of the images instead.")
    return cell["bytes"] or b""
