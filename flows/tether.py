"""Ends a process when its parent dies, even by `kill -9`.

`python -m xyzflow.flows.tether PARENT MODULE ARGUMENTS...` runs a module that way.
"""

import os
import runpy
import signal
import sys
import threading
import time

GRACE = 25.0
"""Seconds between SIGTERM and SIGKILL for a process that has no checkpoint to write."""

_grace = GRACE


def set_grace_period(seconds: float) -> None:
    """Sets the time that this process has to end, should its parent die."""
    global _grace
    _grace = seconds


def follow(parent: int) -> None:
    """Starts a thread that ends this process once `parent` has died."""

    def send(number: signal.Signals) -> None:
        leader = os.getpgrp() == os.getpid()  # then the group holds this process's descendants, and no others
        (os.killpg if leader else os.kill)(os.getpid(), number)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        send(signal.SIGTERM)
        time.sleep(_grace)
        send(signal.SIGKILL)

    threading.Thread(target=watch, name="tether", daemon=True).start()


if __name__ == "__main__":
    from . import tether  # as `__main__` this file is a second copy, which `set_grace_period` would not reach

    tether.follow(int(sys.argv[1]))
    # A script's background commands inherit an ignored SIGINT, by which Prefect's worker stops itself.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
