"""Markdown for Prefect's and MLflow's pages, in which a user's text stays text."""

import re
import textwrap
from collections.abc import Sequence


def escaped(text: str) -> str:
    """Text for the middle of a line, or for a table's cell. The two UIs agree on entities, and not on backslashes."""
    text = re.sub(r"[\\`*_\[\]<>|~&$#!:@]", lambda it: f"&#{ord(it[0])};", " ".join(text.split()))
    return re.sub(r"(?i)&#58;(?=/)|&#64;|www(?=\.)", r"\g<0><span></span>", text)  # or an address becomes a link


def verbatim(text: str) -> str:
    """The text as an indented code block, which no content can close."""
    return textwrap.indent(text, "    ")


def table(grid: Sequence[Sequence[str]], bold: str | None = None) -> str:
    """`grid` has its headings first. The row that begins with `bold` stands out."""
    head, *rows = (
        " | ".join(f"**{escaped(cell)}**" if number and row[0] == bold else escaped(cell) for cell in row)
        for number, row in enumerate(grid)
    )
    return "\n".join(f"| {line} |" for line in [head, ":--" + " | --:" * (len(grid[0]) - 1), *rows])
