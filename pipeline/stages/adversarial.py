"""Fine-tuning of the student's own samples. The best weights by validation are kept, so a collapse costs nothing."""

import functools
from typing import Any

from ...models.model import Model
from ...storage.artifacts import Artifact
from ...storage.trajectories import TrajectoryStore
from ..errors import PipelineError
from ..families.conditioning import cut_notes
from ..memory import Cost, Demand
from ..sources import open_source
from ..stage import Stage
from ..training.checkpoint_model import describe_anew
from ..training.footprint import Footprint
from ..training.losses.base import Setup
from ..training.losses.feature_space import chunk_size
from ..training.losses.table import loss_class, loss_named
from ..training.objectives.fine_tuning import FineTuning
from ..training.objectives.regression import held_out_count
from ..training.real import Examples, TeacherSamples
from ..training.trainer import Trainer
from ..work import Inputs, Work, content, dotted


class AdversarialStage(Stage):
    name, unit = "adversarial", "steps"

    def skipped(self) -> str | None:
        return self.family.why_not_fine_tuned

    def needs(self) -> tuple[str, ...]:
        return ("prepare", "teacher", "generate", "distill")

    def check(self) -> None:
        config, where = self.config, self.family.space
        loss = loss_named(config.adversarial.loss)
        if loss.needs_teacher_score and not self.family.teacher.has_score:
            raise PipelineError("This teacher has no `score`. Add one, or set adversarial.loss=perceptual.")
        if config.data.source is None and "resnet" in self._recipe() and not (where.pixels or where.autoencoder):
            raise PipelineError("Latents with no autoencoder can be fine-tuned only on real data. Set data.source.")
        if config.data.source is None and self._recipe().get("precision_weight"):
            raise PipelineError("adversarial.precision_weight needs real images. Set it to 0, or set data.source.")
        if config.data.source is not None and len(open_source(config.data)) < 2:
            raise PipelineError("The adversarial stage needs two real images or more. Or set adversarial.steps=0.")
        self.family.conditioning.disk("fine-tuning")  # which reads the captions
        loss.check(config.adversarial, where.pixels, len(self.family.teacher.classes))

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        config = self.config
        return dotted("adversarial", self._recipe()) | {
            "seed": config.seed,
            "data.flip": config.data.flip,
            "generate.count": config.generate.count,
            "distill.held_out": held_out_count(config),
            "prepare": content(inputs["prepare"]) if "prepare" in inputs else None,
            "distill": content(inputs["distill"]),
            "student.lora_rank": self.family.fine_tunings_lora(),
        }

    def refresh(self, artifact: Artifact, inputs: Inputs) -> None:
        bounded = loss_class(self.config.adversarial.loss).bounded and self.family.space.pixels
        describe_anew(artifact, bounded=bounded, **self.family.description())
        self.family.serving.attach(artifact, inputs)
        self.job.uses_student(artifact)

    def total(self) -> int:
        return self.config.adversarial.steps

    def disk(self) -> int:
        own = 2 * self.family.student_bytes(self.total())  # the heads, and the best weights
        return own + self.family.conditioning.disk("fine-tuning")

    def demand(self, footprint: Footprint) -> Demand:
        config, student, loss = self.config, footprint.student, loss_class(self.config.adversarial.loss)
        critic = loss.memory(config.adversarial, footprint)
        regressions_gradient = 4 * footprint.trained // footprint.device.processes if loss.with_regression else 0

        def samples(recompute: bool) -> int:
            if self.family.drops_second_pass:
                return student.call(recompute).repeated(student.calls).peak
            return (student.imitation if loss.with_regression else student.rollout)(recompute).peak

        step = critic._replace(
            passes=lambda recompute: [Cost(regressions_gradient, samples(recompute)), *critic.passes(recompute)],
            validated=min(chunk_size(self.family.space.shape), config.adversarial.validation_samples),
            rolls_out=not loss.with_regression,
            fitting=self.family.fitting(footprint),
        )
        own = footprint.training(student, config.adversarial, config.compute.micro_batch, step)
        return own._replace(sampling=[*self.family.conditioning.encoding("fine-tuning", footprint), *own.sampling])

    def run(self, work: Work) -> None:
        objective = self.objective(work)
        self.confirm(work)
        Trainer(objective, work).run(lambda student: self.family.finish(student, work))

    def objective(self, work: Work, distilled: Model | None = None) -> FineTuning:
        """By default on the student that `distill` has stored."""
        config, family, inputs, ranks = self.config, self.family, work.inputs, work.ranks
        condition = family.conditioning.prepared("fine-tuning", work)
        student = family.trainee(distilled or inputs["distill"], condition, ranks.placement)
        if student.autoencoder is not None:
            student.autoencoder.to(ranks.device, ranks.dtype)
        store = TrajectoryStore.open(inputs["generate"].folder)
        if "prepare" in inputs:
            data: Examples = family.conditioning.real_data(inputs["prepare"])
        else:
            data = TeacherSamples(store, range(held_out_count(config), config.generate.count), student)
        teacher = functools.cache(lambda: family.teacher_beside(student, work))
        count, guidance = config.generate.count, family.teacher.guidance
        setup = Setup(config.adversarial, student, teacher, data, store, count, config.seed, ranks, guidance)
        objective = FineTuning(setup, family.imitation, config)
        if family.drops_second_pass:
            objective.why_not_the_start = (
                "that student has lost its guidance. Raise adversarial.steps, or lower adversarial.lr. Or set "
                "student.keep_guidance=false, so that distill builds the guidance in"
            )
        return objective

    def summary(self, artifact: Artifact) -> str:
        return "\n".join([f"The student is {artifact.folder}", *cut_notes(artifact)])

    def _recipe(self) -> dict[str, Any]:
        settings = self.config.adversarial
        return settings.recipe() | loss_named(settings.loss).key(settings)
