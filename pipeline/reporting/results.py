"""An evaluation's results, as a table, as JSON and as CSV."""

import csv
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ..errors import PipelineError
from .ranking import CONFIDENCE, DISTANCE, ERROR, PAIRED, PERCEPTUAL, Ranking, Row, decimals

VERSION = 2
RESULTS = "results.json"
SAMPLES = "samples.png"
GRID = "grids/{}.png"  # of a row's samples
PLOT = "quality-against-time.png"
FORMULA = ("=", "+", "-", "@")
WIDTH = 100  # of a line of text
SECONDS, SOLVER_CALLS, SPEED_UP = "seconds_per_image", "solver_calls", "speed_up"
MIN_IMAGES = 100
"""With fewer samples or reference images, the metrics of a distribution show mostly how few there are."""
OF_A_DISTRIBUTION = (DISTANCE, "inception_score", "kid", "precision", "recall", "novelty")

Column = tuple[str, Callable[[float], str]]  # a heading and a format
METRICS: dict[str, Column] = {
    DISTANCE: ("{distance}", decimals),
    "inception_score": ("IS", "{:.2f}".format),
    "kid": ("KID", "{:.3g}".format),
    "precision": ("precision", "{:.3f}".format),
    "recall": ("recall", "{:.3f}".format),
    "class_accuracy": ("class", "{:.1%}".format),
    "novelty": ("novelty", "{:.2f}".format),
    SECONDS: ("s/image", "{:#.3g}".format),
    "passes": ("passes", "{:.0f}".format),
    ERROR: ("error", decimals),
    "clip_score": ("CLIP", "{:.2f}".format),
    PERCEPTUAL: ("perceptual", "{:.3f}".format),
    SOLVER_CALLS: ("solver calls", "{:.0f}".format),
    SPEED_UP: ("speed-up", "{:.1f}×".format),
}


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
    real_reference: bool = True  # or else it is the teacher's samples
    gains: dict[str, str] = field(default_factory=dict)  # for a student's row, a sentence on its `speed_up`
    solvers: Sequence[Row] = ()  # those that were compared with the students, by rising calls
    cases: Sequence[Row] = ()  # the last student and a solver, at each further size and guidance

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        if record["version"] > VERSION:
            raise PipelineError("These results were written by a newer XYZFlow. Upgrade XYZFlow.")
        fields = {name: value for name, value in record.items() if name not in ("version", "winner", "verdict")}
        fields["rows"] = [_read_row(row) for row in record["rows"]]
        fields["floor"] = record["floor"] and _read_row(record["floor"])
        fields |= {name: [Row(**row) for row in record.get(name, [])] for name in ("solvers", "cases")}
        return cls(**fields)

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, self.floor] if self.floor else self.rows

    @property
    def shown_rows(self) -> list[Row]:
        return [replace(row, name=f"{row.name} (floor)") if row is self.floor else row for row in self.all_rows]

    @property
    def title(self) -> str:
        return f"Features: {self.extractor}. Reference: {self.reference}."

    @property
    def ranking(self) -> Ranking:
        teacher = next((row for row in self.rows if row.name == "teacher"), None)
        rivals = [row for row in self.rows if row is not teacher]
        fine_tuned = any(row.name == "adversarial" for row in rivals)
        return Ranking(rivals, teacher, self.distance, self.real_reference, fine_tuned=fine_tuned)

    @property
    def verdict(self) -> str:
        """What the students gain, the last one first, and which row wins."""
        return " ".join([*reversed(self.gains.values()), self.ranking.verdict])

    def save(self, folder: Path) -> None:
        ranking = self.ranking
        winner = ranking.winner
        record = {"version": VERSION, "winner": winner and winner.name, "verdict": self.verdict, **asdict(self)}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RESULTS).write_text(json.dumps(record, indent=2) + "\n")
        lines = []
        for row in [*self.all_rows, *self.cases]:
            line: dict[str, object] = {"model": row.name, "samples": row.samples, "steps": row.steps}
            line |= {metric: row.metrics.get(metric) for metric in METRICS}
            line |= {"extractor": self.extractor, "reference": self.reference}
            lines.append(line | evidence(row, ranking))
        write_csv(folder / "results.csv", lines, "utf-8")

    def grid(self) -> list[tuple[str, ...]]:
        """The table's text, headings first."""
        rows = [*self.shown_rows, *self.cases]
        names = ["model", *(row.name for row in rows)]
        counts = ["images", *(f"{row.samples:,}" for row in rows)]
        return list(zip(names, counts, *columns(rows, METRICS, self.distance), strict=True))

    def all_notes(self) -> list[str]:
        timing = [f"Timed on {self.timing}."] if self.timing else []
        return [*self.notes, *score_notes(self.all_rows, self.ranking, "samples"), *timing]

    def table(self) -> str:
        """The table, its notes and the verdict, as plain text."""
        grid = self.grid()
        lines = fitted(grid)
        if len(lines[0]) > WIDTH:  # the last columns go below
            cut = grid[0].index("s/image") if "s/image" in grid[0] else -5
            above, below = [row[:cut] for row in grid], [(row[0], *row[cut:]) for row in grid]
            lines = [*fitted(above), "", *fitted(below)]
        texts = [*self.all_notes(), "", self.verdict]
        wrapped = (textwrap.fill(text, WIDTH) for text in texts)
        return "\n".join([textwrap.fill(self.title, WIDTH), "", *lines, "", *wrapped]).rstrip()


def _read_row(record: dict[str, Any]) -> Row:
    """Version 1 holds the metrics of a distribution for any number of images."""
    unsound = OF_A_DISTRIBUTION if record["samples"] < MIN_IMAGES else ()
    metrics = {name: value for name, value in record["metrics"].items() if name not in unsound}
    return replace(Row(**record), metrics=metrics)


def evidence(row: Row, ranking: Ranking) -> dict[str, object]:
    """The last columns of a CSV file."""
    margins = {f"{metric}_margin": row.margin(metric) for metric in (DISTANCE, *PAIRED)}
    return {**margins, "winner": row is ranking.winner}


def write_csv(path: Path, lines: Sequence[Mapping[str, object]], encoding: str) -> None:
    """Text that a spreadsheet would run as a formula is quoted."""
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(heading for line in lines for heading in line)))
        writer.writeheader()
        for line in lines:
            texts = {heading: value for heading, value in line.items() if isinstance(value, str)}
            quoted = {heading: f"'{text}" for heading, text in texts.items() if text.lstrip().startswith(FORMULA)}
            writer.writerow({**line, **quoted})


def columns(rows: Sequence[Row], metrics: Mapping[str, Column], distance: str) -> list[list[str]]:
    """The text of the steps and of each metric that some row has, heading first."""
    found = [["steps", *(str(row.steps or "-") for row in rows)]] if any(row.steps for row in rows) else []
    for metric, (heading, form) in metrics.items():
        if any(metric in row.metrics for row in rows):
            found.append([heading.format(distance=distance), *(shown(row, metric, form) for row in rows)])
    return found


def shown(row: Row, metric: str, form: Callable[[float], str] = decimals) -> str:
    values = row.metrics.get(metric), row.margin(metric)
    return "±".join(form(value) for value in values if value is not None) or "-"


def score_notes(rows: Sequence[Row], ranking: Ranking, noise: str) -> list[str]:
    """How to read the scores. `noise` is what their replicates differ in."""
    notes = [f"{name} scores exactly as {first}, so they count as one." for name, first in ranking.twins.items()]
    if any(DISTANCE not in row.metrics for row in rows):
        notes.append(f"{ranking.distance} and the like need {MIN_IMAGES} samples and {MIN_IMAGES} reference images.")
    if any(ERROR in row.metrics for row in rows):
        notes.append("Error is the MSE against the teacher's image from the same noise: pixels ±1, in thousandths.")
    if not ranking.real_reference:
        decides = ", and error decides" if ranking.by_error else ". Fine-tuning gives up error for a lower distance"
        notes.append(f"There is no real data, so the metrics measure likeness to the teacher{decides}.")
    if any(row.replicates for row in rows):
        notes.append(f"± is a {CONFIDENCE:.0%} confidence interval over {noise}. A lead has its own, often narrower.")
    return notes


def aligned(grid: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    """A table's lines, with the first column aligned left and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    return [gap.join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in grid]


def fitted(grid: Sequence[Sequence[str]]) -> list[str]:
    """Closer together, if the lines would be too long."""
    lines = aligned(grid)
    return lines if len(lines[0]) <= WIDTH else aligned(grid, " ")
