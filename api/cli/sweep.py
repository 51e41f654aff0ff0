"""Commands that compare settings."""

from typing import Annotated

import typer
from typer import Option

from .options import ConfigName, Overrides, Seeds, WorkdirOption

app = typer.Typer()


@app.command()
def sweep(
    config: ConfigName,
    workdir: WorkdirOption,
    study: Annotated[
        str, Option(metavar="NAME|FILE", help="components, schedules, cells, teachers, probes, budget, or a YAML file.")
    ],
    seeds: Seeds = None,
    overrides: Overrides = None,
) -> None:
    """Train, evaluate and report a grid of settings."""
    from ..pipeline.job import Job
    from ..pipeline.sweep.cells import Sweep

    opened = Sweep.open(Job.open(config, workdir, overrides or ()), study, seeds)
    from ..flows.children import exit_on_sigterm
    from ..flows.launch import launch, uses_gpus
    from ..pipeline.sweep.worker import Worker

    uses_gpus(opened.job)
    with exit_on_sigterm():
        print(Worker(opened, launch).run())
