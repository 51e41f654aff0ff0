"""One user's day, in order: `xyzflow run`, a move, then `xyzflow up` and its deployments, then Ctrl-C."""

import re
import signal
import socket
from pathlib import Path

import httpx
import mlflow
import numpy as np
import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import use_profile
from prefect.settings import Profile

from xyzflow.flows.fan_out import online_workers
from xyzflow.flows.server import api
from xyzflow.flows.services import up
from xyzflow.models.model import Model
from xyzflow.pipeline.errors import PipelineError
from xyzflow.storage.artifacts import Workdir

STAGES = ["prepare", "teacher", "generate", "distill", "adversarial", "evaluate"]


@pytest.fixture(scope="module")
def first_run(terminal):
    result = terminal.run("xyzflow", "run", "smoke", "--workdir", "runs/before")
    assert result.returncode == 0, result.stderr
    (terminal.folder / "runs/before").rename(terminal.folder / "runs/first")
    return result


@pytest.fixture(scope="module")
def services(terminal, first_run):
    with terminal.up("runs/first") as services:
        yield services


def test_run_needs_no_server_and_shows_only_its_own_lines(terminal, first_run):
    assert [terminal.statuses("runs/first", stage)[0].state for stage in STAGES] == ["complete"] * 6
    assert "regression" in first_run.stdout
    assert re.findall(r"(\w+): running in", first_run.stderr) == STAGES
    assert all(re.match(r"\d\d:\d\d:\d\d \w[\w ]*: ", line) for line in first_run.stderr.splitlines()), first_run.stderr


def test_both_uis_show_the_earlier_run_and_link_to_each_other(terminal, services):
    assert services.prefect in services.process.log.read_text() and services.mlflow in services.process.log.read_text()
    for address in (services.prefect, services.mlflow):
        assert "<html" in httpx.get(address, follow_redirects=True, trust_env=False).text
    tracked = services.tracked()
    for stage in STAGES:
        (artifact,) = Workdir(terminal.folder / "runs/first").artifacts(stage)
        run, flow_run = tracked[artifact.manifest().info["mlflow_run"]], services.runs(artifact.stage)[0]
        assert (run["status"], flow_run["state_type"]) == ("FINISHED", "COMPLETED")
        assert f"/runs/flow-run/{flow_run['id']})" in run["tags"]["mlflow.note.content"]
        assert run["run_name"] == flow_run["name"] == f"{stage} smoke"
        link, *_ = services.post(
            "artifacts/filter", artifacts={"flow_run_id": {"any_": [flow_run["id"]]}, "key": {"any_": ["mlflow-run"]}}
        )
        assert f"(http://127.0.0.1:5000/#/experiments/1/runs/{run['run_id']}?" in link["data"]
        assert sum("running in" in line for line in services.logs(flow_run["id"])) == 1


def test_the_moved_store_shows_its_pictures_and_a_plain_client_loads_its_models(terminal, services, monkeypatch):
    (artifact,) = Workdir(terminal.folder / "runs/first").artifacts("adversarial")
    run_id = artifact.manifest().info["mlflow_run"]
    with httpx.Client(base_url=services.mlflow, params={"run_id": run_id}, timeout=60, trust_env=False) as browser:
        files = browser.get("ajax-api/2.0/mlflow/artifacts/list", params={"path": "images"}).json()["files"]
        picture = next(file["path"] for file in files if file["path"].endswith(".png"))
        assert browser.get("get-artifact", params={"path": picture}).content.startswith(b"\x89PNG")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", services.mlflow)
    mlflow.register_model(f"runs:/{run_id}/adversarial", "digits")
    images = mlflow.pyfunc.load_model("models:/digits/1").predict([1, 0], params={"seed": 3})
    assert np.array_equal(images, Model.load(artifact.folder.path).sample([1, 0], seed=3))
    assert not (terminal.folder / "runs/before").exists()


def test_workers_beyond_the_first_page_count_as_online(services):
    services.post("work_pools/", name="crowd", type="process")
    names = {f"worker {number}" for number in range(203)}
    with SyncPrefectClient(services.api) as client:
        for name in names:
            client.send_worker_heartbeat("crowd", name, heartbeat_interval_seconds=600)
        assert online_workers(client, "crowd") == names


def test_a_deployment_fails_with_its_cause_and_a_rerun_goes_on(terminal, services, tmp_path):
    (terminal.folder / "mine.yaml").write_text("preset: smoke\ngenerate: {count: 32}")
    command = [
        "prefect",
        "deployment",
        "run",
        "generate/xyzflow",
        "-p",
        "config=mine.yaml",
        "-p",
        "workdir=runs/second",
    ]

    def ending(*more, **environment):
        submitted = terminal.run(*command, *more, cwd=tmp_path, **environment)
        assert submitted.returncode == 0, submitted.stdout + submitted.stderr
        run = re.search(r"UUID: (\S+)", submitted.stdout)[1]
        return services.ending(run), services.logs(run)

    state, lines = ending(PREFECT_API_URL=services.api)
    assert state["type"] == "FAILED" and "generate needs the stage prepare" in state["message"]
    assert "or first run prepare, then teacher." in state["message"]
    assert "Traceback" not in "".join(lines), lines

    state, _ = ending("-p", "with_inputs=true")  # from a terminal that knows of no server
    assert state["type"] == "COMPLETED", state
    (artifact,) = Workdir(terminal.folder / "runs/second").artifacts("generate")
    assert artifact.status().done == 32
    assert services.tracked()[artifact.manifest().info["mlflow_run"]]["status"] == "FINISHED"


def test_prefect_yaml_holds_the_deployments_that_up_registers(terminal, services):
    def deployments():
        fields = ["name", "work_pool_name", "job_variables", "pull_steps", "parameters_as_shown"]
        found = services.post("deployments/filter")
        for it in found:
            it["parameters_as_shown"] = it["parameter_openapi_schema"]["properties"]
        return found, {it["entrypoint"]: {field: it[field] for field in fields} for it in found}

    found, registered = deployments()
    for deployment in found:
        services.request("DELETE", f"deployments/{deployment['id']}")
    root = Path(__file__).parents[2]
    deployed = terminal.run("prefect", "--no-prompt", "deploy", "--all", cwd=root, PREFECT_API_URL=services.api)
    assert deployed.returncode == 0, deployed.stdout
    assert deployments()[1] == registered and len(registered) == 9


def test_a_failing_stage_reaches_the_terminal_as_a_message(terminal, services):
    (shard,) = Path(terminal.statuses("runs/first", "teacher")[0].path).glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1])
    failed = terminal.run("xyzflow", "run", "smoke", "--workdir", "runs/first", PREFECT_API_URL=services.api)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr, failed.stderr
    assert failed.stderr.count(str(shard)) == 1 and failed.stderr.splitlines()[-1].startswith("Error: ")
    for flow in ("pipeline", "teacher"):
        state = services.runs(flow)[-1]["state"]
        assert state["type"] == "FAILED" and str(shard) in state["message"]


def test_services_are_closed_to_other_machines_and_web_pages(terminal, services):
    sockets = [it for member in terminal.family(services.process) for it in member.net_connections()]
    assert {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert httpx.get(services.mlflow, headers={"Host": "example.org"}, trust_env=False).status_code == 403
    for origin, allowed in ((services.prefect, True), ("https://example.org", False)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert httpx.options(f"{services.api}/deployments/", headers=headers, trust_env=False).is_success == allowed


def test_ctrl_c_stops_everything(terminal, services):
    family = terminal.family(services.process)
    assert len(family) >= 4
    services.process.send_signal(signal.SIGINT)
    assert services.process.wait(60) == 0
    assert terminal.survivors(family) == [] and "Traceback" not in services.process.log.read_text()


def test_a_taken_port_is_named_before_anything_starts(terminal, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(PipelineError, match=f"Port {port} is taken.*--mlflow-port"):
            up(str(tmp_path / "work"), terminal.free_ports(1)[0], port)
    assert not (tmp_path / "work").exists()


def test_an_unreachable_prefect_server_is_named_without_its_password(terminal):
    address = f"127.0.0.1:{terminal.free_ports(1)[0]}/api"
    command = ["xyzflow", "run", "smoke", "--workdir", "runs/none"]
    failed = terminal.run(*command, PREFECT_API_URL=f"http://ada:hunter2@{address}")
    assert failed.returncode == 1 and failed.stderr.startswith(f"Error: PREFECT_API_URL is http://{address}")
    assert "hunter2" not in failed.stderr and not (terminal.folder / "runs/none").exists()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_stopped_server_is_traced_to_the_profile_or_file_that_names_it(terminal, tmp_path, monkeypatch, in_a_file):
    url = f"http://127.0.0.1:{terminal.free_ports(1)[0]}/api"
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text(f"PREFECT_API_URL={url}" * in_a_file)
    cause = r"\.env gives Prefect" if in_a_file else r"profile 'lab'.* prefect --profile lab config unset"
    profile = Profile(name="lab", settings={"PREFECT_API_URL": url})
    with use_profile(profile), pytest.raises(PipelineError, match=cause), api(meanwhile=lambda: None):
        pass
