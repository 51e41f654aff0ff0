"""The models that an evaluation compares, each reduced to a function from noise to latents."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...models.autoencoder import Autoencoder
from ...models.sampling import result
from ...models.schedule import Schedule
from ...models.teachers.patchwise import PatchwiseTeacher
from ..config import Config
from ..config.evaluate import ModelName
from ..geometry import teacher_guidance
from ..ranks import Ranks
from ..stage import Inputs, content
from ..teachers import load_model, load_teacher

SOURCES: dict[ModelName, str] = {
    "teacher": "teacher",
    "undistilled": "teacher",
    "regression": "distill",
    "adversarial": "adversarial",
}
"""The stage that makes each model."""


@dataclass(frozen=True)
class Sampler:
    latents: Callable[[Tensor, Tensor], Tensor]  # of noise and labels
    shape: tuple[int, int, int]
    classes: int
    autoencoder: Autoencoder | None
    steps: int  # over all patches


def identity(name: ModelName, config: Config, inputs: Inputs) -> dict[str, Any]:
    """All that determines the model's samples, but for their noise."""
    settings: dict[str, Any] = {"model": content(inputs[SOURCES[name]])}
    if SOURCES[name] == "teacher":
        settings |= {"generate.steps": config.generate.steps, "generate.guidance": teacher_guidance(config)}
    if name == "undistilled":
        settings["student.schedule"] = config.student.schedule
    return settings


def load_sampler(name: ModelName, config: Config, inputs: Inputs, ranks: Ranks) -> Sampler:
    if SOURCES[name] != "teacher":
        student = load_model(inputs[SOURCES[name]]).to(ranks.device, ranks.dtype)

        def distilled(noise: Tensor, labels: Tensor) -> Tensor:
            return student.grid.join(result(student.trajectory(labels, noise)))

        steps = sum(student.schedule.steps)
        return Sampler(distilled, student.grid.shape, len(student.classes), student.autoencoder, steps)

    teacher = load_teacher(config, inputs["teacher"]).to(ranks.device, ranks.dtype)
    if teacher.autoencoder is not None:
        teacher.autoencoder.to(ranks.device, ranks.dtype)
    guidance, counts = teacher_guidance(config), config.student.schedule
    steps = config.generate.steps if name == "teacher" else max(counts)
    facts = teacher.shape, len(teacher.classes), teacher.autoencoder
    if not isinstance(teacher, PatchwiseTeacher):
        return Sampler(lambda x, labels: teacher.trajectories(x, labels, steps, guidance, [steps])[:, 0], *facts, steps)

    model = teacher.model
    if name == "teacher" or len(counts) != model.grid.patches:
        counts = (steps,) * model.grid.patches
    schedule = Schedule.snapped(counts, teacher.times(config.generate.steps))

    def patchwise(noise: Tensor, labels: Tensor) -> Tensor:
        return model.grid.join(result(model.trajectory(labels, noise, schedule, guidance)))

    return Sampler(patchwise, *facts, sum(counts))
