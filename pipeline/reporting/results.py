"""An evaluation's results, as a table, as JSON and as CSV."""

import csv
import json
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ..errors import PipelineError

VERSION = 1
RESULTS = "results.json"
SAMPLES = "samples.png"
PLOT = "quality-against-time.png"
COLUMNS = 100


def decimals(value: float) -> str:
    """Two, or four where two would hide the differences."""
    return f"{value:.4f}" if 5e-5 <= value < 0.1 else f"{value:.2f}"


METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "frechet_distance": ("{distance}", decimals),
    "inception_score": ("IS", "{:.2f}".format),
    "kid": ("KID", "{:.3g}".format),
    "precision": ("precision", "{:.3f}".format),
    "recall": ("recall", "{:.3f}".format),
    "class_accuracy": ("class", "{:.1%}".format),
    "novelty": ("novelty", "{:.2f}".format),
    "seconds_per_image": ("s/image", "{:#.3g}".format),
    "passes": ("passes", "{:.0f}".format),
    "teacher_error": ("error", decimals),
    "clip_score": ("CLIP", "{:.2f}".format),
}
"""Each metric's heading and format."""
ERROR_NOTE = "Error is the mean square against the teacher's image from the same noise: pixels ±1, in thousandths."


@dataclass(frozen=True)
class Row:
    name: str
    samples: int
    steps: int | None
    metrics: dict[str, float]  # only those that could be computed


@dataclass(frozen=True)
class Results:
    extractor: str
    distance: str  # FID for Inception, otherwise FD
    reference: str
    rows: list[Row]
    floor: Row | None
    notes: list[str]
    timing: str | None = None  # the conditions of `seconds_per_image`
    prompts: Sequence[str] = ()  # those of the pictures, in order

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        record = dict(record)
        if record.pop("version") > VERSION:
            raise PipelineError("These results were written by a newer XYZFlow. Upgrade XYZFlow.")
        floor = record["floor"] and Row(**record["floor"])
        record.update(rows=[Row(**row) for row in record["rows"]], floor=floor)
        return cls(**record)

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, self.floor] if self.floor else self.rows

    @property
    def title(self) -> str:
        return f"Features: {self.extractor}. Reference: {self.reference}."

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RESULTS).write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=2) + "\n")
        with (folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["model", "samples", "steps", *METRICS, "extractor", "reference"])
            for row in self.all_rows:
                values = map(row.metrics.get, METRICS)
                writer.writerow([row.name, row.samples, row.steps, *values, self.extractor, self.reference])

    def grid(self) -> list[tuple[str, ...]]:
        """The table's text, headings first."""
        rows = self.all_rows
        columns = [["images", *(f"{row.samples:,}" for row in rows)]]
        if any(row.steps for row in rows):
            columns.append(["steps", *(str(row.steps or "-") for row in rows)])
        for metric, (heading, form) in METRICS.items():
            if any(metric in row.metrics for row in rows):
                cells = (form(row.metrics[metric]) if metric in row.metrics else "-" for row in rows)
                columns.append([heading.format(distance=self.distance), *cells])
        names = ["model", *(f"{row.name} (floor)" if row is self.floor else row.name for row in rows)]
        return list(zip(names, *columns, strict=True))

    def all_notes(self) -> list[str]:
        notes = [*self.notes, *[ERROR_NOTE] * any("teacher_error" in row.metrics for row in self.all_rows)]
        return notes + ([f"Timed on {self.timing}."] if self.timing else [])

    def table(self) -> str:
        """The table as plain text, 100 columns wide at most."""
        grid = self.grid()
        lines = aligned(grid) if len(aligned(grid)[0]) <= COLUMNS else aligned(grid, " ")
        if len(lines[0]) > COLUMNS:  # the last columns go below
            lines = [*aligned([row[:-3] for row in grid], " "), "", *aligned([(row[0], *row[-3:]) for row in grid])]
        wrapped = (textwrap.fill(text, COLUMNS) for text in self.all_notes())
        return "\n".join([textwrap.fill(self.title, COLUMNS), "", *lines, "", *wrapped])


def aligned(grid: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    """A table's lines, with the first column aligned left and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    return [gap.join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in grid]
