"""MLflow's own server on an embedded store, which may have moved. `app` is a factory for uvicorn."""

import os
import re
from typing import Any

from ...storage.artifacts import Workdir
from .embedded import Embedded

WORKDIR = "XYZFLOW_SERVED_WORKDIR"


def app() -> Any:
    from flask import request
    from mlflow import server
    from mlflow.server.fastapi_app import create_fastapi_app
    from mlflow.server.handlers import initialize_backend_stores

    from .moved import follow

    store = Embedded(Workdir(os.environ[WORKDIR]))
    recorded, real = follow(store.uri, store.artifacts)
    os.environ[server.BACKEND_STORE_URI_ENV_VAR] = store.uri
    os.environ[server.ARTIFACT_ROOT_ENV_VAR] = recorded
    initialize_backend_stores(store.uri, store.uri, recorded)

    @server.app.after_request
    def with_real_paths(response: Any) -> Any:
        """Clients read and write the files themselves, at the paths that the server gives them."""
        if recorded != real and response.is_json and not response.is_streamed:
            response.set_data(response.get_data().replace(f'"{recorded}'.encode(), f'"{real}'.encode()))
        return response

    @server.app.after_request
    def with_room_for_pictures(response: Any) -> Any:
        """A picture's card lists all the run's parameters first, which hides the picture. No setting turns that off."""
        if response.status_code == 200 and re.search(r"/main\.\w+\.js$", request.path):
            response.direct_passthrough = False
            response.set_data(response.get_data().replace(b"this.showRunParams=!0", b"this.showRunParams=!1"))
        return response

    return create_fastapi_app()
