import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from xyzflow.flows.fan_out import ranges
from xyzflow.flows.launch import launch
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage, standings

ON_CPU = ["compute.device=cpu", "compute.precision=float32"]


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("work"))
    run_stage("prepare", Job.open("smoke", folder, ON_CPU))
    return folder


def two(workdir, *overrides):
    return Job.open("smoke", workdir, [*ON_CPU, "compute.processes=2", *overrides])


def ranks():
    return [child for child in psutil.Process().children() if "xyzflow.flows.rank" in child.cmdline()]


def test_two_processes_on_loopback_train_the_weights_of_one(workdir, tmp_path):
    listening, done = set(), threading.Event()

    def watch():
        while not done.wait(0.1):
            try:
                listening.update(
                    (rank.pid, it.laddr.ip)
                    for rank in ranks()
                    for it in rank.net_connections()
                    if it.status == "LISTEN"
                )
            except psutil.Error:
                continue

    threading.Thread(target=watch, daemon=True).start()
    outcome = launch("teacher", two(workdir))
    done.set()
    assert [address for _, address in listening] == ["127.0.0.1"] * 2
    alone = run_stage("teacher", Job.open("smoke", str(tmp_path), ON_CPU), with_inputs=True)
    weights = [load_file(Path(it.path, "model.safetensors")) for it in (outcome, alone)]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
    assert (outcome.action, launch("teacher", two(workdir)).action) == ("ran", "reused")


@pytest.mark.slow
def test_the_cause_is_that_of_the_process_that_failed_first(workdir):
    job = two(workdir, "seed=1")
    run_stage("prepare", job)
    artifact = standings(job, "teacher")["teacher"].artifact
    with artifact.working(1), pytest.raises(PipelineError, match=f"is held by process {os.getpid()}"):
        launch("teacher", job)
    assert ranks() == []


@pytest.mark.slow
def test_a_killed_process_is_named_and_the_other_ends(workdir, terminal):
    job = two(workdir, "teacher.steps=1000000")

    def kill():
        terminal.until(lambda: any(it.state == "running" and it.done for it in terminal.statuses(workdir, "teacher")))
        next(rank for rank in ranks() if rank.environ()["RANK"] == "1").send_signal(signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    with pytest.raises(PipelineError, match="Process 1 was killed by SIGKILL"):
        launch("teacher", job)
    assert ranks() == []


@pytest.mark.parametrize("parts", [1, 2, 3, 7, 50])
def test_ranges_share_the_missing_shards_evenly(parts):
    missing = [0, 1, 2, 9, 10, 40, 41, 42, 43, 99]
    shares = [[shard for shard in missing if shard in span] for span in ranges(missing, parts)]
    assert [shard for share in shares for shard in share] == missing and len(shares) == min(parts, 10)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert ranges([], parts) == []
