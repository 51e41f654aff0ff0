"""A study's report: one HTML file that needs no other."""

from base64 import b64encode
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..metrics.evaluated_models import STUDENTS
from ..reporting.animation import denoising
from ..reporting.overview import Overview, meanings
from ..reporting.pictures import preview_labels
from ..reporting.plots import PlotEntry, add_legend, narrow_figure, png, quality_against_time
from ..reporting.results import PLOT
from .cell_results import cell_model
from .summary import BRIEF, Line, Summary, spread

PAGE = "report.html"
LABEL_LENGTH = 50


def save_report(summary: Summary, folder: Path) -> None:
    summary.save(folder)
    lines, table = summary.lines, summary.grid()
    if any(line.row.paper for line in lines):
        fids = ["paper's FID on ImageNet", *(f"{line.row.paper:.2f}" if line.row.paper else "-" for line in lines)]
        table = [[*row, fid] for row, fid in zip(table, fids, strict=True)]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    page = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8")).render(
        summary=summary,
        study=summary.sweep.study,
        config=summary.sweep.job.config_name,
        table=table,
        meanings=meanings(table[0]),
        quality=lines and _at_both_widths(partial(_quality, summary)),
        calls=any(line.row.curve for line in lines) and _at_both_widths(partial(_against_calls, summary)),
        probes=lines and summary.sweep.study.probes and _at_both_widths(partial(_probes_by_patch, summary)),
        animation=_animation(summary),
    )
    (folder / PAGE).write_text(page, encoding="utf-8")


def overview(summary: Summary) -> Overview:
    """The report in short, for Prefect and MLflow."""
    best, pictures = summary.best, {}
    if best:
        pictures["samples-of-the-best"] = best.finished[0].samples
    if summary.lines:
        pictures[PLOT.removesuffix(".png")] = png(_quality(summary, narrow=False))
    notes = summary.notes() + [f"{name} failed: {why}" for name, why in summary.failures.items()]
    return Overview(
        summary.verdict(), best.means() if best else None, summary.teacher, summary.grid(BRIEF), notes, pictures
    )


def _at_both_widths(plot: Callable[[bool], Figure]) -> dict[str, bytes]:
    return {"wide": png(plot(False)), "narrow": png(plot(True))}


def _quality(summary: Summary, narrow: bool) -> Figure:
    entries = [_entry(line) for line in summary.lines]
    if (teacher := summary.teacher) and all(line.cells[0].model != "teacher" for line in summary.lines):
        entries.insert(0, PlotEntry("teacher", teacher.metrics["frechet_distance"], None, floor=True))
    return quality_against_time(entries, summary.distance, narrow=narrow)


def _animation(summary: Summary) -> tuple[str, bytes] | None:
    """The name of the best student's row, and a GIF of its denoising."""
    students = [line for line in summary.lines if line.cells[0].model in STUDENTS]
    best = min(students, key=lambda line: line.values("frechet_distance")[0], default=None)
    model = cell_model(best.cells[0]) if best else None
    if best is None or model is None:
        return None
    labels, columns = preview_labels(model)
    return best.row.name, denoising(model, labels[: 2 * columns], columns=columns)


def _entry(line: Line) -> PlotEntry:
    distance, deviation = spread(line.values("frechet_distance"))
    return PlotEntry(line.row.name[:LABEL_LENGTH], distance, line.mean("seconds_per_image"), deviation)


def _against_calls(summary: Summary, narrow: bool) -> Figure:
    curves = list(dict.fromkeys(line.row.curve for line in summary.lines if line.row.curve))
    figure = narrow_figure(6, len(curves) + 1) if narrow else Figure((10, 4), dpi=110, layout="constrained")
    titles = {"teacher_error": "error against the teacher", "frechet_distance": summary.distance}
    for axes, (metric, title) in zip(
        figure.subplots(2, 1) if narrow else figure.subplots(1, 2), titles.items(), strict=True
    ):
        marks = []
        for curve in curves:
            points = [(line.finished[0].steps, line.mean(metric)) for line in summary.lines if line.row.curve == curve]
            marks += axes.plot(*zip(*points, strict=True), marker="o")
        axes.set(title=f"{title} (lower is better)", xlabel="calls", yscale="log")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    for line in summary.lines:
        if line.cells[0].model == "teacher":
            marks.append(axes.axhline(line.mean("frechet_distance"), color="0.3", linestyle="--"))
            curves.append(f"teacher, {line.finished[0].steps} calls")
    add_legend(figure, marks, curves, "outside lower center", 1 if narrow else 5)
    return figure


def _probes_by_patch(summary: Summary, narrow: bool) -> Figure:
    figure = narrow_figure(4.6, len(summary.lines)) if narrow else Figure((10, 3.4), dpi=110, layout="constrained")
    names = ("prediction_error", "variance", "class_variance", "straightness")
    for axes, name in zip(figure.subplots(*(2, 2) if narrow else (1, 4)).flat, names, strict=True):
        marks = []
        for line in summary.lines:
            patches = range(1, len(line.finished[0].probes[name]) + 1)
            means, deviations = zip(*(spread(line.values(f"{name}/patch {p}")) for p in patches), strict=True)
            marks.append(axes.errorbar(patches, means, [it or 0 for it in deviations], marker="o", capsize=3))
        axes.set(title=name.replace("_", " "), xlabel="patch")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(alpha=0.3)
    labels = [line.row.name[:LABEL_LENGTH] for line in summary.lines]
    add_legend(figure, marks, labels, "outside lower center", 1 if narrow else 4)
    return figure
