"""Where the images lie in one tar or parquet file, and their labels."""

import hashlib
import json
from typing import Literal, NamedTuple, Self

import numpy as np

from .labels import Labels
from .memo import Findings


class Index(NamedTuple):
    places: np.ndarray  # (n, 3): each image's tar header or parquet row, then the start and the size of its bytes
    digest: bytes  # of the images' bytes
    labels: Labels
    origin: Literal["data", "folders", "file names"] = "data"
    """Of the labels."""
    declared: tuple[str, ...] = ()
    """The names that the file has for the labels' numbers."""

    def findings(self) -> Findings:
        rest = json.dumps([self.digest.hex(), self.labels.values, self.origin, self.declared])
        return {"places": self.places, "codes": self.labels.codes, "rest": np.frombuffer(rest.encode(), np.uint8)}

    @classmethod
    def of(cls, findings: Findings) -> Self:
        digest, values, origin, declared = json.loads(findings["rest"].tobytes())
        labels = Labels(tuple(values), findings["codes"])
        return cls(findings["places"], bytes.fromhex(digest), labels, origin, tuple(declared))

    def key(self) -> str:
        """Equal for two files whose images can be read in each other's place."""
        return hashlib.sha256(self.digest + self.places.tobytes()).hexdigest()
