"""The benchmark from options to results, for both of its command lines."""

import logging
from pathlib import Path

from ..errors import PipelineError
from .measures import benchmark, workloads

log = logging.getLogger(__name__)

RESULTS = "bench.json"


def bench(
    sizes: str, measures: str | None, batches: str | None, seconds: float, device: str, precision: str, workdir: Path
) -> str:
    """Returns the table. The metrics go to `workdir` as they come, and to MLflow at the end."""
    path = workdir.expanduser() / RESULTS
    for report in benchmark(workloads(sizes, device, precision, seconds), measures, batches):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(report.json(), encoding="utf-8")
        except OSError as error:
            raise PipelineError(f"Cannot write {path}: {error.strerror}. Choose another --workdir.") from None
    log.info("bench: the metrics are in %s", path)
    metrics = ((row, report.metrics(row)) for row in report.rows)
    metrics = {f"{row.measure}/{row.size}/batch {row.batch}/{key}": it[key] for row, it in metrics for key in it}
    parameters = {"hardware": report.hardware, "precision": report.precision, "torch": report.torch}
    try:
        from ..tracking.benchmark import log_benchmark

        log_benchmark(path, parameters, metrics | report.speedups() | {"limit": report.limit})
    except ModuleNotFoundError as error:
        log.info("bench: nothing goes to MLflow, since %s is not installed.", error.name)
    return report.table()
