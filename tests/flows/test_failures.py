"""Cancelled flows, killed flows and dying workers, on a real server.

No test races a stage. Training is endless, and other work is held back by claiming its pieces.
"""

import signal
from contextlib import ExitStack

import pytest

from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage, standings
from xyzflow.pipeline.sweep.cells import Sweep
from xyzflow.storage.artifacts import CHECKPOINTS, Workdir
from xyzflow.storage.checkpoints import Checkpoints
from xyzflow.storage.trajectories import TrajectoryStore

pytestmark = pytest.mark.slow

WORKER = ["prefect", "worker", "start", "--pool=xyzflow", "--type=process", "--install-policy=never", "--limit=1"]
ENDLESS = ["teacher.steps=1000000", "teacher.checkpoint_every=1000000", "compute.device=cpu"]


@pytest.fixture(scope="module")
def services(terminal, services_at):
    (port,) = terminal.free_ports(1)
    services = services_at(f"http://127.0.0.1:{port}", None)
    home = str(terminal.folder.parent / "server")  # `xyzflow run` starts a server of its own on the usual one
    with terminal.start("prefect", "server", "start", f"--port={port}", "--no-ui", PREFECT_HOME=home) as server:
        terminal.until(lambda: server.poll() is not None or services.answers())
        registered = terminal.run("python", "-m", "xyzflow.flows.deployments", PREFECT_API_URL=services.api)
        assert registered.returncode == 0, registered.stderr + server.log.read_text()
        yield services


def worker(terminal, services, name, heartbeat=30):
    pace = {"PREFECT_WORKER_QUERY_SECONDS": "1", "PREFECT_WORKER_HEARTBEAT_SECONDS": str(heartbeat)}
    return terminal.start(*WORKER, f"--name={name}", PREFECT_API_URL=services.api, **pace)


def lose_power(terminal, process):
    for member in terminal.family(process):
        member.kill()


class Training:
    """One teacher that is never finished. Each test goes on from the checkpoint that the test before it left."""

    def __init__(self, terminal):
        self.terminal, self.workdir = terminal, terminal.folder / "endless"
        self.start = self.checkpoint()
        self.done = max((it.done for it in terminal.statuses("endless", "teacher")), default=0)

    def checkpoint(self):
        artifacts = Workdir(self.workdir).artifacts("teacher")
        return max((step for it in artifacts for step in Checkpoints(it.folder / CHECKPOINTS).steps()), default=0)

    def is_under_way(self):
        return any(it.state == "running" and it.done > self.done for it in self.terminal.statuses("endless", "teacher"))

    def check(self, family, output, checkpointed=True):
        self.terminal.until(lambda: not self.terminal.survivors(family), 120)
        assert [it.state for it in self.terminal.statuses("endless", "teacher")] == ["partial"]
        assert self.checkpoint() > self.start or not checkpointed
        assert f"going on from step {self.start}." in output or not self.start


@pytest.mark.parametrize(("event", "processes"), [("cancel", 1), ("cancel", 2), ("kill flow", 2), ("kill worker", 2)])
def test_a_deployment_that_is_stopped_checkpoints_and_leaves_no_process(terminal, services, event, processes):
    training, overrides = Training(terminal), [*ENDLESS, f"compute.processes={processes}"]
    with worker(terminal, services, f"{event} {processes}") as process:
        run = services.submit("pipeline", config="smoke", workdir="endless", overrides=overrides)
        services.until(run, training.is_under_way)
        stage = services.runs("teacher")[-1]["id"]
        services.until(run, lambda: not training.start or "going on from" in "".join(services.logs(stage)))
        family = terminal.family(process)
        assert len(family) >= (4 if processes == 2 else 2)
        if event == "cancel":
            services.post(f"flow_runs/{run}/set_state", state={"type": "CANCELLING"})
            assert services.ending(run)["type"] == services.ending(stage)["type"] == "CANCELLED"
        else:
            (family[0] if event == "kill worker" else family[0].children()[0]).kill()
            assert services.ending(run)["type"] == "CRASHED"
        training.check(family[1:], "".join(services.logs(stage)))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_ends_the_run_command_and_its_server(terminal, number, code):
    training, changes = Training(terminal), [word for override in ENDLESS for word in ("--set", override)]
    with terminal.start("xyzflow", "run", "smoke", "--workdir", "endless", *changes) as process:
        terminal.until(lambda: process.poll() is not None or training.is_under_way())
        family = terminal.family(process)
        assert len(family) == 2, process.log.read_text()
        process.send_signal(number)
        assert process.wait(120) == code
        training.check(family, process.log.read_text(), checkpointed=number != signal.SIGKILL)
    assert "Traceback" not in process.log.read_text()


def test_a_new_attempt_at_generation_spreads_over_workers_that_die_and_join(terminal, services, trained):
    overrides = ["generate.count=32", "generate.shard_size=4", "compute.fan_out=2"]
    job = Job.open("smoke", str(trained), overrides)
    run_stage("generate", job)
    before, artifact = len(job.workdir.artifacts("generate")), standings(job, "generate", True)["generate"].artifact

    def parts():
        return services.runs("generate-shards")

    with ExitStack() as stack:
        held = {shard: stack.enter_context(ExitStack()) for shard in (0, 6, 7)}
        for shard, claim in held.items():
            assert claim.enter_context(artifact.claim(shard))
        stack.enter_context(worker(terminal, services, "first"))
        run = services.submit("generate", config="smoke", workdir=str(trained), overrides=overrides, again=True)
        services.until(run, lambda: services.state(run)["type"] == "RUNNING")
        doomed = stack.enter_context(worker(terminal, services, "doomed", heartbeat=5))
        services.until(run, lambda: artifact.status().done == 5 * 4)
        lose_power(terminal, doomed)
        stack.enter_context(worker(terminal, services, "late"))
        held[0].close()
        services.until(run, lambda: len(parts()) == 2)
        held[7].close()
        services.ending(parts()[1]["id"])
        held[6].close()
        assert services.ending(run)["type"] == "COMPLETED"

    assert [
        (it["parameters"]["start"], it["parameters"]["stop"], it["labels"]["prefect.worker.name"], it["state_type"])
        for it in parts()
    ] == [(4, 8, "doomed", "CRASHED"), (7, 8, "late", "COMPLETED")]
    assert artifact.complete and not TrajectoryStore.open(artifact.folder).missing(32)
    assert len(job.workdir.artifacts("generate")) == before + 1


def test_a_study_spreads_over_workers_and_outlives_one(terminal, services, trained):
    (study := trained.parent / "rates.yaml").write_text("set: {model: regression}\ngrid: {distill.lr: [1e-4, 2e-4]}")
    overrides = ["compute.fan_out=2", "distill.steps=200", "distill.validate_every=200"]
    sweep = Sweep.open(Job.open("smoke", str(trained), overrides), str(study), "")
    students = [standings(cell.job, "distill")["distill"].artifact for cell in sweep.cells]

    with ExitStack() as stack:
        with ExitStack() as claims:
            assert all(claims.enter_context(student.claim("sweep")) for student in students)
            leader = stack.enter_context(worker(terminal, services, "leader"))
            run = services.submit("sweep", config="smoke", workdir=str(trained), study=str(study), overrides=overrides)
            services.until(run, lambda: "waiting for other workers" in "".join(services.logs(run)))
            services.until(run, lambda: sweep.artifact().manifest().info.get("mlflow_status"))
            (flow,) = terminal.family(leader)[0].children()
            flow.suspend()  # so that the helper is the one to take a cell
        try:
            helper = stack.enter_context(worker(terminal, services, "helper"))
            services.until(run, lambda: students[0].status().state == "running")
            lose_power(terminal, helper)
        finally:
            flow.resume()
        assert not students[0].complete
        assert services.ending(run)["type"] == "COMPLETED"
    assert all(artifact.complete for artifact in (*students, sweep.artifact()))
