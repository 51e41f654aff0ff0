"""The benchmark's command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer()

MEASURES = "student,8-bit,images,teacher,dit-1,dit-25,generate,loss,regression,adversarial"


@app.command()
def bench(
    sizes: Annotated[str, Option(help="Some of B,L,H.")] = "B",
    measures: Annotated[str | None, Option(help=f"Some of {MEASURES}. By default all.")] = None,
    batches: Annotated[str | None, Option(help="Such as 1,8. By default 1 and those that suit the device.")] = None,
    seconds: Annotated[float, Option(help="How long to repeat each measurement.")] = 3.0,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    precision: Annotated[str, Option(help="auto, float32 or bfloat16.")] = "auto",
    workdir: Annotated[Path, Option(metavar="DIR", help="For bench.json and the MLflow run.")] = Path("runs/bench"),
) -> None:
    """Time sampling, generation and training against this device's limit."""
    from ..pipeline.bench import command

    print(command.bench(sizes, measures, batches, seconds, device, precision, workdir))
