"""An evaluation's pictures: each row's samples, all rows side by side, and quality against time."""

import io
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ...models.errors import quiet
from .pictures import Samples, optional_picture, picture_grid
from .ranking import DISTANCE, ERROR, PAIRED, Ranking, Row, decimals, lead
from .results import GRID, PLOT, SAMPLES, SECONDS, Results, shown

MARKERS = "osD^vP"
MAX_POINTS = 40
LABEL_WIDTH = 44  # letters in a line of a legend


def save_pictures(results: Results, pictures: dict[str, Samples], folder: Path) -> None:
    (folder / "grids").mkdir(parents=True, exist_ok=True)
    for name, (images, captions, prompts) in pictures.items():
        picture_grid(images, 4 if prompts else 10, captions, prompts).save(folder / GRID.format(name))
    _save(partial(beside_prompts if results.prompts else side_by_side, results, pictures), folder / SAMPLES)
    if results.timing and any(row.replicates for row in results.rows):
        plot = partial(quality_against_time, results.shown_rows, results.ranking, results.title, results.timing)
        _save(partial(plot, solvers=results.solvers), folder / PLOT)


def _save(figure: Callable[[], Figure], path: Path) -> None:
    """Rendered in memory first, so that a plot that fails leaves no file, while a full disk still raises."""
    content = None
    with optional_picture("evaluate"):
        content = png(figure())
    if content:
        path.write_bytes(content)


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    with quiet():  # matplotlib warns of each letter that its font lacks
        figure.savefig(content, format="png")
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
    lines = [row.name, "(floor)"] if row is results.floor else [row.name]
    if SECONDS in row.metrics:
        lines.append(f"{row.steps} step{'' if row.steps == 1 else 's'}, {row.metrics[SECONDS]:.2g} s")
    for metric in DISTANCE, ERROR:
        if metric in row.metrics:
            lines.append(f"{results.ranking.heading(metric)} {decimals(row.metrics[metric])}")
    return "\n".join(lines)


def new_figure(height: float, narrow: bool) -> Figure:
    """A `narrow` one is for a phone."""
    return Figure((4 if narrow else 10, height), dpi=180 if narrow else 110, layout="constrained")


def quality_against_time(
    rows: Sequence[Row],
    ranking: Ranking,
    title: str = "",
    conditions: str = "",
    narrow: bool = False,
    solvers: Sequence[Row] = (),
) -> Figure:
    """The deciding metric of an evaluation or a study, and with `solvers` both errors."""
    metric = ranking.metrics[0] if ranking.metrics else DISTANCE
    rows = [row for row in rows if row.metrics.keys() & {metric, SECONDS}]
    if len(rows) > MAX_POINTS:
        title = f"The {MAX_POINTS} lowest of {len(rows)} rows. {title}"
        rows = sorted(rows, key=lambda row: row.metrics.get(metric, 0))[:MAX_POINTS]
    figure = new_figure(3.4 if narrow else 4.6, narrow)
    _title(figure, title, 130)
    metrics = list(dict.fromkeys([metric, *PAIRED])) if solvers else [metric]
    marks = []
    for axes, plotted in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        marks.append(_plot_metric(axes, plotted, rows, ranking, solvers if plotted in PAIRED else ()))
        axes.set_xlabel(f"seconds per image\n{conditions}".strip())
        axes.tick_params("x", labelrotation=45 if narrow or solvers else 0)
    labels = [f"{row.name}: {shown(row, metric)}" if metric in row.metrics else row.name for row in rows]
    labels += ["the best solver in plain diffusers, by its calls (estimated)"] if solvers else []
    add_legend(figure, [*marks[0][: len(rows)], *marks[-1][len(rows) :]], labels, 1 if narrow else 3)
    return figure


def _plot_metric(axes: Axes, metric: str, rows: Sequence[Row], ranking: Ranking, solvers: Sequence[Row]) -> list[Any]:
    """Returns the mark of each row, and then of the solvers. A row that lacks the metric, or a time, is a line."""
    leader = ranking.leader
    if leader and (metric not in leader.metrics or ranking.obstacle(metric)):
        leader = None
    marks: list[Any] = []
    for number, row in enumerate(rows):
        if not row.metrics.keys() & {metric, SECONDS}:
            marks.append(None)  # such as the floor, beside an error
        elif metric not in row.metrics:
            marks.append(axes.axvline(row.metrics[SECONDS], color=f"C{number}", linestyle=":"))
        elif SECONDS not in row.metrics:
            marks.append(axes.axhline(row.metrics[metric], color=f"C{number}", linestyle="--"))
        else:
            marker = MARKERS[(number + number // 10) % len(MARKERS)]  # the colours repeat after ten
            noise = lead(leader, row, metric)[1] if leader else None
            point = row.metrics[SECONDS], row.metrics[metric], noise
            marks.append(axes.errorbar(*point, fmt=marker, color=f"C{number}", markersize=8, capsize=3))
    if solvers:
        lowest_last = sorted(solvers, key=lambda row: (row.steps, -row.metrics[metric]))
        curve = {row.steps: (row.metrics[SECONDS], row.metrics[metric]) for row in lowest_last}
        marks += axes.plot(*zip(*curve.values(), strict=True), ".-", color="dimgrey")
        for calls, place in curve.items():
            axes.annotate(str(calls), place, (3, 4), textcoords="offset points", fontsize=8)
    axes.set_ylabel(f"{ranking.heading(metric)} (lower is better)\nbars: noise of the gap to the leader")
    for name, axis, set_scale in (SECONDS, axes.xaxis, axes.set_xscale), (metric, axes.yaxis, axes.set_yscale):
        values = [row.metrics[name] for row in [*rows, *solvers] if name in row.metrics]
        if values and 0 < 5 * min(values) < max(values):
            set_scale("log")
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    return marks


def add_legend(figure: Figure, marks: Sequence[Any], labels: Sequence[str], columns: int) -> None:
    """Below the plots, in room that the figure gains for it. Labels are shown as they are, even with $ in them."""
    wrapped = [textwrap.fill(label, LABEL_WIDTH, max_lines=8) for label in labels]
    legend = figure.legend(marks, wrapped, loc="outside lower center", ncols=columns, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    with quiet():
        figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def _title(figure: Figure, title: str, width: int) -> None:
    if title:
        figure.suptitle(textwrap.fill(title, width), fontsize=10, parse_math=False)
