"""The Prefect API that a command talks to: the user's, or a server of its own on Prefect's usual database.

Prefect's commands read that database too when no API is set. So they find the deployments of `xyzflow up` from any
terminal, and its UI shows the runs of earlier commands.
"""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.context import get_settings_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, get_current_settings, temporary_settings

from ..pipeline.errors import PipelineError
from ..pipeline.tracking.redaction import redacted
from ..storage.folder import Folder
from ..storage.leases import in_turn
from ..storage.scratch import scratch
from .children import HOST, Service, free_port

PORT = 4200


def home() -> Path:
    return get_current_settings().home / "xyzflow"


@contextmanager
def own_server(port: int, log: Path, ui: bool, meanwhile: Callable[[], object]) -> Iterator[Service]:
    """Start a server, and point this process and its children to it. `meanwhile` runs while it starts."""
    address = f"http://{HOST}:{port}"
    # By default any web page may call the API, and so have the worker run any command.
    settings = {"PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address, "PREFECT_SERVER_UI_ENABLED": str(ui)}
    if ui:
        settings |= {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home() / "ui")}
    arguments = ["--factory", f"{__package__}.prefect_app:app", f"--host={HOST}", f"--port={port}"]
    arguments += ["--log-level=warning", "--timeout-graceful-shutdown=3"]
    hint = f"If the fault is with the database in {home().parent}, set PREFECT_HOME to another folder."
    with ExitStack() as stack:
        with in_turn(Folder(home()), "start"):  # two servers must not migrate the database at once
            server = stack.enter_context(Service("The Prefect server", "uvicorn", arguments, settings, log, hint))
            meanwhile()
            server.wait_for(f"{address}/api/health")
        # Without a UI of its own, links lead to the one that `xyzflow up` will serve.
        urls: dict[Any, str] = {
            PREFECT_API_URL: f"{address}/api",
            PREFECT_UI_URL: address if ui else f"http://{HOST}:{PORT}",
        }
        stack.enter_context(temporary_settings(urls))
        direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
        inherited = {setting.name: url for setting, url in urls.items()} | {"no_proxy": direct, "NO_PROXY": direct}
        stack.enter_context(_environment(inherited))
        stack.callback(_drain)
        yield server


@contextmanager
def api(meanwhile: Callable[[], object]) -> Iterator[None]:
    """Checks that the user's server answers or, if none is set, runs a temporary one for the block."""
    if url := get_current_settings().api.url:
        with get_client(sync_client=True) as client:
            error = client.api_healthcheck()
        if error is not None:
            reason = str(error).partition("\n")[0] or type(error).__name__
            source, removal = _source(url)
            raise PipelineError(
                redacted(f"{source} {url}, where no Prefect API answers ({reason}). ")
                + f"Start that server, correct the address (it ends in /api), or run without a server: {removal}"
            )
        yield
        return
    with scratch() as logs, own_server(free_port(), logs / "log", False, meanwhile):
        yield


def _source(url: str) -> tuple[str, str]:
    """What sets the API's address, as the start of a sentence, and how to take it away."""
    if os.environ.get("PREFECT_API_URL"):
        return "PREFECT_API_URL is", "unset PREFECT_API_URL"
    for file in map(Path, (".env", "prefect.toml", "pyproject.toml")):  # Prefect prefers these to a profile
        if file.is_file() and url.encode() in file.read_bytes():
            return f"{file.absolute()} gives Prefect the address", "remove it from that file."
    profile = get_settings_context().profile.name
    return (
        f"The Prefect profile {profile!r}, in {get_current_settings().profiles_path}, has the address",
        f"prefect --profile {shlex.quote(profile)} config unset PREFECT_API_URL",
    )


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def _drain() -> None:
    """Prefect sends logs and events from threads, which would otherwise wait for a server that is gone."""
    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=10)
