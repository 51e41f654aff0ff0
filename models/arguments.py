"""Numbers as users give them: Python's, NumPy's or PyTorch's, alone, in a list, or as the command line's text."""

import math
from collections.abc import Iterable
from typing import Any

from .errors import ModelError


def numbers(given: Any, name: str) -> tuple[float, ...]:
    """`2`, `"2,3"`, `"[2, 3]"` and `np.array([2, 3])` are all lists."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(items, str):
        items = items.strip().strip("[]()").split(",")
    try:
        found = tuple(map(float, items if isinstance(items, Iterable) else [items]))
    except (OverflowError, TypeError, ValueError):
        found = ()
    if not found or not all(map(math.isfinite, found)):
        raise ModelError(f"Cannot read {given!r} as the {name}. Give a number, or one for each patch.")
    return found


def whole_number(given: Any, name: str) -> int:
    try:
        if float(given).is_integer():
            return int(float(given))
    except (OverflowError, TypeError, ValueError):
        pass
    raise ModelError(f"The {name} must be a whole number, not {given!r}.")
