"""An evaluation's pictures: each row's samples, all rows side by side, and quality against time."""

import io
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from torch import Tensor

from .pictures import optional_picture, picture_grid
from .results import Results

SAMPLES = "samples.png"
PLOT = "quality-against-time.png"


def grid_path(folder: Path, name: str) -> Path:
    return folder / "grids" / f"{name}.png"


def save_pictures(results: Results, pictures: dict[str, Tensor], folder: Path) -> None:
    # Latents that have no autoencoder are shown by their first channel.
    pictures = {name: images if images.shape[1] == 3 else images[:, :1] for name, images in pictures.items()}
    (folder / "grids").mkdir(parents=True, exist_ok=True)
    for name, images in pictures.items():
        picture_grid(images, 10).save(grid_path(folder, name))
    _save(partial(side_by_side, results, pictures), folder / SAMPLES)
    if any("seconds_per_image" in row.metrics for row in results.rows):
        _save(partial(quality_against_time, results), folder / PLOT)


def _save(figure: Callable[[], Figure], path: Path) -> None:
    """Drawn in memory first, so that a figure that fails leaves no file, and a full disk is not passed over."""
    buffer = io.BytesIO()
    with optional_picture("evaluate"):
        figure().savefig(buffer, format="png")
    if buffer.tell():
        path.write_bytes(buffer.getvalue())


def side_by_side(results: Results, pictures: dict[str, Tensor]) -> Figure:
    rows = results.all_rows
    small = pictures[rows[0].name].shape[-1] <= 64
    count, columns, height = (40, 20, 1.0) if small else (8, 8, 1.2)
    figure = Figure((11, 0.5 + height * len(rows)), dpi=110 if small else 180, layout="constrained")
    figure.get_layout_engine().set(rect=(0.03, 0, 0.97, 1))  # type: ignore[union-attr, call-arg]
    _title(figure, results, 150)
    for axes, row in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        axes.imshow(picture_grid(pictures[row.name][:count], columns))
        axes.set_axis_off()
        caption = row.name + "\n(floor)" * (row is results.floor) + (f"\n{row.steps} steps" if row.steps else "")
        caption += f"\n{results.distance} {row.metrics['frechet_distance']:.2f}"
        axes.text(-0.01, 0.5, caption, transform=axes.transAxes, ha="right", va="center")
    return figure


def quality_against_time(results: Results) -> Figure:
    figure = Figure((8, 4.8), dpi=120, layout="constrained")
    _title(figure, results, 105)
    axes = figure.subplots()
    for number, row in enumerate(results.all_rows):
        distance, seconds = row.metrics["frechet_distance"], row.metrics.get("seconds_per_image")
        colour = "0.3" if row is results.floor else f"C{number}"
        if row is results.floor:
            label = f"{row.name}, {row.samples:,} images (floor): {distance:.2f}"
            axes.axhline(distance, color=colour, linestyle="--", label=label)
        elif seconds is None:
            axes.axhline(distance, color=colour, linestyle=":", label=f"{row.name}, not timed: {distance:.2f}")
        else:
            label = f"{row.name}, {row.steps} steps: {distance:.2f}"
            axes.plot(seconds, distance, "osD^"[number % 4], color=colour, markersize=9, label=label)
    label_quality_and_time(axes, results.distance, results.timing or "")
    lines = axes.get_lines()  # named one by one, or a label that starts with _ would be left out
    figure.legend(lines, [str(line.get_label()) for line in lines], loc="outside right center", fontsize=9)
    return figure


def label_quality_and_time(axes: Axes, distance: str, conditions: str = "") -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.set(xlabel=f"seconds per image\n{conditions}".strip(), ylabel=f"{distance} (lower is better)")
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])


def _title(figure: Figure, results: Results, width: int) -> None:
    figure.suptitle(textwrap.fill(results.title, width), fontsize=10, parse_math=False)
