"""Commands that do the work."""

import re
from typing import Annotated

import typer
from typer import Option

from ..pipeline.errors import PipelineError
from .options import ConfigName, Overrides, WorkdirOption

app = typer.Typer()

WithInputs = Annotated[bool, Option("--with-inputs", help="First run the missing stages that this one needs.")]
Again = Annotated[bool, Option("--again", help="Make a finished stage anew, in a new folder.")]

HELP = {
    "prepare": "Put real images into shards.",
    "teacher": "Train a teacher, or take the one in teacher.source.",
    "generate": "Store the teacher's trajectories.",
    "distill": "Train the student on the trajectories.",
    "adversarial": "Fine-tune the student against real data.",
    "evaluate": "Compare the teacher and the students.",
}


@app.command()
def run(config: ConfigName, workdir: WorkdirOption, overrides: Overrides = None) -> None:
    """Run every stage, as a Prefect flow."""
    from ..pipeline.job import Job
    from ..pipeline.runner import check

    check(Job.open(config, workdir, overrides or ()))
    from ..flows.end_to_end import run_pipeline

    print(run_pipeline(config, workdir, overrides or [])[-1].summary)


def _run_stage(
    name: str,
    config: str,
    workdir: str,
    overrides: list[str] | None,
    with_inputs: bool,
    again: bool,
    shards: range | None = None,
) -> None:
    from ..pipeline.job import Job

    job = Job.open(config, workdir, overrides or ())
    from ..pipeline.runner import run_stage

    if summary := run_stage(name, job, with_inputs=with_inputs, again=again, shards=shards).summary:
        print(summary)


def generate(
    config: ConfigName,
    workdir: WorkdirOption,
    overrides: Overrides = None,
    with_inputs: WithInputs = False,
    again: Again = False,
    shards: Annotated[str | None, Option(metavar="A:B", help="Make only the shards from A up to, not with, B.")] = None,
) -> None:
    span = re.fullmatch(r"(\d+):(\d+)", shards or "")
    if shards is not None and not (span and int(span[1]) < int(span[2])):
        raise PipelineError(f"--shards takes a rising range such as 0:100, not {shards!r}.")
    chosen = range(int(span[1]), int(span[2])) if span else None
    _run_stage("generate", config, workdir, overrides, with_inputs, again, chosen)


def _register(name: str) -> None:
    def command(
        config: ConfigName,
        workdir: WorkdirOption,
        overrides: Overrides = None,
        with_inputs: WithInputs = False,
        again: Again = False,
    ) -> None:
        _run_stage(name, config, workdir, overrides, with_inputs, again)

    app.command(name, help=HELP[name])(generate if name == "generate" else command)


for _name in HELP:
    _register(_name)


@app.command()
def up(
    workdir: WorkdirOption,
    prefect_port: Annotated[int, Option(min=1, max=65535)] = 4200,
    mlflow_port: Annotated[int, Option(min=1, max=65535)] = 5000,
) -> None:
    """Start Prefect, a worker and the MLflow UI."""
    from ..flows import services

    services.up(workdir, prefect_port, mlflow_port)
