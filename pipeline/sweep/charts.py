"""A study's plots."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..reporting.plots import label_quality_and_time
from .summary import Summary, spread

MARKERS = "osD^vP"


def quality_against_time(summary: Summary) -> Figure:
    figure = Figure((10, 5.2), dpi=110, layout="constrained")
    axes, marks = figure.subplots(), list[Any]()
    for number, line in enumerate(summary.lines):
        (x, _), (y, deviation) = spread(line.values("seconds_per_image")), spread(line.values("frechet_distance"))
        style = MARKERS[(number + number // 10) % len(MARKERS)]
        marks.append(axes.errorbar(x, y, deviation, fmt=style, color=f"C{number}", markersize=8, capsize=3))
    label_quality_and_time(axes, summary.distance)
    names = [line.row.name[:50] for line in summary.lines[:24]]
    for text in figure.legend(marks[: len(names)], names, loc="outside right center", fontsize=9).get_texts():
        text.set_parse_math(False)
    return figure


def probes_by_patch(summary: Summary) -> Figure:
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
    rows = [line.row.name[:50] for line in summary.lines]
    for text in figure.legend(marks, rows, loc="outside lower center", ncols=4, fontsize=9).get_texts():
        text.set_parse_math(False)
    return figure
