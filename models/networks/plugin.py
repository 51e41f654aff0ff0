"""A user's own network. Its code is saved with its weights, and runs only when whoever loads it says so."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ModelError
from ..files.user_code import plugin_files, plugin_folder, plugin_function
from ..grid import Grid
from .base import Network

SETTING = "student.network"
CODE = "code"
"""The folder of a MODEL that holds its network's source files."""


class NetworkCode(NamedTuple):
    source: str  # with a file's name from the folder CODE
    options: dict[str, Any]
    files: dict[str, bytes]

    def record(self) -> dict[str, Any]:
        return {"source": self.source, "options": self.options, "files": list(self.files)}

    def save(self, model: Path) -> None:
        for name, content in self.files.items():
            (path := model / CODE / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def build_network(source: str, options: Mapping[str, Any], grid: Grid, classes: int) -> Network:
    network = plugin_function(source, SETTING)(grid, classes, **options)
    if not isinstance(network, Network):
        raise ModelError(
            f"{source} returned a {type(network).__name__}. It must return an xyzflow.models.networks.base.Network."
        )
    home, _, name = source.rpartition(":")
    files = {}
    if home.endswith(".py"):  # a module is imported wherever the model goes
        folder, source = plugin_folder(source, SETTING), f"{Path(home).expanduser().resolve().name}:{name}"
        beside = (path for path in plugin_files(f"{folder}/{source}", SETTING) if path.is_relative_to(folder))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in beside}
    network.plugin = NetworkCode(source, dict(options), files)
    return network.eval()  # dropout would make results depend on interruptions
