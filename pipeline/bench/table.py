"""The figures, as a table and as JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from .meters import Reading

VERSION = 1
STEPS = ("loss", "regression", "adversarial")


class Row(NamedTuple):
    measure: str
    size: str
    batch: int
    reading: Reading


@dataclass
class Report:
    hardware: str
    precision: str
    torch: str
    limit: float  # FLOP/s of a large matrix product
    rows: list[Row] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def figures(self, row: Row) -> dict[str, float]:
        reading = row.reading
        figures = asdict(reading) | {
            "per_second": 1 / reading.seconds,
            "steps_per_second": 1 / (reading.seconds * row.batch) if row.measure in STEPS else None,
            "share_of_limit": reading.flops / reading.seconds / self.limit,
            "memory_ratio": reading.least_bytes and reading.peak_bytes / reading.least_bytes,
        }
        return {name: value for name, value in figures.items() if value is not None}

    def speedups(self) -> dict[str, float]:
        """The student against each other sampler, each at its best batch and without a decoder."""
        best: dict[tuple[str, str], float] = {}
        for row in sorted(self.rows, key=lambda row: -row.reading.seconds):
            best[row.measure, row.size] = row.reading.seconds
        return {
            f"{size} against {other}": best[other, theirs] / best["student", size]
            for size in dict.fromkeys(row.size for row in self.rows if row.measure == "student")
            for other, theirs in (("teacher", size), ("dit-1", "XL/2"), ("dit-25", "XL/2"))
            if (other, theirs) in best
        }

    def json(self) -> str:
        rows = [{"measure": r.measure, "size": r.size, "batch": r.batch, **self.figures(r)} for r in self.rows]
        record = {"format": "xyzflow-bench", "version": VERSION, **vars(self), "rows": rows}
        return json.dumps(record | {"speedups": self.speedups()}, indent=1)

    def table(self) -> str:
        """In Markdown."""
        head = ["Measure", "Size", "Batch", "ms each", "Per second", "Of limit", "Peak GB", "Notes"]
        cells = [head, *map(self._cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]
        title = f"{self.hardware}, {self.precision}, torch {self.torch}. Limit: {_short(self.limit / 1e12)} TFLOP/s."
        notes = [f"Student {name}: {_short(ratio)}× as fast." for name, ratio in self.speedups().items()]
        notes += [f"Skipped {name}: {why}." for name, why in self.skipped.items()]
        return "\n".join([title, "", *lines, "", *notes]).rstrip()

    def _cells(self, row: Row) -> list[str]:
        figures = self.figures(row)
        forms = {
            "memory_ratio": "{:.2f}× weights plus cache",
            "steps_per_second": "{:.3g} steps/s",
            "waiting": "{:.1%} waiting for data",
        }
        return [
            row.measure,
            row.size,
            str(row.batch),
            _short(1000 * figures["seconds"]),
            _short(figures["per_second"]),
            f"{figures['share_of_limit']:.0%}",
            f"{figures['peak_bytes'] / 1e9:.2f}",
            ", ".join(form.format(figures[name]) for name, form in forms.items() if name in figures),
        ]


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
