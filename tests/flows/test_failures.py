"""Cancelled flows, killed flows and dying workers, on a real server."""

import signal
from contextlib import ExitStack

import psutil
import pytest

from xyzflow.storage.artifacts import Workdir
from xyzflow.storage.trajectories import TrajectoryStore

pytestmark = pytest.mark.slow

WORKER = ["prefect", "worker", "start", "--pool=xyzflow", "--type=process", "--install-policy=never", "--limit=1"]
ENDLESS = ["teacher.steps=1000000", "teacher.checkpoint_every=1000000", "compute.device=cpu"]


@pytest.fixture(scope="module")
def services(terminal, services_at):
    (port,) = terminal.free_ports(1)
    services = services_at(f"http://127.0.0.1:{port}", None)
    with terminal.start("prefect", "server", "start", f"--port={port}", "--no-ui") as server:
        register = ["python", "-m", "xyzflow.flows.deployments"]
        terminal.until(lambda: any(it.status == "LISTEN" for it in psutil.Process(server.pid).net_connections()))
        assert terminal.run(*register, PREFECT_API_URL=services.api).returncode == 0
        yield services


def worker(terminal, services, name):
    pace = {"PREFECT_WORKER_QUERY_SECONDS": "1", "PREFECT_WORKER_HEARTBEAT_SECONDS": "10"}
    return terminal.start(*WORKER, f"--name={name}", PREFECT_API_URL=services.api, **pace)


def training(terminal, workdir, beyond=0):
    terminal.until(
        lambda: any(it.state == "running" and it.done > beyond for it in terminal.statuses(workdir, "teacher"))
    )


def checkpointed(terminal, workdir):
    (artifact,) = Workdir(terminal.folder / workdir).artifacts("teacher")
    assert artifact.status().state == "partial"
    return bool((artifact.folder / "checkpoints").list())


@pytest.mark.parametrize("processes", [1, 2])
def test_a_cancelled_run_checkpoints_and_leaves_no_process(terminal, services, processes):
    workdir, overrides = f"cancel-{processes}", [*ENDLESS, f"compute.processes={processes}"]
    with worker(terminal, services, workdir) as process:
        run = services.submit("pipeline", config="smoke", workdir=workdir, overrides=overrides)
        training(terminal, workdir)
        family = terminal.family(process)[1:]
        services.post(f"flow_runs/{run}/set_state", state={"type": "CANCELLING"})
        assert services.ending(run)["type"] == "CANCELLED"
        terminal.until(lambda: not terminal.survivors(family), 60)
    assert checkpointed(terminal, workdir)
    assert services.runs("teacher")[-1]["state_type"] == "CANCELLED"


@pytest.mark.parametrize("victim", ["worker", "flow"])
def test_no_process_survives_a_kill_and_a_rerun_goes_on(terminal, services, victim):
    parameters = {"config": "smoke", "workdir": victim, "overrides": [*ENDLESS, "compute.processes=2"]}
    with worker(terminal, services, victim) as process:
        services.submit("teacher", **parameters, with_inputs=True)
        training(terminal, victim)
        family = terminal.family(process)
        assert len(family) == 4
        (family[0] if victim == "worker" else family[0].children()[0]).kill()
        terminal.until(lambda: not terminal.survivors(family[1:]), 60)
    assert checkpointed(terminal, victim)
    with worker(terminal, services, f"after-{victim}"):
        run = services.submit("teacher", **parameters)
        terminal.until(lambda: any("going on from step" in line for line in services.logs(run)))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_ends_the_run_command_and_its_server(terminal, number, code):
    changes = [word for override in ENDLESS for word in ("--set", override)]
    with terminal.start("xyzflow", "run", "smoke", "--workdir", number.name, *changes) as process:
        training(terminal, number.name)
        family = terminal.family(process)
        assert len(family) == 2
        process.send_signal(number)
        assert process.wait(60) == code
        terminal.until(lambda: not terminal.survivors(family), 60)
    assert "Traceback" not in process.log.read_text()
    assert checkpointed(terminal, number.name) or number == signal.SIGKILL


def test_generation_spreads_over_workers_that_join_and_die(terminal, services):
    overrides = ["generate.count=4800", "generate.shard_size=48", "generate.batch_size=48", "compute.fan_out=2"]

    def parts():
        return services.runs("generate-shards")

    def helping(part):
        return any("running in" in line for line in services.logs(part["id"]))

    with ExitStack() as stack:
        stack.enter_context(worker(terminal, services, "first"))
        run = services.submit("generate", config="smoke", workdir="spread", overrides=overrides, with_inputs=True)
        terminal.until(lambda: services.state(run)["type"] == "RUNNING")
        doomed = stack.enter_context(worker(terminal, services, "doomed"))
        terminal.until(lambda: parts() and helping(parts()[0]))
        for member in terminal.family(doomed):  # as when its machine loses power
            member.kill()
        stack.enter_context(worker(terminal, services, "late"))
        assert services.ending(run)["type"] == "COMPLETED"

    lost, retry = parts()[:2]
    assert (lost["parameters"]["start"], lost["parameters"]["stop"], lost["state_type"]) == (50, 100, "CRASHED")
    assert (retry["labels"]["prefect.worker.name"], retry["state_type"]) == ("late", "COMPLETED")
    assert 50 < retry["parameters"]["start"] < retry["parameters"]["stop"] == 100
    (artifact,) = Workdir(terminal.folder / "spread").artifacts("generate")
    assert artifact.status().state == "complete" and not TrajectoryStore.open(artifact.folder).missing(4800)


def test_a_study_spreads_over_workers_and_outlives_one(terminal, services):
    (terminal.folder / "rates.yaml").write_text("set: {model: regression}\ngrid: {distill.lr: [1e-4, 2e-4, 3e-4]}")

    def helper():
        return [run for run in services.runs("sweep") if run["parent_task_run_id"]]

    def helping():
        return helper() and any("distill: running in" in line for line in services.logs(helper()[0]["id"]))

    with ExitStack() as stack:
        stack.enter_context(worker(terminal, services, "leader"))
        overrides = ["compute.fan_out=2", "distill.steps=600", "distill.validate_every=600"]
        run = services.submit("sweep", config="smoke", workdir="study", study="rates.yaml", overrides=overrides)
        terminal.until(lambda: services.state(run)["type"] == "RUNNING")
        doomed = stack.enter_context(worker(terminal, services, "helper"))
        terminal.until(helping)
        for member in terminal.family(doomed):
            member.kill()
        assert services.ending(run)["type"] == "COMPLETED"

    states = {
        stage: [it.state for it in terminal.statuses("study", stage)] for stage in ("teacher", "distill", "sweep")
    }
    assert states == {"teacher": ["complete"], "distill": ["complete"] * 3, "sweep": ["complete"]}
