"""Fine-tuning against real data. The best weights by validation are kept, so a collapse costs nothing."""

from typing import Any

from ...storage.artifacts import Artifact
from ...storage.trajectories import TrajectoryStore
from ..errors import PipelineError
from ..geometry import outside_teacher, student_design, training_bytes
from ..sources import open_source
from ..stage import Inputs, Stage, Work, content, dotted
from ..teachers import load_model, load_teacher
from ..training.adversarial import FineTuning
from ..training.real import RealData
from ..training.regression import held_out_count
from ..training.trainer import Trainer


class Adversarial(Stage):
    name, unit = "adversarial", "steps"

    def skipped(self) -> str | None:
        if self.config.adversarial.steps == 0:
            return "adversarial.steps is 0"
        if self.config.data.source is None:
            return "there is no real data to train against (data.source is not set)"
        facts = outside_teacher(self.config)
        return "the teacher lends no features to the discriminator" if facts and not facts.lends_features else None

    def needs(self) -> tuple[str, ...]:
        return ("prepare", "teacher", "generate", "distill")

    def check(self) -> None:
        if min(len(open_source(self.config.data)), self.config.data.limit or 2) < 2:
            raise PipelineError("The adversarial stage needs two real images or more. Or set adversarial.steps=0.")

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        config = self.config
        return dotted("adversarial", config.adversarial.recipe()) | {
            "seed": config.seed,
            "data.flip": config.data.flip,
            "generate.count": config.generate.count,
            "distill.held_out": held_out_count(config),
            "prepare": content(inputs["prepare"]),
            "distill": content(inputs["distill"]),
        }

    def total(self) -> int:
        return self.config.adversarial.steps

    def disk(self) -> int:
        return 2 * training_bytes(student_design(self.config).size)  # the heads, and the best weights

    def run(self, work: Work) -> None:
        Trainer(self.objective(work), work, self.job.workdir).run()

    def objective(self, work: Work) -> FineTuning:
        inputs, ranks = work.inputs, work.ranks
        student = load_model(inputs["distill"])
        teacher = load_teacher(self.config, inputs["teacher"]).to(ranks.device, ranks.dtype)
        data = RealData(inputs["prepare"], self.config.data.flip, len(student.classes))
        return FineTuning(student, teacher, TrajectoryStore.open(inputs["generate"].folder), data, self.config, ranks)

    def summary(self, artifact: Artifact) -> str:
        return f"The student is {artifact.folder}"
