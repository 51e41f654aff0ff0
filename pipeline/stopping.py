"""Pre-emption: SIGTERM asks for a stop at the next point where nothing is lost."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPPED = 128 + signal.SIGTERM
"""The exit status after such a stop."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only it may handle signals
        yield asked
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, previous)
