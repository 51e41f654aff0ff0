"""`xyzflow up`: the Prefect server, a worker, the deployments and the MLflow UI, on this machine alone."""

import errno
import shlex
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ..pipeline.errors import PipelineError
from ..pipeline.tracking import links, ui
from ..pipeline.tracking.places import state_folder
from ..pipeline.tracking.sender import collecting
from ..storage.artifacts import Workdir
from ..storage.disk import explained
from ..storage.folder import Folder
from ..storage.leases import Lease
from .children import HOST, Service, exit_on_sigterm
from .server import PORT, home, own_server
from .worker import ARGUMENTS, WorkerService

WORKER = "xyzflow-up"

_READY = """\
Prefect  {prefect}
MLflow   {mlflow}

In another terminal, with your own preset or file in place of digits:
  export PREFECT_API_URL={prefect}/api
  prefect deployment run pipeline/xyzflow -p config=digits -p {workdir} --watch
  prefect deployment run generate/xyzflow -p config=digits -p {workdir} -p with_inputs=true

Relative paths start from {here}. The services' output is in {logs}.
Ctrl-C stops everything."""


def up(workdir: str, prefect_port: int = PORT, mlflow_port: int = links.PORT) -> None:
    """Starts the services and watches them. On Ctrl-C or SIGTERM it stops them all, and returns."""
    place = Workdir(workdir)
    if prefect_port == mlflow_port:
        raise PipelineError(f"Prefect and MLflow cannot share port {mlflow_port}. Give each its own.")
    _check_port(prefect_port, "--prefect-port")
    _check_port(mlflow_port, "--mlflow-port")
    logs = state_folder(place) / "logs"
    with explained("create", logs):
        logs.mkdir(parents=True, exist_ok=True)

    with suppress(KeyboardInterrupt, SystemExit), exit_on_sigterm(), ExitStack() as stack:
        if holder := stack.enter_context(Lease(Folder(home()), "up")):  # two workers would take each other's runs
            raise PipelineError(
                f"`xyzflow up` is running already, as {holder}, and serves any work directory. "
                "Use that one, stop it, or set PREFECT_HOME to another folder for this one."
            )
        print("Starting Prefect and MLflow...", flush=True)
        services: list[Service] = []
        runs_page = ""

        def start_mlflow() -> None:
            nonlocal runs_page
            runs_page = links.runs_page(stack.enter_context(collecting(place)))
            services.append(stack.enter_context(_mlflow(place, mlflow_port, logs)))

        services.append(stack.enter_context(own_server(prefect_port, logs / "prefect.log", True, start_mlflow)))
        from .deployments import register
        from .restarts import cancel_restarts, restart_orphans

        def on_exit(kind: type[BaseException] | None, *_: object) -> None:
            if kind is KeyboardInterrupt:  # the user has stopped the runs, though Prefect takes that for a crash
                restart_orphans(WORKER)  # those that had not begun
                cancel_restarts("Ctrl-C stopped `xyzflow up`. Retry this run to go on from its checkpoint.")

        register()
        if count := restart_orphans(WORKER):
            print(f"Runs that the last `xyzflow up` left unfinished, and that now count as crashed: {count}.")
        stack.push(on_exit)
        mlflow = f"http://{HOST}:{mlflow_port}"
        services[0].wait_for(f"{mlflow}/health")
        services.append(stack.enter_context(_worker(mlflow, logs)))
        prefect, parameter = f"http://{HOST}:{prefect_port}", shlex.quote(f"workdir={workdir}")
        runs = f"{mlflow}/{runs_page}"
        print(_READY.format(prefect=prefect, mlflow=runs, workdir=parameter, here=Path.cwd(), logs=logs), flush=True)
        stack.callback(print, "Stopping. Running stages write a checkpoint first.", flush=True)
        while True:
            time.sleep(0.5)
            for service in services:
                service.check()


def _check_port(port: int, option: str) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        problem = "is taken by another program" if error.errno == errno.EADDRINUSE else "cannot be used"
        raise PipelineError(f"Port {port} {problem}. Choose another with {option}.") from None


def _mlflow(workdir: Workdir, port: int, logs: Path) -> Service:
    arguments = ["--factory", f"{ui.__name__}:app", f"--host={HOST}", f"--port={port}"]
    settings = {ui.WORKDIR: str(workdir), "MLFLOW_LOGGING_LEVEL": "INFO"}
    settings["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # it has no job runners, which take gigabytes
    return Service("The MLflow server", "uvicorn", arguments, settings, logs / "mlflow.log")


def _worker(mlflow: str, logs: Path) -> Service:
    settings = {"MLFLOW_TRACKING_URI": mlflow, links.UI_URL: mlflow, "PREFECT_WORKER_QUERY_SECONDS": "2"}
    arguments = [*ARGUMENTS, f"--name={WORKER}"]
    return WorkerService("The Prefect worker", "prefect", arguments, settings, logs / "worker.log")
