import pytest

from xyzflow.flows.stages import new_attempt
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage


def test_a_flow_run_makes_one_attempt_however_often_it_is_retried(trained):
    job = Job.open("smoke", str(trained))
    first = run_stage("generate", job).path

    def attempt(flow_run):
        with new_attempt("generate", job, flow_run):
            return run_stage("generate", job)

    with pytest.raises(PipelineError), new_attempt("generate", job, "one"):
        raise PipelineError("refused before any work")
    assert run_stage("generate", job).path == first

    made, retried, another = attempt("one"), attempt("one"), attempt("two")
    assert [it.action for it in (made, retried, another)] == ["ran", "reused", "ran"]
    assert made.path == retried.path and len({first, made.path, another.path}) == 3
