"""A study's rows, each over its seeds: as a table and as CSV."""

import csv
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from ..metrics.evaluated_models import STUDENTS
from ..reporting.overview import best_of, verdict
from ..reporting.results import ERROR_NOTE, METRICS, Row, aligned
from .cell_results import CellResult, scored_teacher
from .cells import Cell, Sweep
from .definition import StudyRow

COLUMNS = METRICS | {
    "held_out_loss": ("step error", "{:.1e}".format),
    "rollout_error": ("image error", "{:.1e}".format),
}
BRIEF = ("frechet_distance", "recall", "class_accuracy", "rollout_error", "teacher_error", "seconds_per_image")
"""The metrics that are printed, few enough to fit a terminal."""


def spread(values: list[float]) -> tuple[float, float | None]:
    """The mean, and the standard deviation if there are several."""
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def _mean_row(name: str, seeds: list[Row]) -> Row:
    shared = [metric for metric in seeds[0].metrics if all(metric in row.metrics for row in seeds)]
    means = {metric: statistics.fmean(row.metrics[metric] for row in seeds) for metric in shared}
    return Row(name, seeds[0].samples, seeds[0].steps, means)


@dataclass(frozen=True)
class Line:
    """One row of the study, with the results of its seeds."""

    row: StudyRow
    cells: list[Cell]  # those that finished
    finished: list[CellResult]

    def values(self, metric: str) -> list[float]:
        return [result.metrics[metric] for result in self.finished if metric in result.metrics]

    def mean(self, metric: str) -> float:
        return statistics.fmean(self.values(metric))

    def means(self) -> Row:
        return _mean_row(
            self.row.name, [Row("", it.results.rows[0].samples, it.steps, it.metrics) for it in self.finished]
        )

    def shown(self, metric: str, form: Callable[[float], str]) -> str:
        if not (values := self.values(metric)):
            return "-"
        return " ± ".join(form(value) for value in spread(values) if value is not None)


@dataclass(frozen=True)
class Summary:
    sweep: Sweep
    finished: dict[str, CellResult]  # by the cell's name
    failures: dict[str, str]

    @cached_property
    def lines(self) -> list[Line]:
        """Rows with a finished cell."""
        groups: dict[str, list[Cell]] = {row.name: [] for row in self.sweep.study.rows}
        for cell in self.sweep.cells:
            groups[cell.row.name] += [cell] * (cell.name in self.finished)
        return [Line(it[0].row, it, [self.finished[cell.name] for cell in it]) for it in groups.values() if it]

    @property
    def distance(self) -> str:
        return "FID" if {result.results.distance for result in self.finished.values()} == {"FID"} else "FD"

    @cached_property
    def best(self) -> Line | None:
        """The row with the least mean distance that is not a teacher's. None if the rows cannot be compared."""
        rivals = {line.row.name: line for line in self.lines if line.cells[0].model != "teacher"}
        best = best_of(line.means() for line in rivals.values())
        return rivals[best.name] if best and self._comparable else None

    @cached_property
    def teacher(self) -> Row | None:
        """The best row's teacher, over the same seeds: from the study's own rows, or from an earlier evaluation."""
        seeds = [scored_teacher(cell) for cell in self.best.cells] if self.best else []
        return _mean_row("teacher", list(filter(None, seeds))) if seeds and all(seeds) else None

    def verdict(self) -> str:
        if self.best is None:
            return "" if self._comparable else "No row is best, since they were not all scored in the same way."
        unscored = " The teacher has no score yet: add a row with model: teacher." * (not self.teacher)
        return verdict(self.best.means(), self.teacher, self.distance) + unscored

    @property
    def _comparable(self) -> bool:
        """Whether all rows share their features, reference and sample count."""
        return all(len(names) == len(self.lines) for names in self._protocols.values())

    def grid(self, metrics: Iterable[str] = COLUMNS) -> list[list[str]]:
        """The table's text, headings first."""
        found = [metric for metric in metrics if any(line.values(metric) for line in self.lines)]
        head = ["row", "seeds", "steps", *(COLUMNS[metric][0].format(distance=self.distance) for metric in found)]
        body = [
            [line.row.name, str(len(line.finished)), str(line.finished[0].steps)]
            + [line.shown(metric, COLUMNS[metric][1]) for metric in found]
            for line in self.lines
        ]
        return [head, *body]

    def probe_grid(self) -> list[list[str]]:
        body = [
            [line.row.name, name.replace("_", " ")]
            + [line.shown(f"{name}/patch {patch + 1}", "{:.3f}".format) for patch in range(len(values))]
            for line in self.lines
            for name, values in line.finished[0].probes.items()
        ]
        width = max(map(len, body), default=0)
        head = ["row", "probe", *(f"patch {patch + 1}" for patch in range(width - 2))]
        return [head, *(row + ["-"] * (width - len(row)) for row in body)] if body else []

    def budget_grid(self) -> list[list[str]]:
        """The best row for any time budget: each is slower than the one before it, and closer to the reference."""
        grid, least = [["best within the time", "s/image", self.distance]], math.inf
        for line in sorted(self.lines, key=lambda line: line.mean("seconds_per_image")):
            seconds, distance = line.mean("seconds_per_image"), line.mean("frechet_distance")
            if distance < least:
                grid.append([line.row.name, f"{seconds:#.3g}", f"{distance:.2f}"])
                least = distance
        timings = {result.results.timing for result in self.finished.values()}
        return grid if len(self._protocols) == len(timings) == 1 else []

    @cached_property
    def _protocols(self) -> dict[str, dict[str, None]]:
        """The names of the rows, by the features, reference and sample count that they were scored with."""
        protocols: dict[str, dict[str, None]] = {}
        for line in self.lines:
            for results in (result.results for result in line.finished):
                protocols.setdefault(f"{results.title} {results.rows[0].samples:,} samples.", {})[line.row.name] = None
        return protocols

    def notes(self) -> list[str]:
        protocols = self._protocols
        if len(protocols) == 1:
            notes = list(protocols)
        else:
            notes = [f"{protocol} Rows: {'; '.join(names)}." for protocol, names in protocols.items()]
            notes += ["Metrics of different features, references or sample counts cannot be compared."] * bool(notes)
        if any(len(line.finished) > 1 for line in self.lines):
            notes.append("± is the standard deviation over seeds.")
        for line in self.lines:
            config, student = line.cells[0].job.config, line.cells[0].model in STUDENTS
            if student and config.evaluate.schedule not in (None, *config.student.schedules):
                notes.append(f"{line.row.name}: the student was not trained for this schedule.")
        notes += [ERROR_NOTE] * any(line.values("teacher_error") for line in self.lines)
        if self.sweep.study.probes:
            notes.append("Prediction error and straightness compare only between equal step counts.")
        timings = dict.fromkeys(result.results.timing for result in self.finished.values())
        notes += [f"Timed on {it}, as each cell ran: other work on that machine distorts the times." for it in timings]
        return notes

    def table(self) -> str:
        grids = self.grid(BRIEF), self.probe_grid(), self.budget_grid()
        parts = ["\n".join(aligned(grid)) for grid in grids if grid[1:]]
        failed = [f"{name} failed: {why}" for name, why in self.failures.items()]
        return "\n\n".join(filter(None, [*parts, self.verdict(), "\n".join(self.notes() + failed)]))

    def save(self, folder: Path) -> None:
        metrics = list(dict.fromkeys(name for it in self.finished.values() for name in it.metrics))
        keys = list(dict.fromkeys(key for row in self.sweep.study.rows for key in row.settings))
        head = ["row", "model", *keys]

        def start(cell: Cell) -> list[object]:
            return [cell.row.name, cell.model, *_settings(cell, keys)]

        cells: list[list[object]] = [[*head, "seed", "steps", *metrics, "extractor", "reference", "error"]]
        for cell in self.sweep.cells:
            if it := self.finished.get(cell.name):
                rest = [it.steps, *map(it.metrics.get, metrics), it.results.extractor, it.results.reference, None]
            else:
                rest = [*[None] * (len(metrics) + 3), self.failures[cell.name]]
            cells.append([*start(cell), cell.job.config.seed, *rest])
        rows: list[list[object]] = [[*head, "seeds", "steps", *(f"{m} {of}" for m in metrics for of in ("mean", "sd"))]]
        for line in self.lines:
            pairs = (spread(values) if values else (None, None) for values in map(line.values, metrics))
            rows.append([*start(line.cells[0]), len(line.finished), line.finished[0].steps, *chain(*pairs)])
        for name, table in ("cells.csv", cells), ("rows.csv", rows):
            with (folder / name).open("w", newline="", encoding="utf-8-sig") as file:
                csv.writer(file).writerows(map(_escaped, row) for row in table)


def _settings(cell: Cell, keys: list[str]) -> Iterator[object]:
    """The config's value for each dotted key. Where that is no single value, the row's own."""
    tree = cell.job.config.model_dump(mode="json")
    for key in keys:
        value = tree
        for name in key.split("."):
            value = value.get(name, {}) if isinstance(value, dict) else {}
        yield cell.row.settings.get(key) if isinstance(value, dict) else value


def _escaped(value: object) -> object:
    """Quote text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
