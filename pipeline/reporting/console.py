"""XYZFlow's log lines on the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OURS = logging.getLogger("xyzflow")


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for every line: a progress bar replaces it, to keep the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or os.environ.get("RANK", "0") == "0":
            print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Gives `handler` XYZFlow's lines for the block, from INFO on unless the caller has set a level."""
    level = _OURS.level
    _OURS.addHandler(handler)
    _OURS.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        _OURS.removeHandler(handler)
        _OURS.setLevel(level)


@contextmanager
def console_logging() -> Iterator[None]:
    """Prints each line once, for the block. A handler or a level that the caller gave the logger `xyzflow` wins."""
    handler, propagate = logging.NullHandler() if _OURS.handlers else _StderrHandler(), _OURS.propagate
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    _OURS.propagate = propagate and bool(_OURS.handlers)
    try:
        with logging_to(handler):
            yield
    finally:
        _OURS.propagate = propagate
