"""The MLflow store that needs no server: SQLite and a folder of files, in the work directory."""

from __future__ import annotations

import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ...storage.artifacts import Workdir
from ...storage.disk import explained
from ...storage.errors import StorageError
from ...storage.folder import Folder
from ...storage.leases import LEASES, Lease, in_turn
from .outbox import IDENTITY
from .places import ASIDE, EXPERIMENT, OUTBOX, records_folder, state_folder

if TYPE_CHECKING:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

WRITER = "writer"  # the folder of the lease that says which machine writes
FORMAT = "xyzflow.store", "1"  # a tag of the default experiment
HANDOVER_TIMEOUT = 60.0  # seconds that another machine gets to finish what it is sending

_QUIET = {
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # its errors come back as exceptions, and are reported without credentials
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the next round is the retry
}


class Embedded:
    def __init__(self, workdir: Workdir) -> None:
        self.workdir = workdir

    @property
    def folder(self) -> Path:
        return state_folder(self.workdir) / records_folder(self.workdir).name

    @property
    def database(self) -> Path:
        return self.folder / "mlflow.db"

    @property
    def artifacts(self) -> Path:
        return self.folder / "artifacts"

    @property
    def uri(self) -> str:
        return _uri(self.database)

    def uri_for_reading(self, **options: str) -> str:
        """A read-only URI, since MLflow otherwise migrates a database as it opens it."""
        from sqlalchemy import URL

        query = {"uri": "true", "mode": "ro", **options}
        return URL.create("sqlite+pysqlite", database=self.database.as_uri(), query=query).render_as_string()

    def avoid_users_store(self) -> None:
        """Take another folder if the usual one holds a store that XYZFlow did not make."""
        usual, aside = self.folder, self.workdir.folder / ASIDE
        if not aside.is_local or aside.exists():
            return
        has_files = self.artifacts.exists()  # asked first: a store of ours gets its database before its files
        if self.is_ours() if self.database.exists() else not has_files:
            return
        with explained("create", aside.path):
            aside.path.mkdir(exist_ok=True)
        with suppress(OSError):  # there is none, or another process was first
            (usual / OUTBOX).rename(aside.path / OUTBOX)

    def is_ours(self) -> bool:
        """Whether XYZFlow made the database. Writes nothing, not even SQLite's own side files."""
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        try:
            store = SqlAlchemyStore(self.uri_for_reading(immutable="1"), self.artifacts.as_uri())
            try:
                return FORMAT[0] in store.get_experiment("0").tags or _is_untagged_but_ours(store)
            finally:
                store.engine.dispose()
        except Exception:  # another version's schema, a write under way, or no store at all: the files have to tell
            used = (self.folder / LEASES).is_dir() and any(self.artifacts.glob("1/*/artifacts/config.yaml"))
            return used or (self.folder / WRITER / LEASES).is_dir()

    def open(self) -> str:
        """Creates the store if need be, tells this process where its files are, and returns its tracking URI."""
        from .moved import follow

        self.avoid_users_store()
        with in_turn(Folder(self.folder), "database"):
            try:
                if not self.database.exists():
                    self._create()
                follow(self.uri, self.artifacts)
            except Exception as error:  # MLflow's, SQLAlchemy's or the system's
                reason = str(error).partition("\n")[0]
                raise StorageError(f"Cannot open the MLflow store in {self.folder}: {reason}") from error
        return self.uri

    def _create(self) -> None:
        """Builds the database under another name, since nothing can open one whose migration was killed."""
        from mlflow.entities import ExperimentTag
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        draft = self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            path = draft / f"{secrets.token_hex(4)}.db"  # MLflow reuses the connection of a name that it has seen
            store = SqlAlchemyStore(_uri(path), self.artifacts.as_uri())
            store.set_experiment_tag("0", ExperimentTag(*FORMAT))
            store.create_experiment(EXPERIMENT)
            store.engine.dispose()
            path.replace(self.database)
        finally:
            shutil.rmtree(draft)


def _is_untagged_but_ours(store: SqlAlchemyStore) -> bool:
    """The first format has no tag. Its experiment was made along with the database, and keeps its files beside it."""
    from mlflow.entities import ViewType

    default, first = store.get_experiment("0"), store.get_experiment("1")
    beside = first.artifact_location.startswith("file:") and first.artifact_location.endswith("/mlflow/artifacts/1")
    oldest = store.search_runs(["1"], "", ViewType.ALL, 1, ["start_time ASC"])
    named = first.name == EXPERIMENT or any(IDENTITY in run.data.tags for run in oldest)
    return beside and named and first.creation_time - default.creation_time < 10_000


def import_mlflow() -> None:
    """Call it on the main thread: two threads that import pandas at once can each get half of it."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    from . import mlflow_run  # noqa: F401


def _uri(database: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database)).render_as_string()


class Writer:
    """Which machine may write to the store, since SQLite's own locks cannot be trusted across machines.

    The processes of one machine share this lease. It ends with them, and then any machine may take it.
    """

    def __init__(self, store: Embedded) -> None:
        store.avoid_users_store()
        self._store, self._host = store, socket.gethostname()
        self._folder = Folder(store.folder / WRITER)
        self._lease = Lease(self._folder, self._host, shared=True)
        self._held = False

    def acquire(self) -> str | None:
        """Take or keep the lease and return None, or return who has it. Yields to a machine that is taking over."""
        if not self._held and not self._rival():
            self._announce()
        if rival := self._rival():
            self.release()
            return rival
        return None if self._held else self.acquire()

    @contextmanager
    def taking_over(self) -> Iterator[None]:
        """Take the lease from a stage on another machine, and hold it for the block."""
        self._announce()
        try:
            deadline = time.monotonic() + HANDOVER_TIMEOUT
            while rival := self._rival():
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"The MLflow store in {self._store.folder} is in use by {rival}, and only one machine may "
                        "write to it. If that is `xyzflow up`, use it or stop it."
                    )
                time.sleep(0.2)
            yield
        finally:
            self.release()

    def release(self) -> None:
        if self._held:
            self._held = False
            self._lease.release()

    def _announce(self) -> None:
        self._lease.sweep()
        self._held = self._lease.acquire() is None

    def _rival(self) -> str | None:
        hosts = {unquote(file.partition("@")[0]) for file in (self._folder / LEASES).list()} - {self._host}
        return next((who for host in hosts for who in Lease(self._folder, host).holders()), None)
