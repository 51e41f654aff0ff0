"""The metrics, images and files that a stage records."""

from __future__ import annotations

import io
import json
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image
from ruamel.yaml import YAML

from ...storage.artifacts import Artifact
from .outbox import Outbox, identity
from .redaction import redacted

if TYPE_CHECKING:
    from ..job import Job


class Tracker:
    """What a stage logs to. This base class records nothing, and serves every rank but the first."""

    def metrics(self, values: dict[str, float], step: int = 0) -> None:
        """A step that the run already has is ignored, so a resumed stage may send its whole history again."""

    def image(self, name: str, image: Image, step: int = 0) -> None: ...

    def file(self, path: Path) -> None: ...

    def child(self, name: str, parameters: Mapping[str, object], metrics: dict[str, float], files: list[Path]) -> None:
        """Records an evaluated model as a nested run."""


class Recorder(Tracker):
    """Writes to the outbox. Metrics are buffered until the sender's next round, and other events are saved at once."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def start(
        self, job: Job, inputs: dict[str, Artifact], flow_run: tuple[str, str | None] | None, options: Sequence[str]
    ) -> None:
        config, writer = io.StringIO(), YAML(pure=True)
        writer.width = 1 << 20  # a credential folded over two lines would not be recognised
        writer.dump(job.config.model_dump(mode="json"), config)
        artifact, (flow_id, flow_url) = self._outbox.artifact, flow_run or (None, None)
        self._save(
            "start",
            parameters=dict(_flat(artifact.settings)),
            config=redacted(config.getvalue()),
            source=redacted(Path(job.source).stem),
            command=redacted(job.command(artifact.stage, *options)),
            inputs={stage: identity(source) for stage, source in inputs.items()},
            flow_id=flow_id,
            flow_url=flow_url and redacted(flow_url),
        )

    def metrics(self, values: dict[str, float], step: int = 0) -> None:
        self._outbox.add("metrics", values=_floats(values), step=int(step))

    def image(self, name: str, image: Image, step: int = 0) -> None:
        png = io.BytesIO()
        image.save(png, "PNG")
        self._save("image", name=name, step=int(step), png=b64encode(png.getvalue()).decode())

    def file(self, path: Path) -> None:
        self._save("files", files=_encoded([path]))

    def child(self, name: str, parameters: Mapping[str, object], metrics: dict[str, float], files: list[Path]) -> None:
        self._save(
            "child", name=name, parameters=dict(_flat(parameters)), values=_floats(metrics), files=_encoded(files)
        )

    def end(self, status: str, cause: str = "") -> None:
        self._save("end", status=status, cause=redacted(cause))

    def _save(self, kind: str, **content: Any) -> None:
        self._outbox.add(kind, **content)
        self._outbox.flush()


def _floats(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def _encoded(paths: list[Path]) -> dict[str, str]:
    return {path.name: b64encode(path.read_bytes()).decode() for path in paths}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            text = json.dumps(value) if isinstance(value, list | tuple) else str(value)
            yield f"{prefix}{name}", redacted(text)
