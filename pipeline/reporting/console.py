"""XYZFlow's log lines on the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for every line: a progress bar replaces it, to keep the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or os.environ.get("RANK", "0") == "0":
            print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def console_logging() -> Iterator[None]:
    """Prints each line once, for the block. A handler or a level that the caller gave the logger `xyzflow` wins."""
    log, handler = logging.getLogger("xyzflow"), _StderrHandler()
    level, propagate = log.level, log.propagate
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    if not log.handlers:
        log.addHandler(handler)
        log.propagate = False
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
