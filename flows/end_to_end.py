"""The chain of all stages."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect import State, flow

from ..pipeline.runner import Outcome
from ..pipeline.tracking import connect
from .children import exit_on_sigterm
from .logs import quiet_prefect
from .server import api
from .stages import FLOWS, checked_job, final_state, result_of


@flow(name="pipeline", flow_run_name="pipeline {config}", persist_result=False)
def pipeline(config: str, workdir: str, overrides: Sequence[str] = ()) -> State[Any]:
    """Run every stage that is not finished yet.

    Args:
        config: A preset's name, or a YAML file.
        workdir: A folder, or a URL such as s3://bucket/run.
        overrides: Changes to the config, each as key=value.
    """

    def chain() -> list[Outcome]:
        checked_job(config, workdir, overrides, "evaluate")
        return [result_of(stage, config, workdir, overrides) for stage in FLOWS.values()]

    return final_state(chain, lambda outcomes: ", ".join(f"{it.stage} {it.action}" for it in outcomes))


def run_pipeline(config: str, workdir: str, overrides: Sequence[str] = ()) -> list[Outcome]:
    """Runs the flow on the user's Prefect server or on a temporary one. Call it on the main thread."""
    job = checked_job(config, workdir, overrides, "evaluate")

    def warm_up() -> None:
        with suppress(Exception):  # the first stage meets the same fault, and reports it
            connect(job.workdir)

    with exit_on_sigterm(), quiet_prefect(), api(meanwhile=warm_up):
        return result_of(pipeline, config, workdir, list(overrides))
