"""Lists of class names, one a line. ImageNet's lines start with a WordNet id: `n01440764 tench, Tinca tinca`."""

import re
from pathlib import Path

from ..errors import ModelError

WORDNET_ID = r"n\d{8}"
MAX_BYTES = 16 * 2**20


def read_class_list(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ModelError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a list of classes.")
        if b"\0" not in content:  # UTF-16 has those
            return content.decode("utf-8-sig").splitlines()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Give a file with one class a line.") from None
    except UnicodeDecodeError:
        pass
    raise ModelError(f"{path} is not plain UTF-8 text. Save it as that, with one class a line.")


def split_wordnet_id(line: str) -> tuple[str | None, str]:
    """The WordNet id that a line starts with, if any, and all that follows it."""
    match = re.fullmatch(rf"({WORDNET_ID})([\s,:].*|)", line)
    return (match[1], match[2]) if match else (None, line)
