"""The times and the steps of a diffusers student, from the stored trajectories. They are found once, and cached."""

import json
import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ...models.condition import Condition
from ...models.diffusion.denoiser import Denoiser
from ...models.diffusion.last_layer import WIDTH, feature_reader
from ...models.diffusion.search import Places, StepFitter
from ...models.diffusion.solver_model import DiffusionModel
from ...models.diffusion.stored import StoredPipeline
from ...models.diffusion.student import NetworkCall, StudentNetwork
from ...models.losses import rollout_loss
from ...models.portable.eight_bits import calibrate, use_8_bits
from ...models.portable.learned_steps import FeatureReader
from ...models.portable.plans import Learned
from ...models.schedule import teacher_states
from ...storage.trajectories import TrajectoryStore
from ..memory import Cost
from ..training.footprint import Footprint
from ..training.objectives.regression import held_out_count
from ..work import Inputs, Work
from .family import Family
from .teacher_setup import PipelineTeacher

log = logging.getLogger(__name__)

SEARCH_VALUES = 3 * 2**15
"""The search fits on trajectories with about this many values over all calls, 8 to 128 of them, and scores as many."""
POSITIONS_A_WEIGHT = 300
"""With fewer positions for each of its weights, the last step's readout overfits."""
LEAST_WORK = 2**22
"""A layer with fewer multiplications for each image takes longer to round its input than it gains in 8 bits."""
OBSERVED, CALIBRATED, OBSERVED_TIMES = 4, 24, 6
"""The trajectories on which the network's features are measured, those for its ranges, and the states of each.

Later inputs outside the ranges are clipped. After 4 trajectories, that was most of the error of 8 bits.
"""


class Paths(NamedTuple):
    """Trajectories to fit to."""

    states: Tensor  # at the candidates, and at the end
    conditions: Tensor
    candidates: list[NetworkCall]
    guidance: float  # the student's
    batch_size: int  # of the network's calls


class StepSearch:
    def __init__(self, family: Family, teacher: PipelineTeacher, guidance: float) -> None:
        """`guidance` is the student's."""
        self.family, self.config, self.teacher, self.guidance = family, family.config, teacher, guidance
        self.calls = self.config.student.schedule[0]

        count, held_out, shape = self.config.generate.count, held_out_count(self.config), teacher.space.shape
        size = min(count // 2, max(8, min(128, SEARCH_VALUES // (math.prod(shape) * self.calls))))
        wanted = max(48, 4 * size)
        if self.config.student.features:
            weights = self.calls * (WIDTH + 3 * shape[0]) * teacher.stored.passes(guidance)
            wanted = max(wanted, min(1024, POSITIONS_A_WEIGHT * weights // (shape[1] * shape[2])))
            size = max(size, min(20, count // 12))  # a few large images choose the times by chance
        start = max(size, held_out)
        self.scored, self.searched = range(size), range(start, start + size)
        self.fitted = range(held_out, min(count, held_out + wanted))

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        student, weight = self.config.student, self.config.distill.perceptual_weight
        chosen = {"features": student.features, "precision": student.precision, "perceptual_weight": weight}
        return self.family.trajectory_settings(inputs) | {
            "calls": self.calls,
            "history": student.own_history,
            "guidance": self.guidance,
            "rows": [[part.start, part.stop] for part in (self.scored, self.searched, self.fitted)],
            **{name: value for name, value in chosen.items() if value},
        }

    def cost(self, calls: int) -> int:
        """Calls of the network, on one image each, that the steps for so many `calls` take at most."""
        return calls * (_trials(calls) * (len(self.scored) + len(self.searched)) * 2 // 3 + len(self.fitted))

    def memory(self, footprint: Footprint) -> Cost:
        """The device holds each fitted trajectory's states and condition, and all that its calls gave."""
        stored, (channels, height, width) = self.teacher.stored, self.teacher.space.shape
        calls, rows = max(map(max, self.config.student.schedules)), max(len(self.fitted), 2 * len(self.scored))
        row = 4 * (len(self.family.stored_states) + 3 * calls + 4) * channels * height * width
        if self.config.student.features:
            tokens = height * width // (1 if "down_block_types" in stored.network.config else 4)
            features = tokens * (WIDTH + 4 * channels) * stored.passes(self.guidance)
            row += (calls + 1) * features * footprint.device.dtype.itemsize
        larger = max(math.prod(case.stored.shape) for case in self.teacher.cases) / math.prod(stored.shape)
        held = rows * (int(larger * row) + self.family.conditioning.row_bytes())
        held += footprint.student.parameters if self.config.student.precision else 0
        return Cost(held, int(larger * footprint.teacher.sampling()), min(rows, self.config.generate.batch_size))

    def batch_size(self, work: Work) -> int:
        return min(self.config.generate.batch_size, work.ranks.batches.sampled)

    def candidates(self, stored: StoredPipeline | None = None) -> list[NetworkCall]:
        steps, solver = self.config.generate.steps, (stored or self.teacher.stored).solver
        states = teacher_states(self.family.schedules, steps)
        return [
            NetworkCall(state, level.timestep, level.scale, solver.guess(level) if self.teacher.space.pixels else None)
            for state, level in enumerate(solver.levels(steps))
            if state in states
        ]

    def fit(self, work: Work) -> dict[str, Tensor]:
        """For `network`."""
        return work.cache.tensors("fit", self.settings(work.inputs), lambda: self._fit(work))

    def network(self, denoiser: Denoiser, fit: dict[str, Tensor]) -> StudentNetwork:
        candidates = self.candidates()
        calls = [candidates[place] for place in fit["places"].tolist()]
        learned = learned_of(fit["learned"]) if "learned" in fit else Learned()
        network = StudentNetwork(denoiser, calls, [fit[f"step {k}"] for k in range(len(calls))], learned)
        network.base = self.teacher.stored.network
        return network

    def ranges(self, model: DiffusionModel, work: Work) -> dict[str, Tensor]:
        """Of the inputs of the layers that are to run in 8 bits, if any are."""
        if self.config.student.precision is None:
            return {}
        ranges = calibrate(model.denoiser.bare(), partial(self._observe, model, CALIBRATED, work), LEAST_WORK)
        if not ranges:
            log.warning(
                "Only the decoder may run in 8 bits. The network's layers are so small that 8 bits would slow them."
            )
        return ranges

    def places(self, model: DiffusionModel, calls: int, reader: FeatureReader | None, work: Work) -> Places:
        """Steps that read features can start later, so the search reads them too."""
        log.info("Searching the times for a schedule of %d, in up to %d fits of its steps.", calls, _trials(calls))
        weight = self.config.distill.perceptual_weight
        reader = reader if len(self.searched) > 1 else None  # a readout is checked on other trajectories

        def distance(own: Tensor, taught: Tensor) -> Tensor:
            """Over all images, the square error minds the few that go astray, and the loss the typical one's detail."""
            if not weight:
                return mse_loss(own, taught)
            pairs = zip(own.split(1), taught.split(1), strict=True)
            typical = torch.stack([rollout_loss(*pair, weight) for pair in pairs]).log().mean().exp()
            return mse_loss(own, taught) * typical**2

        paths = self.stored_paths(model.condition, self.guidance, [*self.scored, *self.searched], work)
        places = self.fitter(model, paths, len(self.scored), reader).search(calls, _trials(calls), distance)
        log.info("The calls are at timesteps %s.", ", ".join(f"{paths.candidates[at].timestep:.4g}" for at in places))
        return places

    def fitter(self, model: DiffusionModel, paths: Paths, held_out: int, reader: FeatureReader | None) -> StepFitter:
        denoiser, size = model.denoiser, paths.batch_size

        def predict(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor | None]:
            predictions, features = [], []
            for rows, own in zip(x.split(size), paths.conditions.split(size), strict=True):
                if reader:
                    reader.listen(denoiser.bare())
                predictions.append(denoiser(rows, t, own, paths.guidance))
                if reader:
                    features.append(reader.read(len(rows), paths.guidance))
            return torch.cat(predictions), torch.cat(features) if reader else None

        history = self.config.student.own_history
        return StepFitter(predict, paths.states, paths.candidates, held_out, history, denoiser.filter_side)

    def stored_paths(self, condition: Condition, guidance: float, rows: Sequence[int], work: Work) -> Paths:
        store, candidates = TrajectoryStore.open(work.inputs["generate"].folder), self.candidates()
        states, labels = map(torch.from_numpy, store.read(np.array(rows)))
        columns = [store.layout.steps.index(call.state) for call in candidates] + [-1]
        states, labels = states[:, columns].float().to(work.ranks.device), labels.to(work.ranks.device)
        return Paths(states, condition.of_labels(labels), candidates, guidance, self.batch_size(work))

    @torch.no_grad()
    def _fit(self, work: Work) -> dict[str, Tensor]:
        model = self.teacher.stored.model(self.family.conditioning.condition("training", work), work.ranks.placement)
        model.denoiser.place(*work.ranks.placement)
        reader = None
        if self.config.student.features:
            reader = feature_reader(model.denoiser, partial(self._observe, model, OBSERVED, work), self.guidance)
        ranges = self.ranges(model, work)
        if ranges:
            use_8_bits(model.denoiser.bare(), ranges)
        places = self.places(model, self.calls, reader, work)
        paths = self.stored_paths(model.condition, self.guidance, self.fitted, work)
        plan, _ = self.fitter(model, paths, 0, reader).fit(places)
        filters = {f"step {k}": weights.cpu() for k, weights in enumerate(plan.filters)}
        learned = learned_tensor(Learned(reader, plan.readouts, ranges))
        return {"places": torch.tensor(places), "learned": learned, **filters}

    def _observe(self, model: DiffusionModel, count: int, work: Work) -> Tensor:
        """Calls the network along `count` stored trajectories. Returns the last prediction."""
        paths = self.stored_paths(model.condition, self.guidance, self.fitted[:count], work)
        for place in np.unique(np.linspace(0, len(paths.candidates) - 1, OBSERVED_TIMES).round().astype(int)):
            call = paths.candidates[place]
            x = call.scale * paths.states[:, place] if place else paths.states[:, 0]
            for rows, own in zip(x.split(paths.batch_size), paths.conditions.split(paths.batch_size), strict=True):
                prediction = model.denoiser(rows, torch.tensor(call.timestep), own, self.guidance)
        return prediction


def learned_tensor(learned: Learned) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(learned.record()).encode()), dtype=torch.uint8)


def learned_of(tensor: Tensor) -> Learned:
    return Learned.of(json.loads(tensor.numpy().tobytes()))


def _trials(calls: int) -> int:
    """Enough to move each call both ways, and again after a gain. The search ends sooner where no move gains."""
    return 6 + 6 * calls
