"""CSV, JSON Lines and parquet files, streamed by Hugging Face's `datasets`: tables of labels, and shards of images.

Its builders are called directly, since `load_dataset` reports to the hub. Each file lies in a temporary folder, which
takes their lock files, and has a plain name, because they read a path as a pattern.
"""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features, IterableDataset, Value
from pyarrow.dataset import ParquetFragmentScanOptions

from ...storage.remote import is_url
from ...storage.scratch import scratch
from ..errors import PipelineError
from .captions import Column, plain
from .index import Index, Item, indexed
from .label_tables import PREVIEW_ROWS, cell_text, label_column
from .urls import download

Row = dict[str, Any]

MAX_GROUP_BYTES = 2**27

logging.getLogger("datasets.packaged_modules").setLevel(logging.CRITICAL)  # they log each error that they raise


def csv_rows(path: Path) -> Iterator[Row]:
    """Reads every value as text, so that a class may be called NA. A value beyond the header has the key ","."""
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        first = next((line for line in lines if line.strip(",; \t\n")), "")
    separator = max(",;\t", key=first.count)  # pandas' own guess fails on an empty first row
    places = [str(place) for place in range(first.count(separator) + 2)]
    table = IterableDataset.from_csv(
        str(path),
        features=Features(dict.fromkeys(places, Value("string"))),
        cache_dir=str(path.parent),
        column_names=places,
        sep=separator,
        na_filter=False,
        skipinitialspace=True,
        encoding_errors="replace",
    )
    filled = (list(row.values()) for row in _rows(table) if any(row.values()))
    header = next(filled, [])
    return (dict(zip([*header[:-1], ","], row, strict=True)) for row in filled if row != header)


def jsonl_rows(path: Path) -> Iterator[Row]:
    if path.stat().st_size:  # datasets fails on an empty file
        yield from _rows(IterableDataset.from_json(str(path), cache_dir=str(path.parent), parse_agent_traces=False))


def parquet_rows(path: Path, columns: list[str] | None = None) -> Iterator[Row]:
    """Reads rows as they are stored: images stay bytes, and classes numbers."""
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file:
        sizes = [file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)]
        # datasets holds a whole row group in memory, and pandas writes a file as a single one.
        if not sizes or max(sizes) > MAX_GROUP_BYTES:
            for batch in file.iter_batches(32, columns=columns, use_threads=False):
                yield from batch.to_pylist()
            return
    checked = ParquetFragmentScanOptions(page_checksum_verification=True)
    table = IterableDataset.from_parquet(
        str(path), columns=columns, cache_dir=str(path.parent), batch_size=32, fragment_scan_options=checked
    )
    yield from _rows(table.reshard().decode(False), 32)  # by row groups, or it reads ahead without limit


def named_parquet_rows(path: Path) -> Iterator[Row]:
    """Reads rows with the names of classes in place of their numbers."""
    classes = {column: dict(enumerate(names)) for column, names in declared_classes(path).items()}
    return (row | {column: names.get(row[column]) for column, names in classes.items()} for row in parquet_rows(path))


def declared_classes(path: Path) -> dict[str, tuple[str, ...]]:
    features = Features.from_arrow_schema(pq.read_schema(path))
    return {column: tuple(it.names) for column, it in features.items() if isinstance(it, ClassLabel)}


def _rows(table: IterableDataset, at_once: int = 1024) -> Iterator[Row]:
    for batch in table.iter(at_once):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def index_parquet(place: str, copy: Path | None, name: str, labelled: bool, chosen: Column) -> Index:
    """Indexes a shard with a column of image files' bytes, and perhaps one of labels."""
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
                yield Item(
                    f"row {number}", _content(row[images], name), cell_text(row[column], chosen) if column else ""
                )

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
