"""Finds the files of an embedded store that was moved or copied.

MLflow records absolute paths, and has no call that changes them. So the database keeps naming the folder in which it
was made, and that name is translated on the way to the files.
"""

from pathlib import Path

import mlflow
from mlflow.store.artifact.artifact_repository_registry import get_registered_artifact_repositories
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from ...storage.documents import KEY_LENGTH, content_hash

_roots: dict[str, tuple[str, str]] = {}  # by tracking URI: the root that the database names, and the real one


def recorded_root(uri: str) -> str:
    """The folder of files that the database names, as a URI that ends in a slash."""
    return mlflow.MlflowClient(uri).get_experiment("0").artifact_location.removesuffix("0")


def follow(uri: str, artifacts: Path) -> tuple[str, str]:
    """Makes this process look in `artifacts` for the store's files. Returns the recorded root and the real one."""
    _roots[uri] = recorded_root(uri), f"{artifacts.as_uri()}/"
    get_registered_artifact_repositories()["file"] = _MovedFiles  # type: ignore[assignment]
    return _roots[uri]


def experiment_location(uri: str, name: str) -> str | None:
    """Where a new experiment of an embedded store keeps its files. MLflow would use the current folder."""
    return _roots[uri][0] + content_hash(name)[:KEY_LENGTH] if uri in _roots else None


def files_on_disk(uri: str, location: str) -> Path | None:
    """The folder behind an artifact location, if the store is an embedded one."""
    return Path(_MovedFiles(location, uri).artifact_dir) if uri in _roots and location.startswith("file:") else None


class _MovedFiles(LocalArtifactRepository):
    def __init__(self, artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None) -> None:
        recorded, real = _roots.get(tracking_uri or mlflow.get_tracking_uri(), ("", ""))
        if artifact_uri.startswith(recorded):
            artifact_uri = real + artifact_uri.removeprefix(recorded)
        super().__init__(artifact_uri, tracking_uri, registry_uri)
