"""MLflow answers a search one page at a time."""

from collections.abc import Callable
from typing import Any


def every(search: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    """All the results of one of the client's `search_` methods."""
    page = search(*arguments, **options)
    found = list(page)
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        found += page
    return found
