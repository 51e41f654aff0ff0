"""The rows of a CSV, JSON Lines or parquet file, streamed by Hugging Face's `datasets`.

Its builders are called directly, since `load_dataset` reports to the hub. Each file lies in a temporary folder, which
takes their lock files, and has a plain name, because they read a path as a pattern.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import ClassLabel, Features, IterableDataset, Value
from pyarrow.dataset import ParquetFragmentScanOptions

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
