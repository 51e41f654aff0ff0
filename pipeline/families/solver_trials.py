"""What a user could do instead of distilling: run the teacher under a few-step solver, at its best settings."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ...models.diffusion.solver import Solver
from ...models.diffusion.solver_choice import FEW_STEP_SOLVERS, Variant, baseline_variants
from ...models.diffusion.stored import StoredPipeline
from ...models.errors import ModelError
from ...storage.trajectories import TrajectoryStore
from ..config.evaluate import ModelName
from ..errors import PipelineError
from ..metrics.sampling import at_once
from ..training.objectives.regression import validation_count
from ..work import Inputs, Work
from .family import STUDENT_ROWS, Family
from .solver_match import expected_calls
from .teacher_setup import PipelineTeacher

SOLVERS: dict[ModelName, str] = {"dpm-solver++": "DPM-Solver++", "unipc": "UniPC"}


class SolverTrials:
    """They run on stored trajectories. The evaluation's noise has no part in them."""

    def __init__(self, family: Family, teacher: PipelineTeacher) -> None:
        self.family, self.config, self.teacher = family, family.config, teacher
        self.calls = self.config.student.schedule[0]
        self.count = min(self.config.generate.count, max(4, min(64, self.config.evaluate.samples // 16)))
        self.variants = self.variants_of(teacher.stored)

    def variants_of(self, stored: StoredPipeline) -> dict[Variant, Solver]:
        return baseline_variants(stored.solver, self.teacher.space.pixels)

    def cost(self) -> int:
        """Calls of the network, on one image each, that the evaluation's choices of solvers take."""
        rows = self.family.rows()
        listed = [SOLVERS[name] for name in rows if name in SOLVERS]
        calls = sum(variant.solver in listed for variant in self.variants) * self.count * self.calls
        return calls + (expected_calls(self.config, len(self.variants)) if set(rows) & set(STUDENT_ROWS) else 0)

    def settings(self, name: ModelName, inputs: Inputs) -> dict[str, Any]:
        own = {"solver": FEW_STEP_SOLVERS[SOLVERS[name]], "calls": self.calls, "chosen on": self.count}
        return self.family.trajectory_settings(inputs) | own | ({} if self.teacher.space.pixels else {"decoded": True})

    def best(self, name: ModelName, work: Work) -> Variant:
        """That of the row's solver whose images are nearest to the teacher's."""
        solvers = {variant.settings: it for variant, it in self.variants.items() if variant.solver == SOLVERS[name]}
        errors = work.cache.tensors(
            "solver", self.settings(name, work.inputs), lambda: self._errors(solvers, self.count, True, work)
        )
        finite = [(float(error), about) for about, error in errors.items() if math.isfinite(error)]
        if not finite:
            raise PipelineError(f"{SOLVERS[name]} cannot run this teacher. Leave {name} out of evaluate.models.")
        _, best = min(finite)
        return Variant(SOLVERS[name], best)

    def own_solver_mse(self, work: Work) -> float:
        """That of the teacher's own solver at the student's calls, on the trajectories that validate the student."""
        solvers, count = {"own": self.teacher.stored.solver}, validation_count(self.config, self.config.distill)
        key = self.family.trajectory_settings(work.inputs) | {"calls": self.calls, "rows": count}
        errors = work.cache.tensors("own solver", key, lambda: self._errors(solvers, count, False, work))
        return float(errors.get("own", math.inf))

    @torch.no_grad()
    def _errors(self, solvers: dict[str, Solver], count: int, as_images: bool, work: Work) -> dict[str, Tensor]:
        condition, size = self.family.conditioning.condition("training", work), at_once(self.config, work)
        teacher = self.teacher.stored.model(condition, work.ranks.placement).to(*work.ranks.placement)
        states, labels = map(
            torch.from_numpy, TrajectoryStore.open(work.inputs["generate"].folder).read(np.arange(count))
        )

        def compared(latents: Tensor) -> Tensor:
            if as_images and teacher.autoencoder:
                latents = torch.cat([teacher.autoencoder.decode(part).cpu() for part in latents.split(size)])
            return latents.float().cpu().clamp(-1, 1) if as_images else latents.cpu()

        errors, target = {}, compared(states[:, -1].float())
        for about, solver in solvers.items():
            try:
                ours = replace(teacher, solver=solver).sample_latents(
                    labels, states[:, 0], schedule=self.calls, guidance=self.teacher.guidance, batch_size=size
                )
            except ModelError:
                continue  # such as a spacing that this noise schedule lacks
            errors[about] = mse_loss(compared(ours), target)
        return errors
