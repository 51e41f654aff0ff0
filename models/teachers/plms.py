"""PLMS, the solver that Stable Diffusion 1 comes with."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..errors import ModelError
from ..networks.denoiser import accepted
from .solver import Level, Predict, Solver

PNDM = "PNDMScheduler"


class PLMS(Solver):
    """diffusers' `PNDMScheduler` with `skip_prk_steps`, unchanged. Its first step takes two calls."""

    def levels(self, steps: int) -> list[Level]:
        scheduler = self._scheduler(steps)
        signals = {t: float(scheduler.alphas_cumprod[t]) for t in scheduler.timesteps.tolist()}
        return [Level(t, signal**0.5, (1 - signal) ** 0.5) for t, signal in signals.items()]

    def states(self, predict: Predict, x: Tensor, steps: int) -> Iterator[Tensor]:
        scheduler, levels = self._scheduler(steps), self.levels(steps)
        for call, timestep in enumerate(scheduler.timesteps.tolist()):
            if call >= 2:
                yield x / levels[call - 1].scale
            x = scheduler.step(predict(x, timestep), timestep, x).prev_sample
        yield x

    def _scheduler(self, steps: int) -> Any:
        from diffusers import PNDMScheduler

        scheduler = PNDMScheduler(**accepted(PNDM, self.config))
        if steps > (most := scheduler.config.num_train_timesteps - scheduler.config.steps_offset):
            raise ModelError(f"This teacher takes 1 to {most} steps, not {steps}. Change generate.steps.")
        scheduler.set_timesteps(steps)
        return scheduler
