"""Prefect's server as a factory for uvicorn. It is a module of its own so that the server imports no torch."""

from typing import Any

from prefect.server.api.server import create_app
from prefect.settings import get_current_settings


def app() -> Any:
    """A server without a UI serves one command, so it also leaves out the scheduler and other background services."""
    return create_app(ephemeral=not get_current_settings().server.ui.enabled, final=True)
