"""A study's report: one HTML file that needs no other."""

from base64 import b64encode
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..metrics.evaluated_models import STUDENTS
from ..reporting.animation import denoising
from ..reporting.pictures import grid_labels
from ..reporting.plots import PlotEntry, add_legend, png, quality_against_time
from .cell_results import cell_model
from .summary import Line, Summary, spread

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
        config=Path(summary.sweep.job.source).stem,
        table=table,
        quality=lines and png(quality_against_time([_entry(line) for line in lines], summary.distance)),
        calls=any(line.row.curve for line in lines) and png(_against_calls(summary)),
        probes=lines and summary.sweep.study.probes and png(_probes_by_patch(summary)),
        animation=_animation(summary),
    )
    (folder / PAGE).write_text(page, encoding="utf-8")


def _animation(summary: Summary) -> tuple[str, bytes] | None:
    """The name of the best student's row, and a GIF of its denoising."""
    students = [line for line in summary.lines if line.cells[0].model in STUDENTS]
    best = min(students, key=lambda line: line.values("frechet_distance")[0], default=None)
    model = cell_model(best.cells[0]) if best else None
    if best is None or model is None:
        return None
    labels, columns = grid_labels(len(model.classes), model.image_size)
    return best.row.name, denoising(model, labels[: 2 * columns], columns=columns)


def _entry(line: Line) -> PlotEntry:
    distance, deviation = spread(line.values("frechet_distance"))
    return PlotEntry(line.row.name[:LABEL_LENGTH], distance, line.mean("seconds_per_image"), deviation)


def _against_calls(summary: Summary) -> Figure:
    figure = Figure((10, 4), dpi=110, layout="constrained")
    curves = list(dict.fromkeys(line.row.curve for line in summary.lines if line.row.curve))
    titles = {"teacher_error": "error against the teacher", "frechet_distance": summary.distance}
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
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
    add_legend(figure, marks, curves, "outside lower center", 5)
    return figure


def _probes_by_patch(summary: Summary) -> Figure:
    figure = Figure((10, 3.4), dpi=110, layout="constrained")
    names = ("prediction_error", "variance", "class_variance", "straightness")
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        marks = []
        for line in summary.lines:
            patches = range(1, len(line.finished[0].probes[name]) + 1)
            means, deviations = zip(*(spread(line.values(f"{name}/patch {p}")) for p in patches), strict=True)
            marks.append(axes.errorbar(patches, means, [it or 0 for it in deviations], marker="o", capsize=3))
        axes.set(title=name.replace("_", " "), xlabel="patch")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(alpha=0.3)
    add_legend(figure, marks, [line.row.name[:LABEL_LENGTH] for line in summary.lines], "outside lower center", 4)
    return figure
