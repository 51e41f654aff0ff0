"""Regression from the store: the student learns the teacher's shortcuts."""

import logging
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...models.files.model_folder import StoredModel
from ...models.files.plugin_options import plugin_fingerprint
from ...models.files.weights import file_digest, read_weights
from ...models.model import Model
from ...models.networks.plugin import SETTING
from ...models.schedule import Schedule
from ...models.teachers.patchwise import PatchwiseTeacher
from ...storage.artifacts import Artifact
from ...storage.documents import content_hash
from ...storage.trajectories import TrajectoryStore
from ..errors import PipelineError
from ..geometry import student_design, training_bytes, uneven_steps
from ..lookup import ATTEMPT, ORIGIN
from ..stage import Inputs, Stage, Work, dotted
from ..stage_models import class_names, describe_anew, load_teacher, student_network, student_parameters
from ..training.objectives.regression import Regression, held_out_count
from ..training.trainer import Trainer

log = logging.getLogger(__name__)


class DistillStage(Stage):
    name, unit = "distill", "steps"

    def needs(self) -> tuple[str, ...]:
        return ("teacher", "generate")

    def check(self) -> None:
        start, classes = student_design(self.config).start, len(class_names(self.config))
        network = student_network(self.config) if self.config.student.network != "transformer" else None
        if start not in ("teacher", "scratch"):
            stored = StoredModel.open(start)
            path = stored.weights()
            if network and _shapes(network.state_dict()) != _shapes(read_weights(path)):
                raise PipelineError("student.init_from has other weights than student.network. Set it to scratch.")
            if (own := len(stored.description.classes)) != classes:
                raise PipelineError(
                    f"student.init_from has {own} classes and the teacher {classes}. "
                    "Name another model, or set student.init_from=scratch."
                )

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        config, design, store = self.config, student_design(self.config), inputs["generate"].settings
        own, named = config.student, design.start in ("teacher", "scratch")
        student = asdict(design.context) | {
            "schedule": config.student.schedule,
            "more_schedules": config.student.schedules[1:],
            "history_bias": design.history_bias,
            "network": None if design.size else plugin_fingerprint(own.network, SETTING, own.options),
            "size": design.size and asdict(design.size),
            "cell": design.grid.cell,
            "token": design.grid.token,
            "init_from": design.start if named else _weights_content(design.start),
        }
        manifest = inputs["generate"].manifest()
        # The trajectories' content, without how they are stored.
        trajectories = {key: store[key] for key in ("seed", "teacher", "generate.steps", "generate.guidance")}
        return {
            **dotted("distill", config.distill.recipe() | {"held_out": held_out_count(config)}),
            **dotted("student", student),
            **trajectories,
            **uneven_steps(config, config.generate.steps),
            "generate.count": config.generate.count,
            f"generate.{ATTEMPT}": (manifest.info.get(ORIGIN, store) if manifest else store).get(ATTEMPT),
        }

    def refresh(self, artifact: Artifact) -> None:
        describe_anew(artifact, classes=class_names(self.config), more_schedules=self.config.student.schedules[1:])

    def total(self) -> int:
        return self.config.distill.steps

    def disk(self) -> int:
        return training_bytes(student_parameters(self.config))

    def run(self, work: Work) -> None:
        Trainer(self.objective(work), work).run()

    def objective(self, work: Work) -> Regression:
        store = TrajectoryStore.open(work.inputs["generate"].folder)
        return Regression(self._student(work), store, self.config.distill, self.config, work.ranks)

    def summary(self, artifact: Artifact) -> str:
        return f"The student is {artifact.folder}"

    def _student(self, work: Work) -> Model:
        config, design, classes = self.config, student_design(self.config), class_names(self.config)
        teacher = load_teacher(config, work.inputs["teacher"])
        network = student_network(config)
        weights = network.state_dict()
        if design.history_bias is not None:
            weights["history_bias"] = torch.full(weights["history_bias"].shape, design.history_bias)
        if design.start == "scratch":
            log.info("distill: the student starts from random weights.")
        elif design.start == "teacher" and isinstance(teacher, PatchwiseTeacher):
            weights |= {name: value.clone() for name, value in teacher.network.state_dict().items() if name in weights}
        else:
            given = read_weights(StoredModel.open(design.start).weights())
            weights |= {name: value.to(weights[name].dtype) for name, value in given.items() if name in weights}
        network.load_state_dict(weights, assign=True)
        times = tuple(teacher.times(config.generate.steps))
        schedule = Schedule.snapped(config.student.schedule, times)
        return Model(
            network,
            schedule,
            design.context,
            classes,
            teacher_times=times,
            autoencoder=teacher.autoencoder,
            more_schedules=config.student.schedules[1:],
        )


def _shapes(weights: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def _weights_content(model: str) -> str:
    path = StoredModel.open(model).weights()
    return content_hash({"sha256": file_digest(path), "bytes": path.stat().st_size})
