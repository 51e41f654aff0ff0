"""A study's rows, each over its seeds: as a table and as CSV."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..reporting.ranking import DISTANCE, ERROR, Ranking, Row, beats
from ..reporting.results import METRICS, SECONDS, aligned, columns, evidence, score_notes, shown, write_csv
from .cell_results import CellResult, export_command, scored_teacher, time_cells
from .cells import Cell, Sweep

COLUMNS = METRICS | {
    "held_out_loss": ("step error", "{:.1e}".format),
    "rollout_error": ("image error", "{:.1e}".format),
}
BRIEF = (DISTANCE, "recall", "class_accuracy", "rollout_error", ERROR, SECONDS)
"""The metrics that are printed, few enough to fit a terminal."""


def over_seeds(name: str, seeds: list[Row]) -> Row:
    """Several seeds are the replicates, so the noise covers training too. Their times do not compare, and go."""
    shared = [metric for metric in seeds[0].metrics if metric != SECONDS and all(metric in it.metrics for it in seeds)]
    values = {metric: [row.metrics[metric] for row in seeds] for metric in shared}
    means = {metric: statistics.fmean(values[metric]) for metric in shared}
    return Row(name, seeds[0].samples, seeds[0].steps, means, values if len(seeds) > 1 else seeds[0].replicates)


@dataclass(frozen=True)
class Line:
    """One row of the study, with the results of its seeds."""

    cell: Cell  # the first that finished
    finished: list[CellResult]
    row: Row


@dataclass(frozen=True)
class Summary:
    sweep: Sweep
    finished: dict[str, CellResult]  # by the cell's name
    failures: dict[str, str]
    lines: list[Line]  # the rows with a finished cell
    conditions: list[str]  # of their times

    @classmethod
    def of(cls, sweep: Sweep, finished: dict[str, CellResult], failures: dict[str, str]) -> "Summary":
        """Times the rows in turn, since their cells ran at different times and perhaps on different machines."""
        by_row: dict[str, list[Cell]] = {row.name: [] for row in sweep.study.rows}
        for cell in sweep.cells:
            if cell.name in finished:
                by_row[cell.row.name].append(cell)
        groups = [cells for cells in by_row.values() if cells]
        timings, conditions = time_cells([cells[0] for cells in groups]) if groups else ([], [])
        lines = []
        for cells, timing in zip(groups, timings, strict=True):
            results = [finished[cell.name] for cell in cells]
            row = over_seeds(cells[0].row.name, [result.row for result in results])
            lines.append(Line(cells[0], results, replace(row, metrics=row.metrics | {SECONDS: timing.seconds})))
        return cls(sweep, finished, failures, lines, conditions)

    @cached_property
    def ranking(self) -> Ranking:
        evaluations = [result.results for result in self.finished.values()]
        distance = "FID" if {results.distance for results in evaluations} == {"FID"} else "FD"
        real = all(results.real_reference for results in evaluations)
        protocols = [[result.protocol for result in line.finished] for line in self.lines]
        alike = all(protocol == protocols[0] for protocol in protocols)
        rivals = [line.row for line in self.lines if line.cell.model != "teacher"]
        fine_tuned = any(line.cell.model == "adversarial" for line in self.lines)
        ranking = Ranking(rivals, None, distance, real, alike, fine_tuned)
        # The leader's teacher, over the same seeds: from the study's own rows, or from an earlier evaluation.
        leader = ranking.leader
        seeds = [scored_teacher(cell) for cell in self.sweep.cells if leader and cell.row.name == leader.name]
        teachers = [row for row in seeds if row]
        return replace(ranking, teacher=over_seeds("teacher", teachers)) if seeds and teachers == seeds else ranking

    @property
    def leader(self) -> Line | None:
        return next((line for line in self.lines if line.row is self.ranking.leader), None)

    def grid(self, metrics: Iterable[str] = COLUMNS) -> list[tuple[str, ...]]:
        """The table's text, headings first."""
        rows = [line.row for line in self.lines]
        names = ["row", *(row.name for row in rows)]
        seeds = ["seeds", *(str(len(line.finished)) for line in self.lines)]
        wanted = {metric: COLUMNS[metric] for metric in metrics}
        return list(zip(names, seeds, *columns(rows, wanted, self.ranking.distance), strict=True))

    def probe_grid(self) -> list[list[str]]:
        probes = [(line.row, name, len(it)) for line in self.lines for name, it in line.finished[0].probes.items()]
        patches = [f"patch {patch + 1}" for patch in range(max((count for *_, count in probes), default=0))]
        body = [
            [row.name, name.replace("_", " "), *(shown(row, f"{name}/{patch}", "{:.3f}".format) for patch in patches)]
            for row, name, _ in probes
        ]
        return [["row", "probe", *patches], *body] if body else []

    def budget_grid(self) -> list[list[str]]:
        """The row for any time budget: each is slower than the one before it, and beats it beyond the noise."""
        ranking = self.ranking
        if not ranking.metrics or ranking.obstacle(ranking.metrics[0]) or len(self.conditions) > 1:
            return []
        metric, chosen = ranking.metrics[0], list[Row]()
        rows = [line.row for line in self.lines if metric in line.row.metrics]
        for row in sorted(rows, key=lambda row: row.metrics[SECONDS]):
            if not chosen or beats(row, chosen[-1], metric):
                chosen.append(row)
        body = [[row.name, shown(row, SECONDS, COLUMNS[SECONDS][1]), shown(row, metric)] for row in chosen]
        return [["best within the time", "s/image", ranking.heading(metric)], *body]

    def notes(self) -> list[str]:
        protocols: dict[str, dict[str, None]] = {}  # the rows' names, by how they were scored
        for line in self.lines:
            for result in line.finished:
                protocols.setdefault(f"{result.results.title} {result.row.samples:,} samples.", {})[line.row.name] = (
                    None
                )
        notes = [f"{protocol} Rows: {'; '.join(names)}." for protocol, names in protocols.items()]
        if len(protocols) == 1:
            notes = list(protocols)
        notes += [note for line in self.lines for note in line.finished[0].notes]
        several = any(len(line.finished) > 1 for line in self.lines)
        noise = "seeds" if several else "one seed's samples, without the noise of training"
        notes += score_notes([line.row for line in self.lines], self.ranking, noise)
        if self.leader and not self.ranking.teacher:
            notes.append("The teacher has no score yet: add a row with model: teacher.")
        if self.sweep.study.probes:
            notes.append("Prediction error and straightness compare only between equal step counts.")
        return notes + [f"Timed on {conditions}." for conditions in self.conditions]

    def export(self) -> str:
        """How to get the leading row's model."""
        command = export_command(self.leader.cell) if self.leader else None
        return f"To export {self.leader.row}: {command}" if self.leader and command else ""

    def failure_notes(self) -> list[str]:
        return [f"{name} failed: {why}" for name, why in self.failures.items()]

    def table(self) -> str:
        grids = self.grid(BRIEF), self.probe_grid(), self.budget_grid()
        parts = ["\n".join(aligned(grid)) for grid in grids if grid[1:]]
        notes = "\n".join(self.notes() + self.failure_notes())
        return "\n\n".join(filter(None, [*parts, notes, self.ranking.verdict, self.export()]))

    def save(self, folder: Path) -> None:
        metrics = list(dict.fromkeys(name for it in self.finished.values() for name in it.row.metrics))
        keys = list(dict.fromkeys(key for row in self.sweep.study.rows for key in row.settings))
        cells, rows = [], []
        for cell in self.sweep.cells:
            result = self.finished.get(cell.name)
            record = _identity(cell, keys) | {"seed": cell.job.config.seed}
            record |= dict.fromkeys(["steps", *metrics, "extractor", "reference"])
            if result:
                record |= {"steps": result.row.steps, **result.row.metrics}
                record |= {"extractor": result.results.extractor, "reference": result.results.reference}
            cells.append(record | {"error": self.failures.get(cell.name)})
        for line in self.lines:
            row, seeds = line.row, len(line.finished)
            record = _identity(line.cell, keys) | {"seeds": seeds, "steps": row.steps}
            for metric in metrics:
                spread = statistics.stdev(row.replicates[metric]) if seeds > 1 and metric in row.replicates else None
                record |= {f"{metric} mean": row.metrics.get(metric), f"{metric} sd": spread}
            rows.append(record | evidence(row, self.ranking))
        write_csv(folder / "cells.csv", cells, "utf-8-sig")
        write_csv(folder / "rows.csv", rows, "utf-8-sig")


def _identity(cell: Cell, keys: list[str]) -> dict[str, object]:
    """The row, the model, and the config's value for each dotted key. Where that is no single value, the row's own."""
    tree = cell.job.config.model_dump(mode="json")
    record: dict[str, object] = {"row": cell.row.name, "model": cell.model}
    for key in keys:
        value = tree
        for name in key.split("."):
            value = value.get(name, {}) if isinstance(value, dict) else {}
        record[key] = cell.row.settings.get(key) if isinstance(value, dict) else value
    return record
