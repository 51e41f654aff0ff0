"""A checkpoint as a MODEL: its EMA weights, with the parts that all of a stage's checkpoints share.

Those parts, an autoencoder, text encoders and the weights under a LoRA, lie once in the stage's own folder.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple, Self

from safetensors.torch import load_file, save_file

from ..models.errors import ModelError
from ..models.files.model_folder import AUTOENCODER, DESCRIPTION, WEIGHTS
from ..models.model import Model
from ..models.networks.base import TEXT
from ..models.networks.plugin import CODE
from ..storage.artifacts import Artifact
from ..storage.checkpoints import Checkpoint, Checkpoints
from ..storage.folder import Folder
from ..storage.leases import in_turn
from ..storage.ownership import CHECKPOINTS, STEP
from ..storage.scratch import scratch

AVERAGE = "average"
"""The owner of the EMA's tensors in a checkpoint."""


class CheckpointPath(NamedTuple):
    artifact: Folder
    step: int

    @classmethod
    def parse(cls, source: str | os.PathLike[str]) -> Self | None:
        """None unless it ends as `checkpoints/step-000001000` does. The checkpoint need not exist any more."""
        text = os.fspath(source)
        match = re.fullmatch(rf"(?:(.*)/)?{CHECKPOINTS}/{STEP.pattern}/*", text, re.DOTALL)
        return cls(Folder(match[1] or "."), int(match[2])) if match else None

    @property
    def store(self) -> Checkpoints:
        return Checkpoints(self.artifact / CHECKPOINTS)

    @property
    def folder(self) -> Folder:
        return self.store.at(self.step)

    def read(self) -> Checkpoint:
        if self.step not in (steps := self.store.steps()):
            others = f"Name one that it has, such as {self.store.at(steps[-1])}." if steps else "Check the path."
            raise ModelError(f"There is no checkpoint {self.folder}. A stage keeps only its last two. {others}")
        return self.store.load(self.step)

    def write_model(self, out: Path) -> None:
        checkpoint, prefix = self.read(), f"{AVERAGE}/"
        weights = {key.removeprefix(prefix): it for key, it in checkpoint.tensors.items() if key.startswith(prefix)}
        finished = self.artifact.exists(DESCRIPTION)
        if not (finished or "model" in checkpoint.meta):
            raise ModelError(
                f"{self.folder} is from an earlier release, and does not describe its model. Let its stage go on "
                "until it writes the next checkpoint, and name that."
            )
        record = self.artifact.read_json(DESCRIPTION) if finished else checkpoint.meta["model"]
        if record["autoencoder"] or "teacher_network" in record or "network" in record:
            with self.artifact.local() as shared:
                for name in {AUTOENCODER, CODE, TEXT} & {path.name for path in shared.iterdir()}:
                    shutil.copytree(shared / name, out / name)
                weights = (load_file(shared / WEIGHTS) if (shared / WEIGHTS).exists() else {}) | weights
        save_file(weights, out / WEIGHTS)
        (out / DESCRIPTION).write_text(json.dumps(record, indent=1), encoding="utf-8")


def kept_model(source: str) -> str:
    """`source`, which is made a MODEL for good if it is a checkpoint: its stage may prune that while others need it."""
    if (checkpoint := CheckpointPath.parse(source)) and not checkpoint.folder.exists(DESCRIPTION):
        with scratch() as folder:
            checkpoint.write_model(folder)
            with in_turn(checkpoint.store.folder, "save"):
                checkpoint.folder.upload(folder, exclude=[DESCRIPTION])
                checkpoint.folder.write(DESCRIPTION, (folder / DESCRIPTION).read_bytes())  # last: it makes a model
    return source


def store_shared_parts(model: Model, artifact: Artifact) -> None:
    """Gives an unfinished stage the files that its checkpoints lack."""
    network = model.network
    with scratch() as folder:
        if frozen := network.frozen():
            save_file(
                {name: it.contiguous() for name, it in network.state_dict().items() if name in frozen}, folder / WEIGHTS
            )
        if model.autoencoder is not None:
            model.autoencoder.save(folder / AUTOENCODER)
        network.save_files(folder)
        artifact.add(folder)
