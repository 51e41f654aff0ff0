"""Train a patch-wise flow teacher, or take the one that `teacher.source` names."""

from typing import Any

from ...models.autoencoder import Autoencoder
from ...models.context import Context
from ...models.model import Model
from ...models.schedule import Schedule
from ...models.transformer import Transformer
from ...storage.artifacts import Artifact
from ..geometry import outside_teacher, space, teacher_network, training_bytes
from ..stage import Inputs, Stage, Work, content, dotted
from ..teachers import class_names, load_teacher
from ..training.flow_matching import FlowMatching
from ..training.real import RealData
from ..training.seeding import seeded
from ..training.trainer import Trainer

DEFAULT_STEPS = 50


class Teacher(Stage):
    name, unit = "teacher", "steps"

    def needs(self) -> tuple[str, ...]:
        return () if self.config.teacher.source else ("prepare",)

    def check(self) -> None:
        teacher_network(self.config)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        if facts := outside_teacher(self.config):
            return {"teacher.source": facts.fingerprint, "teacher.options": self.config.teacher.options}
        recipe = {key: value for key, value in self.config.teacher.recipe().items() if key not in ("source", "options")}
        given = {"seed": self.config.seed, "data.flip": self.config.data.flip, "prepare": content(inputs["prepare"])}
        return dotted("teacher", recipe) | given

    def total(self) -> int:
        return 0 if self.config.teacher.source else self.config.teacher.steps

    def disk(self) -> int:
        return 0 if self.config.teacher.source else training_bytes(self.config.teacher.size.size())

    def run(self, work: Work) -> None:
        if self.config.teacher.source is None:
            Trainer(self.objective(work), work, self.job.workdir).run()
        elif work.ranks.first:
            load_teacher(self.config, work.artifact)  # damaged weights show here, not a stage later
            work.artifact.finish()

    def objective(self, work: Work) -> FlowMatching:
        config, classes = self.config, class_names(self.config)
        design, source = teacher_network(config), space(config).autoencoder
        assert design is not None
        with seeded(config.seed):
            network = Transformer(*design, len(classes))
        schedule = Schedule.uniform([DEFAULT_STEPS] * network.grid.patches)
        model = Model(network, schedule, Context(), classes, autoencoder=Autoencoder.load(source) if source else None)
        return FlowMatching(model, RealData(work.inputs["prepare"], config.data.flip, len(classes)), config, work.ranks)

    def summary(self, artifact: Artifact) -> str:
        return f"The teacher is {self.config.teacher.source or artifact.folder}"
