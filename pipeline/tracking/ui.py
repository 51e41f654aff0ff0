"""MLflow's own server on an embedded store, which may have moved. `app` is a factory for uvicorn."""

import os
from typing import Any

from ...storage.artifacts import Workdir
from .embedded import Embedded

WORKDIR = "XYZFLOW_SERVED_WORKDIR"


def app() -> Any:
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

    return create_fastapi_app()
