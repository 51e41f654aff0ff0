"""Names for Prefect's and MLflow's runs that say how each differs from the others."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ...storage.artifacts import Artifact
from .redaction import redacted

if TYPE_CHECKING:
    from ..job import Job

NAME, DIFFERENCES = "run_name", "differences"  # in a manifest's info
MOST_CHANGES = 3
LONGEST_VALUE = 24
SECTIONS = {
    "prepare": ("data",),
    "teacher": ("seed", "teacher"),
    "generate": ("generate",),
    "distill": ("student", "distill"),
    "adversarial": ("adversarial",),
    "evaluate": ("evaluate",),
}
"""The sections of the config that each stage is the first to depend on."""


def run_name(kind: str, job: Job, differences: Mapping[str, str] = {}, typed: str | None = None) -> str:
    """Such as `distill lr=0.002 (digits)`. The changes come early, since MLflow's table shows few letters.

    `kind` is a stage, or a flow that spans them all. `typed` is the name that the user gave the Prefect run.
    """
    changes = dict(differences)
    changes |= {key: value for key, value in _overrides(kind, job) if key not in changes}
    words = [f"{key.removeprefix(f'{kind}.')}={_short(value)}" for key, value in changes.items()]
    shown = ", ".join(words[:MOST_CHANGES]) + (f" +{len(words) - MOST_CHANGES}" if words[MOST_CHANGES:] else "")
    if typed:
        return redacted(f"{kind} {typed}: {shown}" if shown else f"{kind} {typed}")
    return redacted(f"{kind} {shown} ({job.config_name})" if shown else f"{kind} {job.config_name}")


def name_artifact(job: Job, artifact: Artifact, inputs: Iterable[Artifact], typed: str | None) -> None:
    """Records the name of a new artifact's run. No two of a stage in one work directory have the same."""
    if NAME in artifact.info:
        return
    others = [it for it in job.workdir.artifacts(artifact.stage) if it.settings and it.key != artifact.key]
    differences = _differences(job, artifact, others[0]) if others else {}
    for source in reversed(list(inputs)):
        differences |= {key: text for key, text in source.info.get(DIFFERENCES, {}).items() if key not in differences}
    study = artifact.settings.get("study")
    name = run_name(f"sweep {study}" if study else artifact.stage, job, differences, typed)
    if any(other.info.get(NAME) == name for other in others):  # the data or a teacher's files have changed, say
        name += f" {artifact.key[:6]}"
    artifact.update(None, **{NAME: name, DIFFERENCES: differences})


def _overrides(kind: str, job: Job) -> list[tuple[str, str]]:
    """Those that bear on the stage, its own first. `compute` changes no result."""
    stages = list(SECTIONS)
    stages = stages[: stages.index(kind) + 1] if kind in stages else stages
    pairs = [(key.strip(), value) for key, _, value in (change.partition("=") for change in job.changes())]
    return [pair for stage in reversed(stages) for pair in pairs if pair[0].partition(".")[0] in SECTIONS[stage]]


def _differences(job: Job, artifact: Artifact, first: Artifact) -> dict[str, str]:
    """The config's values in which an artifact differs from its stage's first. So an edited file shows too."""
    config, earlier = dict(leaves(job.config.model_dump(mode="json"))), dict(leaves(first.settings))
    found = {
        key: redacted(value if isinstance(value, str) else json.dumps(value))
        for key, value in leaves(artifact.settings)
        if key in config and config[key] == value != earlier.get(key)  # a digest is not the config's value
    }
    attempt = artifact.settings.get("attempt")
    return ({f"{artifact.stage}.attempt": str(attempt["number"])} if attempt else {}) | found


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    """Each value of a nested dict, with its dotted key."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _short(value: str) -> str:
    """A long value keeps its end, where paths differ."""
    value = " ".join(redacted(value).split()).replace(", ", ",").strip('"')
    return value if len(value) <= LONGEST_VALUE else f"…{value[1 - LONGEST_VALUE :]}"
