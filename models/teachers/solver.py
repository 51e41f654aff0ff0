"""What takes a diffusers teacher's steps: the noise level of each state, and the steps between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import ModelError
from ..networks.denoiser import accepted

Predict = Callable[[Tensor, float], Tensor]
"""From the network's input and its timestep to its output."""

FLOW = "flow_prediction"
FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
DPM_SOLVER, UNIPC, DEIS = "DPMSolverMultistepScheduler", "UniPCMultistepScheduler", "DEISMultistepScheduler"
MULTISTEP = (DPM_SOLVER, "DPMSolverSinglestepScheduler", UNIPC, DEIS)
EULER = ("EulerDiscreteScheduler", "LMSDiscreteScheduler")


class Level(NamedTuple):
    """The network's input at a timestep is α · data + σ · noise. Divided by α + σ, it lies on the flow."""

    timestep: float
    alpha: float
    sigma: float

    @property
    def scale(self) -> float:
        return self.alpha + self.sigma


@dataclass(frozen=True)
class Solver(ABC):
    """Only `levels` and `states` import diffusers."""

    name: str  # of the scheduler's class
    config: dict[str, Any]

    @abstractmethod
    def levels(self, steps: int) -> list[Level]:
        """One for each call."""

    @abstractmethod
    def states(self, predict: Predict, x: Tensor, steps: int) -> Iterator[Tensor]:
        """States 1 to `steps`, from the noise `x`."""

    def times(self, steps: int) -> tuple[float, ...]:
        times = (1.0, *(level.sigma / level.scale for level in self.levels(steps)[1:]), 0.0)
        if len(times) != steps + 1 or not all(a > b for a, b in pairwise(times)):
            raise ModelError(
                f"{self.name} cannot take {steps} different steps on this teacher's noise schedule. "
                "Lower generate.steps, or change teacher.scheduler."
            )
        return times

    def guess(self, level: Level) -> tuple[float, float]:
        """The factors of the network's input and output whose sum is its guess of the data."""
        if self.prediction == "epsilon":
            return 1 / level.alpha, -level.sigma / level.alpha
        factors = {"sample": (0.0, 1.0), "v_prediction": (level.alpha, -level.sigma), FLOW: (1.0, -level.sigma)}
        return factors[self.prediction]

    def departures(self) -> list[str]:
        """What makes the states differ from those of diffusers' `DDIMPipeline`, for the teacher's fingerprint."""
        return [self.name]

    def uneven(self, steps: int) -> bool:
        return False

    @property
    def prediction(self) -> str:
        return self.config.get("prediction_type", "epsilon")


@dataclass(frozen=True)
class SigmaSolver(Solver):
    """A scheduler that lists its noise levels as `sigmas`, and calls the network once a step. It runs unchanged."""

    arguments: Callable[[int], dict[str, Any]] | None = field(default=None, compare=False)
    """What a pipeline passes to `set_timesteps`, besides this number of steps."""

    def levels(self, steps: int) -> list[Level]:
        scheduler = self._scheduler(steps)
        pairs = zip(scheduler.timesteps.tolist(), scheduler.sigmas.tolist(), strict=False)
        if self.prediction == FLOW:
            return [Level(timestep, 1 - s, s) for timestep, s in pairs]
        return [Level(timestep, (1 + s * s) ** -0.5, s * (1 + s * s) ** -0.5) for timestep, s in pairs]

    def states(self, predict: Predict, x: Tensor, steps: int) -> Iterator[Tensor]:
        scheduler, scaled = self._scheduler(steps), self.name in EULER  # these keep data + sigma · noise
        x = x * scheduler.init_noise_sigma if scaled else x
        for step, (timestep, level) in enumerate(zip(scheduler.timesteps, self.levels(steps), strict=True)):
            given = scheduler.scale_model_input(x, timestep) if scaled else x
            if step:
                yield given / level.scale
            x = scheduler.step(predict(given, level.timestep), timestep, x).prev_sample
        yield x

    def _scheduler(self, steps: int) -> Any:
        import diffusers

        try:
            scheduler = getattr(diffusers, self.name)(**accepted(self.name, self.config))
            scheduler.set_timesteps(steps, **(self.arguments(steps) if self.arguments else {}))
        except (ImportError, NotImplementedError, ValueError) as error:
            raise ModelError(
                f"{self.name} does not take this teacher's settings ({error}). Change teacher.scheduler."
            ) from error
        return scheduler
