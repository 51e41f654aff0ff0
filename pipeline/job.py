"""What a user asked for: a config and a work directory."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..storage.artifacts import Workdir
from .config.parsing import load_config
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
        """This job on the command line, after the command's name."""
        changes = [word for override in self.overrides for word in ("--set", override)]
        return [self.source, "--workdir", str(self.workdir.folder), *changes]

    def command(self, name: str, *options: str) -> str:
        return shlex.join(["xyzflow", name, *self.arguments(), *options])
