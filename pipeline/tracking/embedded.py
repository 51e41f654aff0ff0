"""The MLflow store that needs no server: SQLite and a folder of files, in the work directory."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from ...storage.artifacts import Workdir
from ...storage.documents import KEY_LENGTH, content_hash
from ...storage.folder import Folder
from ...storage.leases import in_turn
from .outbox import FOLDER

EXPERIMENT = "xyzflow"

_LOCATIONS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


def state_folder(workdir: Workdir) -> Path:
    """Where a work directory's databases are. SQLite needs a disk, so those of a URL are on this machine."""
    if workdir.folder.is_local:
        return workdir.folder.path
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "xyzflow" / f"{workdir.folder.name}-{content_hash(str(workdir))[:KEY_LENGTH]}"


class Embedded:
    def __init__(self, workdir: Workdir) -> None:
        self.folder = state_folder(workdir) / FOLDER
        self.database = self.folder / "mlflow.db"
        self.artifacts = (self.folder / "artifacts").as_uri()

    def open(self) -> str:
        """Its tracking URI, once it exists and knows where it is."""
        with in_turn(Folder(self.folder), "database"):
            if not self.database.exists():
                self._create()
            self._follow_move()
        return _uri(self.database)

    def _create(self) -> None:
        """Under another name, since a migration that is killed half way leaves a database that nothing can open."""
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        store = SqlAlchemyStore(_uri(draft / self.database.name), self.artifacts)
        store.create_experiment(EXPERIMENT)
        store.engine.dispose()
        (draft / self.database.name).replace(self.database)
        draft.rmdir()

    def _follow_move(self) -> None:
        """MLflow records absolute paths. The default experiment's tells where the folder used to be."""
        with closing(sqlite3.connect(self.database, timeout=60)) as database, database:
            (default,) = database.execute(
                "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
            ).fetchone()
            paths = {"old": default.removesuffix("0"), "new": f"{self.artifacts}/"}
            if paths["old"] == paths["new"]:
                return
            for table, columns in _LOCATIONS.items():
                for column in columns:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        paths,
                    )


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT


def _uri(database: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database)).render_as_string()
