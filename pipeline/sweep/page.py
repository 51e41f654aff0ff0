"""A study's report: one HTML file that needs no other."""

import io
from base64 import b64encode
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from ..reporting.animation import denoising
from ..reporting.pictures import grid_labels
from . import charts
from .cell_results import cell_model
from .summary import Summary

PAGE = "report.html"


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
        quality=lines and _png(charts.quality_against_time(summary)),
        probes=lines and summary.sweep.study.probes and _png(charts.probes_by_patch(summary)),
        animation=_animation(summary),
    )
    (folder / PAGE).write_text(page, encoding="utf-8")


def _animation(summary: Summary) -> tuple[str, bytes] | None:
    """Of the best student."""
    students = [line for line in summary.lines if line.cells[0].model in ("regression", "adversarial")]
    best = min(students, key=lambda line: line.values("frechet_distance")[0], default=None)
    model = cell_model(best.cells[0]) if best else None
    if best is None or model is None:
        return None
    labels, columns = grid_labels(len(model.classes), model.image_size)
    return best.row.name, denoising(model, labels[: 2 * columns], columns=columns)


def _png(figure: Figure) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png")
    return content.getvalue()
