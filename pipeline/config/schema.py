from typing import Self

from pydantic import Field, model_validator

from ...models.noise import MAX_SEED
from .compute import Compute
from .data import Data
from .evaluate import Evaluate
from .method import Adversarial, Distill, Generate, Student, TeacherSettings
from .section import Section, Whole


class Config(Section):
    seed: Whole = Field(0, ge=0, le=MAX_SEED, description="Seeds every stage")
    data: Data = Data()
    teacher: TeacherSettings = TeacherSettings()
    student: Student = Student()
    generate: Generate = Generate()
    distill: Distill = Distill()
    adversarial: Adversarial = Adversarial()
    evaluate: Evaluate = Evaluate()
    compute: Compute = Compute()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.data.source is None and self.teacher.source is None:
            raise ValueError("Set data.source to train a teacher, or teacher.source to bring one.")
        for name, schedules in (
            ("student.schedule", [self.student.schedule]),
            ("student.more_schedules", self.student.more_schedules),
            ("evaluate.schedule", [self.evaluate.schedule or self.student.schedule]),
            ("generate.schedules", self.generate.schedules),
        ):
            most = max(map(max, schedules), default=0)
            if most > self.generate.steps:
                raise ValueError(
                    f"{name} takes {most} steps on a patch, more than the teacher's {self.generate.steps}. "
                    "Lower it, or raise generate.steps."
                )
            patches = len(self.student.schedule)
            if name != "generate.schedules" and any(len(steps) != patches for steps in schedules):
                raise ValueError(f"A schedule in {name} must have {patches} entries, as student.schedule has.")
        steps, start = self.adversarial.steps, self.adversarial.start_step
        if 0 < steps <= start and "start_step" not in self.adversarial.unused():
            raise ValueError(
                f"adversarial.start_step is {start:,}, so in adversarial.steps={steps:,} the student would never learn "
                "from its critic. Lower it, or set adversarial.start_step=null to follow the run's length."
            )
        batch, group = self.adversarial.batch_size, self.adversarial.norm_group
        if self.adversarial.steps and self.adversarial.loss == "hinge" and batch % min(group, batch):
            nearest = min((n for n in range(1, batch + 1) if batch % n == 0), key=lambda n: abs(n - group))
            raise ValueError(
                f"adversarial.norm_group {group} must divide adversarial.batch_size {batch}. Try {nearest}."
            )
        return self
