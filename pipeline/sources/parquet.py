"""Parquet as Hugging Face's `datasets` writes it: a column of image files' bytes, and perhaps one of labels."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...storage.remote import is_url
from ...storage.scratch import scratch
from ..errors import PipelineError
from .index import Index, Item, indexed
from .labels import as_text
from .rows import declared_classes, parquet_rows
from .tables import PREVIEW_ROWS, label_column, plain
from .urls import download


def index_parquet(place: str, copy: Path | None, name: str, labelled: bool, chosen: str | None) -> Index:
    declared: list[str] = []

    def items() -> Iterator[Item]:
        with scratch() as folder:
            path = folder / "shard.parquet"
            if is_url(place):
                download(place, path)  # parquet is read from its end, and not every server knows ranges
            else:
                path.symlink_to(Path(place).resolve(strict=True))
            schema, classes, column = pq.read_schema(path), declared_classes(path), None
            images = _image_column(schema, name)
            if labelled:
                others = [field.name for field in schema if not _holds_files(field.type)]
                first = list(islice(parquet_rows(path, others), PREVIEW_ROWS)) if others else []
                column = label_column({it: [row[it] for row in first] for it in others}, chosen, name, list(classes))
                declared.extend(classes.get(column or "", ()))
            for number, row in enumerate(parquet_rows(path, [images, column] if column else [images])):
                yield Item(f"row {number}", _content(row[images], name), as_text(row[column]) if column else "")

    try:
        return indexed(items(), copy)._replace(declared=tuple(declared))
    except (pa.ArrowException, ValueError, OSError) as error:
        if getattr(error, "errno", None):
            raise  # the machine's fault, not the file's
        raise PipelineError(
            f"{name} is cut short, damaged or no parquet file: {str(error).strip().rstrip('.')}. Download it again."
        ) from None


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
