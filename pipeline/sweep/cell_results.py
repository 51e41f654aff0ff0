"""Reads a finished cell's metrics and samples, and runs its probes."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass

import torch

from ...models.model import Model
from ...models.noise import balanced_labels, starting_noise
from ...models.probes import probe
from ...storage.errors import StorageError
from ..metrics.cache import Cache
from ..metrics.evaluated_models import SOURCES, identity, load_evaluated
from ..ranks import Ranks
from ..reporting.results import RESULTS, Results, Row
from ..runner import standings
from .cells import Cell

log = logging.getLogger(__name__)

PROTOCOL = ("seed", "prepare", "evaluate.samples", "evaluate.features", "evaluate.reference")
CONTEXTS, REPEATS = 100, 8
"""Each patch is probed after this many different starts of the image, and sampled so many times after each."""


@dataclass(frozen=True)
class CellResult:
    evaluation: str  # its artifact's key
    results: Results
    steps: int | None
    metrics: dict[str, float]  # the probes' too
    samples: bytes  # a PNG
    probes: dict[str, list[float]]  # a value for each patch


def read_cell(cell: Cell, probed: bool) -> CellResult:
    standing = standings(cell.job)["evaluate"]
    artifact = standing.artifact
    assert artifact is not None
    artifact.check()
    results = Results.from_json(artifact.folder.read_json(RESULTS))
    (row,) = (row for row in results.rows if row.name == cell.model)
    manifest = standing.inputs[SOURCES[cell.model]].manifest()
    validated = cell.job.config.evaluate.schedule in (None, cell.job.config.student.schedule)
    training = manifest.info.get("figures", {}) if manifest and validated else {}
    errors = {name: training[name] for name in ("held_out_loss", "rollout_error") if name in training}
    samples = artifact.folder.read(f"grids/{cell.model}.png")
    probes = _probes(cell) if probed else {}
    by_patch = {f"{name}/patch {p}": x for name, xs in probes.items() for p, x in enumerate(xs, 1)}
    return CellResult(artifact.key, results, row.steps, row.metrics | errors | by_patch, samples, probes)


def scored_teacher(cell: Cell) -> Row | None:
    """The row of the cell's teacher in an evaluation with the cell's features, reference and number of samples."""
    standing, own = standings(cell.job, "teacher").get("teacher"), standings(cell.job)["evaluate"].artifact
    if not (own and standing and standing.artifact and standing.finished):
        return None
    wanted = json.loads(json.dumps(identity("teacher", cell.job.config, {"teacher": standing.artifact})))
    for other in cell.job.workdir.artifacts("evaluate"):
        alike = all(other.settings.get(key) == own.settings.get(key) for key in PROTOCOL)
        if alike and other.settings["evaluate.models"].get("teacher") == wanted and other.complete:
            with suppress(StorageError):  # a damaged evaluation of another run must not fail this cell
                other.check()
                return Results.from_json(other.folder.read_json(RESULTS)).rows[0]
    return None


def cell_model(cell: Cell) -> Model | None:
    """The model that the cell evaluates, or None if that is a whole-image teacher."""
    config, inputs = cell.job.config, standings(cell.job)["evaluate"].inputs
    return load_evaluated(cell.model, config, inputs, Ranks(config.compute), Cache(cell.job.workdir)).model


def _probes(cell: Cell) -> dict[str, list[float]]:
    config = cell.job.config

    def measure() -> dict[str, torch.Tensor]:
        log.info("sweep: probing %s, with %d images for each patch.", cell.name, CONTEXTS * REPEATS)
        model = cell_model(cell)
        assert model is not None
        noise = starting_noise("evaluate", config.seed, range(CONTEXTS * REPEATS), model.grid.shape)
        labels = balanced_labels(range(CONTEXTS), model.label_count)
        return probe(model, labels, noise.unflatten(0, (CONTEXTS, REPEATS)), config.evaluate.batch_size)._asdict()

    key = identity(cell.model, config, standings(cell.job)["evaluate"].inputs)
    key |= {"seed": config.seed, "draws": [CONTEXTS, REPEATS]}
    found = Cache(cell.job.workdir).tensors("probes", key, measure)
    return {name: values.tolist() for name, values in found.items()}
