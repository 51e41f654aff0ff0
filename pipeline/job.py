"""What a user asked for: a config and a work directory."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..storage.artifacts import Workdir
from .config.parsing import load_config, parse_yaml
from .config.schema import Config


@dataclass(frozen=True)
class Job:
    config: Config
    workdir: Workdir
    source: str
    overrides: tuple[str, ...] = ()

    @classmethod
    def open(cls, config: str, workdir: str, overrides: Sequence[str] = ()) -> Self:
        return cls(load_config(config, overrides), Workdir(workdir), config, tuple(overrides))

    def arguments(self) -> list[str]:
        """This job on the command line, after the command's name, without overrides that a later one replaces."""
        kept: list[str] = []
        for override in self.overrides:
            key, _, text = override.partition("=")
            if not isinstance(parse_yaml(text, key), dict | None):  # these may add to a section, and not replace it
                kept = [earlier for earlier in kept if not earlier.startswith(f"{key}=")]
            kept.append(override)
        changes = [word for override in kept for word in ("--set", override)]
        return [self.source, "--workdir", str(self.workdir.folder), *changes]

    def command(self, name: str, *options: str) -> str:
        return shlex.join(["xyzflow", name, *self.arguments(), *options])
