"""A flow for each stage. Stages run on the main thread, where SIGTERM reaches them, so they are subflows, not tasks."""

import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from prefect import Flow, State, flow, get_client, runtime
from prefect.context import FlowRunContext
from prefect.exceptions import CancelledRun, FailedRun, TerminationSignal
from prefect.states import Cancelled, Completed, Failed
from prefect.utilities.urls import url_for

from ..pipeline.errors import USER_ERRORS, PipelineError
from ..pipeline.job import Job
from ..pipeline.runner import Outcome, check, require_inputs, standings
from ..pipeline.stages import DESCRIPTIONS
from ..pipeline.stopping import STOPPED
from ..pipeline.tracking import FlowRun
from ..pipeline.tracking.redaction import redacted
from ..storage.artifacts import WORK
from ..storage.leases import Lease
from ..storage.manifest import MANIFEST
from . import LAUNCHER
from .fan_out import spread
from .launch import has_work, launch, uses_gpus
from .logs import relay, to_flow_run, without_failure_tracebacks
from .tether import follow

BEGUN_BY = "flow_run"  # in a manifest's info

_follow_worker = cache(lambda: follow(LAUNCHER))


def final_state(work: Callable[[], Any], describe: Callable[[Any], str]) -> State[Any]:
    """Runs a flow's `work`. A user's error becomes a Failed state that holds its message, and no traceback."""
    if runtime.deployment.id:
        _follow_worker()
        without_failure_tracebacks()
    with to_flow_run():
        try:
            result = work()
        except USER_ERRORS as error:
            return Failed(message=redacted(str(error)))
        except CancelledRun as error:  # of a subflow
            return Cancelled(message=str(error))
        except SystemExit as exit:
            if exit.code != STOPPED:
                raise
            # The stage took the signal to write a checkpoint, so Prefect's own handler has not learnt its reason.
            if _being_cancelled():
                return Cancelled(message="Cancelled, with a checkpoint. Run it again to go on.")
            raise TerminationSignal(signal.SIGTERM) from None
    return Completed(message=describe(result), data=result)


def _being_cancelled() -> bool:
    with get_client(sync_client=True) as client:
        runs = map(client.read_flow_run, {runtime.flow_run.id, runtime.flow_run.root_flow_run_id})
        return any(run.state and run.state.is_cancelling() for run in runs)


def result_of(run: Flow[..., Any], *arguments: Any) -> Any:
    """Runs a flow, and turns its Failed state back into an error."""
    state = run(*arguments, return_state=True)
    try:
        return state.result()
    except FailedRun:  # a state from `final_state`; any other failure raises its own exception
        raise PipelineError(state.message) from None


def checked_job(config: str, workdir: str, overrides: Sequence[str], name: str) -> Job:
    job = Job.open(config, workdir, overrides)
    check(job, name)
    uses_gpus(job)
    return job


def current_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return FlowRun(str(context.flow_run.id), url_for(context.flow_run))


@contextmanager
def new_attempt(name: str, job: Job, flow_run: str) -> Iterator[None]:
    """Makes a new, empty artifact the stage's latest, unless this flow run has done so before.

    So all the ranks, workers and retries of a run with `again` share one attempt.
    """
    latest, new = (standings(job, name, again).get(name) for again in (False, True))  # None if the stage is skipped
    attempt = new.artifact if new else None
    if attempt is None or (latest and latest.artifact and latest.artifact.info.get(BEGUN_BY) == flow_run):
        yield
        return
    attempt.update(None, **{BEGUN_BY: flow_run})
    try:
        yield
    finally:
        # If it was refused before it began, say for lack of disk, it must not hide the finished work.
        made = attempt.manifest()
        if made and not (made.total or made.complete or Lease(attempt.folder, WORK).anyone_else()):
            attempt.folder.remove(MANIFEST)


def _run(name: str, config: str, workdir: str, overrides: Sequence[str], with_inputs: bool, again: bool) -> Outcome:
    job = checked_job(config, workdir, overrides, name)
    require_inputs(
        name,
        job,
        (lambda missing: result_of(FLOWS[missing.stage.name], config, workdir, overrides)) if with_inputs else None,
        lambda missing: f"Run this again with with_inputs set to true, or first run {', then '.join(missing)}.",
    )
    run = current_run()
    with new_attempt(name, job, run.id) if again else nullcontext():
        if name == "generate" and job.config.compute.fan_out > 1 and runtime.deployment.id and has_work(name, job):
            outcome = spread(job, run)
        else:
            outcome = launch(name, job, run)
    if outcome.summary:
        relay(logging.INFO, outcome.summary)
    return outcome


def _describe(outcome: Outcome) -> str:
    return f"{outcome.action.capitalize()}: {outcome.path}" if outcome.path else outcome.summary


def _stage_flow(name: str, description: str) -> Flow[..., Any]:
    def stage(
        config: str, workdir: str, overrides: Sequence[str] = (), with_inputs: bool = False, again: bool = False
    ) -> State[Any]:
        """
        Args:
            config: A preset's name, or a YAML file.
            workdir: A folder, or a URL such as s3://bucket/run.
            overrides: Changes to the config, each as key=value.
            with_inputs: First run the missing stages that this one needs.
            again: Make a finished stage anew, in a new folder.
        """
        return final_state(lambda: _run(name, config, workdir, overrides, with_inputs, again), _describe)

    stage.__name__ = stage.__qualname__ = name
    return flow(name=name, description=description, flow_run_name=f"{name} {{config}}", persist_result=False)(stage)


FLOWS = {name: _stage_flow(name, description) for name, description in DESCRIPTIONS.items()}
prepare, teacher, generate, distill, adversarial, evaluate = FLOWS.values()  # the deployments' entry points


@flow(name="generate-shards", flow_run_name="shards {start}:{stop}", persist_result=False)
def generate_shards(config: str, workdir: str, start: int, stop: int, overrides: Sequence[str] = ()) -> State[Any]:
    """One worker's part of generation: the shards from `start` to `stop` - 1."""
    shards = range(start, stop)
    return final_state(
        lambda: launch("generate", checked_job(config, workdir, overrides, "generate"), current_run(), shards),
        _describe,
    )
