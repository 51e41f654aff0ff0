"""Fine-tuning against real data. The best weights by validation are kept, so a collapse costs nothing."""

from typing import Any

from ...models.critics.feature_networks import resnet_fingerprint
from ...storage.artifacts import Artifact
from ...storage.trajectories import TrajectoryStore
from ..errors import PipelineError
from ..geometry import space, student_design, training_bytes, why_not_fine_tuned
from ..sources import open_source
from ..stage import Inputs, Stage, Work, content, dotted
from ..stage_models import class_names, describe_anew, load_model, load_teacher
from ..training.losses.perceptual import MOST_CLASSES, Perceptual
from ..training.objectives.fine_tuning import FineTuning
from ..training.objectives.regression import held_out_count
from ..training.real import RealData
from ..training.trainer import Trainer


class AdversarialStage(Stage):
    name, unit = "adversarial", "steps"

    def skipped(self) -> str | None:
        return why_not_fine_tuned(self.config)

    def needs(self) -> tuple[str, ...]:
        return ("prepare", "teacher", "generate", "distill")

    def check(self) -> None:
        if min(len(open_source(self.config.data)), self.config.data.limit or 2) < 2:
            raise PipelineError("The adversarial stage needs two real images or more. Or set adversarial.steps=0.")
        if self.config.adversarial.loss == "perceptual":
            where = space(self.config)
            if where.autoencoder or where.shape[0] not in (1, 3) or len(class_names(self.config)) > MOST_CLASSES:
                raise PipelineError(
                    f"The perceptual loss needs grey or RGB pixels, with no autoencoder, in up to {MOST_CLASSES} "
                    "classes. Set adversarial.loss=frechet."
                )
            resnet_fingerprint(self.config.adversarial.resnet)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        config, recipe = self.config, self.config.adversarial.recipe()
        if "resnet" in recipe:
            recipe["resnet"] = resnet_fingerprint(recipe["resnet"])
        return dotted("adversarial", recipe) | {
            "seed": config.seed,
            "data.flip": config.data.flip,
            "generate.count": config.generate.count,
            "distill.held_out": held_out_count(config),
            "prepare": content(inputs["prepare"]),
            "distill": content(inputs["distill"]),
        }

    def refresh(self, artifact: Artifact) -> None:
        config, bounded = self.config, self.config.adversarial.loss == "perceptual"
        describe_anew(
            artifact, classes=class_names(config), more_schedules=config.student.schedules[1:], bounded=bounded
        )

    def total(self) -> int:
        return self.config.adversarial.steps

    def disk(self) -> int:
        return 2 * training_bytes(student_design(self.config).size)  # the heads, and the best weights

    def run(self, work: Work) -> None:
        Trainer(self.objective(work), work).run()

    def objective(self, work: Work) -> FineTuning | Perceptual:
        config, inputs, ranks = self.config, work.inputs, work.ranks
        student, store = load_model(inputs["distill"]), TrajectoryStore.open(inputs["generate"].folder)
        data = RealData(inputs["prepare"], config.data.flip, len(student.classes))
        if config.adversarial.loss == "perceptual":
            return Perceptual(student, store, data, config, ranks)
        teacher = load_teacher(config, inputs["teacher"]).to(ranks.device, ranks.dtype)
        return FineTuning(student, teacher, store, data, config, ranks)

    def summary(self, artifact: Artifact) -> str:
        return f"The student is {artifact.folder}"
