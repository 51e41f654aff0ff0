"""An evaluation's pictures: each row's samples, all rows side by side, and quality against time."""

import io
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ...models.quiet import quiet
from .pictures import Samples, optional_picture, picture_grid
from .results import PLOT, SAMPLES, Results, Row, decimals

MARKERS = "osD^vP"
MAX_LEGEND = 24
NARROW = 4.0  # inches


class PlotEntry(NamedTuple):
    label: str
    distance: float
    seconds: float | None
    deviation: float | None = None  # of the distance, over seeds
    floor: bool = False


def grid_path(folder: Path, name: str) -> Path:
    return folder / "grids" / f"{name}.png"


def save_pictures(results: Results, pictures: dict[str, Samples], folder: Path) -> None:
    (folder / "grids").mkdir(parents=True, exist_ok=True)
    for name, (images, captions, prompts) in pictures.items():
        picture_grid(images, 4 if prompts else 10, captions, prompts).save(grid_path(folder, name))
    _save(partial(beside_prompts if results.prompts else side_by_side, results, pictures), folder / SAMPLES)
    if any("seconds_per_image" in row.metrics for row in results.rows):
        entries = [_entry(row, row is results.floor) for row in results.all_rows]
        plot = partial(quality_against_time, entries, results.distance, results.title, results.timing or "")
        _save(plot, folder / PLOT)


def _save(figure: Callable[[], Figure], path: Path) -> None:
    """Rendered in memory first, so that a plot that fails leaves no file, while a full disk still raises."""
    content = None
    with optional_picture("evaluate"):
        content = png(figure())
    if content:
        path.write_bytes(content)


def png(figure: Figure) -> bytes:
    with quiet():  # matplotlib warns of each letter that its font lacks
        figure.savefig(content := io.BytesIO(), format="png")
    return content.getvalue()


def side_by_side(results: Results, pictures: dict[str, Samples]) -> Figure:
    rows = results.all_rows
    small = pictures[rows[0].name].images.shape[-1] <= 64
    count, columns, height = (40, 20, 1.15) if small else (8, 8, 1.35)
    figure = Figure((11, 0.5 + height * len(rows)), dpi=110 if small else 180, layout="constrained")
    figure.get_layout_engine().set(rect=(0.03, 0, 0.97, 1))  # type: ignore[union-attr, call-arg]
    _title(figure, results.title, 150)
    for axes, row in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        images, captions, _ = pictures[row.name]
        axes.imshow(picture_grid(images[:count], columns, captions[:count]))
        axes.set_axis_off()
        caption = _caption(row, results)
        axes.text(-0.01, 0.5, caption, transform=axes.transAxes, ha="right", va="center", fontsize=9)
    return figure


def beside_prompts(results: Results, pictures: dict[str, Samples]) -> Figure:
    """A row for each prompt, and a column for each model."""
    rows, prompts = [row for row in results.rows if pictures[row.name].prompts], results.prompts
    height, width = pictures[rows[0].name].images.shape[-2:]
    side = 0.8 if width <= 64 else 1.6  # inches
    figure = Figure(
        (2.8 + max(side, 1.1) * len(rows), 1.3 + side * height / width * len(prompts)), dpi=130, layout="constrained"
    )
    _title(figure, results.title, 40 + 14 * len(rows))
    cells = figure.subplots(
        len(prompts), 1 + len(rows), squeeze=False, width_ratios=[2.8, *[max(side, 1.1)] * len(rows)]
    )
    for number, (prompt, (left, *others)) in enumerate(zip(prompts, cells, strict=True)):
        text = textwrap.fill(f"{number + 1}. {prompt}", 42, max_lines=int(5 * side), placeholder="…")
        left.text(0, 0.5, text, va="center", fontsize=8, parse_math=False)
        for axes, row in zip(others, rows, strict=True):
            axes.imshow(pictures[row.name].images[number].permute(1, 2, 0))
            axes.set_title("" if number else _caption(row, results), fontsize=7)
    for axes in cells.flat:
        axes.set_axis_off()
    return figure


def _caption(row: Row, results: Results) -> str:
    seconds, error = row.metrics.get("seconds_per_image"), row.metrics.get("teacher_error")
    cost = "(floor)" if row is results.floor else f"{row.steps} steps, {seconds:.2g} s" if seconds else ""
    quality = f"{results.distance} {decimals(row.metrics['frechet_distance'])}"
    return "\n".join(filter(None, [row.name, cost, quality, "" if error is None else f"error {decimals(error)}"]))


def narrow_figure(height: float, labels: int) -> Figure:
    """A figure for a phone's width, with room below the plots for a legend of one column."""
    return Figure((NARROW, height + 0.2 * labels), dpi=180, layout="constrained")


def quality_against_time(
    entries: Sequence[PlotEntry], distance: str, title: str = "", conditions: str = "", narrow: bool = False
) -> Figure:
    """The plot of an evaluation and of a study. An entry that has no time is a horizontal line."""
    labels = [entry.label for entry in entries[:MAX_LEGEND]]
    figure = narrow_figure(3.4, len(labels)) if narrow else Figure((10, 5.2), dpi=110, layout="constrained")
    _title(figure, title, 130)
    axes, marks = figure.subplots(), list[Any]()
    for number, entry in enumerate(entries):
        colour = "0.3" if entry.floor else f"C{number}"
        if entry.seconds is None:
            marks.append(axes.axhline(entry.distance, color=colour, linestyle="--" if entry.floor else ":"))
        else:
            marker = MARKERS[(number + number // 10) % len(MARKERS)]  # the colours repeat after ten
            point = entry.seconds, entry.distance, entry.deviation
            marks.append(axes.errorbar(*point, fmt=marker, color=colour, markersize=8, capsize=3))
    axes.set(xscale="log", xlabel=f"seconds per image\n{conditions}".strip(), ylabel=f"{distance} (lower is better)")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.tick_params("x", labelrotation=45 if narrow else 0)
    axes.margins(0.12)
    fastest, slowest = axes.get_xlim()
    room = max(1, 5 * fastest / slowest) ** 0.5  # a factor of 5 holds two ticks
    axes.set_xlim(fastest / room, slowest * room)
    axes.grid(alpha=0.3)
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    add_legend(figure, marks[:MAX_LEGEND], labels, "outside lower center" if narrow else "outside right center")
    return figure


def _entry(row: Row, floor: bool) -> PlotEntry:
    distance, seconds = row.metrics["frechet_distance"], row.metrics.get("seconds_per_image")
    about = f"{row.samples:,} images (floor)" if floor else "not timed" if seconds is None else f"{row.steps} steps"
    return PlotEntry(f"{row.name}, {about}: {decimals(distance)}", distance, seconds, floor=floor)


def add_legend(figure: Figure, marks: Sequence[Any], labels: Sequence[str], place: Any, columns: int = 1) -> None:
    """Labels are shown as they are, even with $ in them."""
    for text in figure.legend(marks, labels, loc=place, ncols=columns, fontsize=9).get_texts():
        text.set_parse_math(False)


def _title(figure: Figure, title: str, width: int) -> None:
    if title:
        figure.suptitle(textwrap.fill(title, width), fontsize=10, parse_math=False)
