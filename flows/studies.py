"""A study as a flow. Runs of one study share its cells among themselves, so fanning out only starts more runs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from prefect import State, flow, runtime
from prefect.deployments import run_deployment

from ..pipeline.job import Job
from ..pipeline.sweep.cells import Sweep
from ..pipeline.sweep.worker import Worker
from .fan_out import cancel
from .launch import launch, uses_gpus
from .logs import relay
from .stages import current_run, final_state


@flow(name="sweep", flow_run_name="sweep {study} {config}", persist_result=False)
def sweep(
    config: str, workdir: str, study: str, overrides: Sequence[str] = (), seeds: Sequence[int] = ()
) -> State[Any]:
    """Train and evaluate a grid of settings, over several workers if compute.fan_out says so.

    Args:
        config: A preset's name, or a YAML file.
        workdir: A folder, or a URL such as s3://bucket/run.
        study: components, schedules, cells, teachers, probes, budget, or a YAML file.
        overrides: Changes to the config, each as key=value.
        seeds: Repeat the study for each of these.
    """

    def work() -> str:
        job, run = Job.open(config, workdir, overrides), current_run()
        uses_gpus(job)
        worker = Worker(Sweep.open(job, study, ",".join(map(str, seeds))), partial(launch, flow_run=run))
        with _extra_runs(job.config.compute.fan_out - 1 if runtime.deployment.id else 0):
            relay(logging.INFO, table := worker.run(run))
        return table

    return final_state(work, lambda table: table.splitlines()[-1])


@contextmanager
def _extra_runs(count: int) -> Iterator[None]:
    """Starts more runs of this deployment, and cancels those that no worker has taken by the end of the block."""
    parameters = dict(runtime.flow_run.parameters)
    parameters["overrides"] = [*parameters.get("overrides", ()), "compute.fan_out=1"]
    runs: list[Any] = []
    try:
        runs.extend(run_deployment(runtime.deployment.id, parameters=parameters, timeout=0) for _ in range(count))
        yield
    finally:
        cancel([run.id for run in runs], "The study has ended.", running_too=False)
