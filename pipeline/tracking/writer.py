"""Which machine may write to the embedded store. SQLite's own locks cannot be trusted across machines."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from ...storage.errors import StorageError
from ...storage.folder import Folder
from ...storage.leases import LEASES, Lease
from .embedded import WRITER, Embedded

HANDOVER_TIMEOUT = 60.0  # seconds that another machine gets to finish what it is sending


class Writer:
    """A lease that the processes of one machine share. It ends with them, and then any machine may take it."""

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
