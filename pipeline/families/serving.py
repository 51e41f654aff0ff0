"""What a finished student gains without training: `student.decoder`, and the input ranges of `student.precision`.

They join the student's folder after the digest is taken, so no key depends on them. The folder keeps the parts of every
config that has used it, and its description names those of the last one.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, mse_loss

from ...models.autoencoder import (
    CALIBRATED_IMAGES,
    PATCH,
    Autoencoder,
    as_pipelines_use_it,
    autoencoder_component,
    latent_geometry,
)
from ...models.files.component import Component
from ...models.formats.model_folder import DECODER, RANGES, SERVING, serving_folder
from ...models.model import DESCRIPTION, Model
from ...models.portable.plans import encoded
from ...storage.artifacts import Artifact
from ...storage.folder import Folder
from ...storage.scratch import scratch
from ...storage.trajectories import TrajectoryStore
from ..config.schema import Config
from ..errors import PipelineError
from ..work import Inputs, Work
from .teacher_setup import Space

log = logging.getLogger(__name__)

MOST_ERROR = 0.25
"""Of a decoder, as a share of the images' variance. Latents at half or twice their scale give 0.5 or more."""
SHIFTS = ("shift_factor", "latents_mean", "latents_std")

Calibration = Callable[[Artifact, TrajectoryStore], dict[str, Tensor]]
"""From a finished student and its trajectories to the input ranges of its network."""


class Serving:
    def __init__(self, config: Config, space: Space, calibration: Calibration | None) -> None:
        """Without a `calibration`, the network has its ranges from training."""
        self.student, self.count = config.student, config.generate.count
        self.space, self.calibration = space, calibration

    @cached_property
    def decoder(self) -> Component | None:
        """Refuses one that does not give the teacher's images."""
        if self.student.decoder is None:
            return None
        teachers = self.space.autoencoder
        if teachers is None:
            raise PipelineError("This teacher has no autoencoder for student.decoder to replace. Remove that key.")
        decoder = autoencoder_component(self.student.decoder)
        if PATCH in teachers.config:
            decoder = as_pipelines_use_it(decoder)
        if teachers.config.get("shift_factor") is not None and decoder.config.get("shift_factor") is None:
            decoder = replace(decoder, config=decoder.config | {"shift_factor": 0.0})  # the pipeline adds it
        problem = _mismatch(decoder, teachers)
        if problem:
            raise PipelineError(
                f"student.decoder {decoder} {problem}. Name one that was trained for {teachers}, or remove the key."
            )
        return decoder

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that determines the parts, beside the student. Empty if there are none."""
        settings = {"student.decoder": self.decoder.fingerprint()} if self.decoder else {}
        if self.student.precision and (self.calibration or self.space.autoencoder):
            settings["student.precision"] = self.student.precision
        return settings

    def equip(self, model: Model, key: dict[str, Any], work: Work) -> Model:
        """For the student of a row that no stage stores, which has this `key`."""
        if self.decoder:
            model.autoencoder = Autoencoder.of(self.decoder)
        if "student.precision" in self.settings:
            ranges = partial(self._decoder_ranges, work.inputs["generate"].folder)
            model.use_8_bits({"decoder": work.cache.tensors("decoder ranges", key, ranges)})
        return model

    def attach(self, artifact: Artifact, inputs: Inputs) -> None:
        """From now on, the finished student in `artifact` loads with this config's parts."""
        manifest = artifact.manifest()
        if manifest is None or artifact.folder.problem(DESCRIPTION, manifest.files[DESCRIPTION]):
            return  # whoever reads the model reports the damage
        record = artifact.folder.read_json(DESCRIPTION)
        if record.pop(SERVING, {}) != self.settings:
            if self.settings:
                self._add_parts(artifact, inputs["generate"].folder)
                record[SERVING] = self.settings
            artifact.amend(DESCRIPTION, json.dumps(record, indent=1).encode())
            decoder, precision = self.decoder or "its teacher's", self.student.precision or "floats"
            log.info(
                "%s: the student is now set to run in %s, and its decoder is %s.", artifact.stage, precision, decoder
            )
        if manifest.info.get(SERVING, {}) != self.settings:  # which tells that MLflow needs the model again
            artifact.update(None, **{SERVING: self.settings})

    def _add_parts(self, artifact: Artifact, trajectories: Folder) -> None:
        with scratch() as root:
            folder = root / serving_folder(self.settings)
            folder.mkdir(parents=True)
            if self.decoder:
                Autoencoder.of(self.decoder).save(folder / DECODER)
            if "student.precision" in self.settings:
                ranges = {"decoder": self._decoder_ranges(trajectories)}
                if self.calibration:
                    ranges["network"] = self.calibration(artifact, TrajectoryStore.open(trajectories))
                (folder / RANGES).write_text(json.dumps(encoded(ranges)), "utf-8")
            artifact.add(root)

    def _decoder_ranges(self, trajectories: Folder) -> dict[str, Tensor]:
        stored = self.decoder or self.space.autoencoder
        if stored is None:
            return {}
        states, _ = TrajectoryStore.open(trajectories).read(np.arange(min(self.count, CALIBRATED_IMAGES)))
        return Autoencoder.of(stored).input_ranges(torch.from_numpy(states[:, -1]).float())


def served_with(row: dict[str, Any]) -> dict[str, Any]:
    """Those of a row's settings that are `Serving.settings`."""
    return {key: row[key] for key in ("student.decoder", "student.precision") if key in row}


def _mismatch(decoder: Component, teachers: Component) -> str | None:
    if decoder.kind not in ("AutoencoderTiny", teachers.kind):
        return f"is a {decoder.kind}, and only an AutoencoderTiny or a {teachers.kind} can take the teacher's place"
    (channels, downscale), expected = latent_geometry(decoder), latent_geometry(teachers)
    if (channels, downscale) != expected:
        return f"enlarges {channels} channels {downscale} times, and the teacher's {expected[0]} {expected[1]} times"
    for name in SHIFTS:
        if decoder.config.get(name) and not teachers.config.get(name):
            return f"has a {name}, which the teacher's pipeline would ignore"
    original = Autoencoder.of(teachers)
    with torch.no_grad():
        latents = original.encode(_test_picture(max(64, 16 * downscale)))
        images, found = (each.decode(latents).clamp(-1, 1) for each in (original, Autoencoder.of(decoder)))
    if found.shape != images.shape:
        return f"makes images of {tuple(found.shape[1:])} where the teacher's makes {tuple(images.shape[1:])}"
    error = float(mse_loss(found, images) / images.var())
    if error <= MOST_ERROR:
        return None
    return (
        f"does not decode the teacher's latents: its error is {error:.0%} of a test picture's variance. It is for "
        "another model, or its scaling_factor and shift_factor are wrong (TAESD's are 1 and 0)"
    )


def _test_picture(side: int) -> Tensor:
    """Tinted patches on black. Nothing is sampled yet, and a decoder for a narrow kind of image fails on noise."""
    random = torch.Generator().manual_seed(0)
    shapes = interpolate(torch.rand(1, 1, 6, 6, generator=random), side, mode="bicubic")
    tints = interpolate(torch.rand(1, 3, 3, 3, generator=random), side, mode="bicubic")
    return ((4 * shapes - 1.5).clamp(0, 1) * (1 + tints) - 1).clamp(-1, 1)
