"""The `again` parameter of a flow: one new attempt at a stage, shared by the run's ranks, workers and retries."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..pipeline.job import Job
from ..pipeline.runner import standings
from ..storage.artifacts import WORK, Artifact
from ..storage.leases import Lease
from ..storage.manifest import MANIFEST

BEGUN_BY = "flow_run"  # in a manifest's info


@contextmanager
def new_attempt(name: str, job: Job, flow_run: str) -> Iterator[None]:
    """Makes a new, empty artifact the stage's latest, unless this flow run has done so before."""
    latest, attempt = _artifact(name, job, False), _artifact(name, job, True)
    if attempt is None or (latest and latest.info.get(BEGUN_BY) == flow_run):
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


def _artifact(name: str, job: Job, again: bool) -> Artifact | None:
    """None for a stage that is skipped."""
    standing = standings(job, name, again).get(name)
    return standing.artifact if standing else None
