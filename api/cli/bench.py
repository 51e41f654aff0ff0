"""The benchmark's command. It leaves its options, and their help, to the benchmark's own parser."""

from typing import Annotated

import typer

from ..pipeline.bench.options import parse_options

app = typer.Typer()


@app.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
def bench(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Time sampling, generation and training against this device's limit."""
    options = parse_options("xyzflow bench", arguments or [])
    from ..pipeline.bench import suite

    print(suite.bench(**options))
