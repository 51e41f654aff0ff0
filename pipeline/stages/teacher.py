"""Train a patch-wise flow teacher, or take the one that `teacher.source` names."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from ...models.autoencoder import Autoencoder
from ...models.context import Context
from ...models.files.weights import file_digest
from ...models.model import Model
from ...models.networks.transformer import Transformer
from ...models.schedule import Schedule
from ...models.teachers.base import TeacherFacts
from ...models.teachers.opening import DEFAULT_STEPS, PIPELINE, pipeline_record
from ...models.teachers.schedulers import DDIM_NAME
from ...storage.artifacts import Artifact
from ...storage.documents import content_hash
from ...storage.errors import StorageError
from ...storage.folder import Folder
from ...storage.manifest import Manifest
from ..geometry import (
    default_cell,
    outside_teacher,
    parameter_count,
    space,
    teacher_guidance,
    teacher_network,
    training_bytes,
)
from ..stage import Inputs, Stage, Work, content, dotted
from ..stage_models import class_names, describe_anew, load_teacher
from ..training.objectives.flow_matching import FlowMatching
from ..training.real import RealData
from ..training.seeding import seeded
from ..training.trainer import Trainer

OUTSIDE = ("source", "options", "scheduler")
MODULES = "teacher.modules"


class TeacherStage(Stage):
    name, unit = "teacher", "steps"

    def needs(self) -> tuple[str, ...]:
        return () if self.config.teacher.source else ("prepare",)

    def check(self) -> None:
        teacher_network(self.config)
        self._pipeline()

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        if facts := outside_teacher(self.config):
            return {"teacher.source": facts.fingerprint, MODULES: _modules_content(facts)}
        recipe = {key: value for key, value in self.config.teacher.recipe().items() if key not in OUTSIDE}
        given = {"seed": self.config.seed, "data.flip": self.config.data.flip, "prepare": content(inputs["prepare"])}
        return self._plain(dotted("teacher", recipe) | given)

    def recorded(self, folder: Folder, manifest: Manifest) -> dict[str, Any]:
        facts = outside_teacher(self.config)
        if facts is None:
            return self._plain(manifest.settings)
        if MODULES in manifest.settings or manifest.settings.get("teacher.source") != facts.former_fingerprint:
            return manifest.settings
        # This one does not record a plug-in's modules, so it stands for them if none has been written since.
        made = datetime.fromisoformat(manifest.created).timestamp()
        return self.settings({}) if all(path.stat().st_mtime < made for path in facts.modules) else {}

    def refresh(self, artifact: Artifact) -> None:
        if self.config.teacher.source is None:
            describe_anew(artifact, classes=class_names(self.config), unguided=not self.config.teacher.label_dropout)
        elif manifest := artifact.manifest():
            with suppress(StorageError):  # a read-only copy is found in the same way next time
                if MODULES not in manifest.settings:
                    artifact.record_settings(artifact.settings)
                if (named := self._pipeline()) and manifest.info.get(PIPELINE) != named[PIPELINE]:
                    artifact.update(None, **named)

    def explain(self, other: Artifact, artifact: Artifact) -> str:
        facts, manifest = outside_teacher(self.config), other.manifest()
        switches = facts.solver.departures() if facts and facts.solver else []
        if not (switches and manifest and "teacher.options" in manifest.settings):
            return super().explain(other, artifact)
        remedy = " and ".join(f"teacher.options.{switch}=false" for switch in switches)
        if facts and facts.solver and facts.solver.name != DDIM_NAME:
            remedy = f"teacher.scheduler={DDIM_NAME}"
        return f"the earlier work took other steps. If it is this pipeline's, {remedy} goes on with it"

    def total(self) -> int:
        return 0 if self.config.teacher.source else self.config.teacher.steps

    def disk(self) -> int:
        return 0 if self.config.teacher.source else training_bytes(parameter_count(self.config.teacher.size.size()))

    def run(self, work: Work) -> None:
        if self.config.teacher.source is None:
            Trainer(self.objective(work), work).run()
        elif work.ranks.first:
            load_teacher(self.config, work.artifact)  # damaged weights show here, not a stage later
            work.artifact.finish(**self._pipeline())

    def objective(self, work: Work) -> FlowMatching:
        config, classes = self.config, class_names(self.config)
        design, source = teacher_network(config), space(config).autoencoder
        assert design is not None
        with seeded(config.seed):
            network = Transformer(*design, len(classes))
        schedule = Schedule.uniform([DEFAULT_STEPS] * network.grid.patches)
        autoencoder, unguided = Autoencoder.load(source) if source else None, not config.teacher.label_dropout
        model = Model(network, schedule, Context(), classes, autoencoder=autoencoder, unguided=unguided)
        return FlowMatching(model, RealData(work.inputs["prepare"], config.data.flip, len(classes)), config, work.ranks)

    def summary(self, artifact: Artifact) -> str:
        return f"The teacher is {self.config.teacher.source or artifact.folder}"

    def _pipeline(self) -> dict[str, Any]:
        """What makes the stage of a diffusers source a MODEL, which samples as the run's teacher does."""
        config, teacher, facts = self.config, self.config.teacher, outside_teacher(self.config)
        if not (teacher.source and facts and facts.solver):
            return {}
        sampling = {"steps": config.generate.steps, "guidance": teacher_guidance(config)}
        return {PIPELINE: pipeline_record(teacher.source, teacher.options, teacher.scheduler) | sampling}

    def _plain(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A cell that is the default counts as not given."""
        usual = settings.get("teacher.cell") == default_cell(space(self.config).shape, self.config.teacher.token)
        return settings | {"teacher.cell": None} if usual else settings


def _modules_content(facts: TeacherFacts) -> str | None:
    return content_hash(sorted(map(file_digest, facts.modules))) if facts.modules else None
