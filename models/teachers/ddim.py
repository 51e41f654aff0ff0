"""DDIM on a pipeline's noise schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from .solver import Level, Predict, Solver

_BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")
_PREDICTIONS = ("epsilon", "v_prediction", "sample")
_SPACINGS = ("leading", "trailing", "linspace")


@dataclass(frozen=True)
class DDIM(Solver):
    """diffusers' `DDIMScheduler`, made to land on each of its timesteps."""

    use_clipped_model_output: bool = True
    """After clipping the predicted data, derive the noise from it again. Otherwise states drift off the flow."""
    set_alpha_to_one: bool = True
    """End without noise, at time 0, even if the config ends at the noise of timestep 0."""

    def check(self, where: str) -> None:
        config = self.config
        if (
            (config.get("beta_schedule") not in _BETA_SCHEDULES and not config.get("trained_betas"))
            or self.prediction not in _PREDICTIONS
            or self._spacing not in _SPACINGS
        ):
            raise ModelError(
                f"DDIM cannot follow the noise schedule of {where}. It can teach as a plug-in: see docs/teachers.md."
            )
        if self._spacing != "leading":  # the others start at the last timestep, whatever the number of steps
            self._check_last_timestep(where)

    def departures(self) -> list[str]:
        matters = {
            "use_clipped_model_output": self._recomputes_noise,
            "set_alpha_to_one": self.set_alpha_to_one and not self.config.get("set_alpha_to_one", True),
        }
        return [name for name, differs in matters.items() if differs]

    def uneven(self, steps: int) -> bool:
        """Whether the scheduler's own step, always `num_train_timesteps // steps` long, would miss a timestep."""
        length = self._timesteps // steps
        if self._spacing == "leading":
            return length <= self.config.get("steps_offset", 0)
        if self._spacing == "trailing":
            return steps * length != self._timesteps
        return steps > 1 and (steps - 1) * length != self._timesteps - 1

    def levels(self, steps: int) -> list[Level]:
        scheduler = self._scheduler(steps)
        return [Level(t, *_alpha_and_sigma(scheduler.alphas_cumprod[t])) for t in scheduler.timesteps.tolist()]

    def states(self, predict: Predict, x: Tensor, steps: int) -> Iterator[Tensor]:
        scheduler = self._scheduler(steps)
        last = torch.tensor(1.0) if self.set_alpha_to_one else scheduler.final_alpha_cumprod
        levels = [*scheduler.alphas_cumprod[scheduler.timesteps[1:]], last]
        # `step` cannot be told where to land. But the only step of a run lands on `final_alpha_cumprod`.
        scheduler.num_inference_steps = 1
        for step, (timestep, level) in enumerate(zip(scheduler.timesteps.tolist(), levels, strict=True), 1):
            scheduler.final_alpha_cumprod = level
            output = predict(x, timestep)
            x = scheduler.step(output, timestep, x, use_clipped_model_output=self._recomputes_noise).prev_sample
            yield x if step == steps else x / sum(_alpha_and_sigma(level))

    def _scheduler(self, steps: int) -> Any:
        from diffusers import DDIMScheduler

        scheduler = DDIMScheduler.from_config(self.config)
        most = self._timesteps - scheduler.config.steps_offset
        if not 1 <= steps <= most:
            raise ModelError(f"This teacher takes 1 to {most} steps, not {steps}. Change generate.steps.")
        scheduler.set_timesteps(steps)
        scheduler.timesteps = scheduler.timesteps[:steps]  # rounding can add a timestep −1 to "trailing" ones
        if scheduler.timesteps[0] == self._timesteps - 1:
            self._check_last_timestep(f"this teacher, at {steps} steps,")
        return scheduler

    def _check_last_timestep(self, where: str) -> None:
        betas = self.config.get("trained_betas")
        if self.config.get("rescale_betas_zero_snr"):
            setting = "rescale_betas_zero_snr"
        elif (betas[-1] if betas else self.config.get("beta_end", 0.02)) >= 1:
            setting = "trained_betas" if betas else "beta_end"
        else:
            return
        if self.prediction == "epsilon":
            raise ModelError(
                f"The scheduler of {where} starts at zero signal ({setting}) with prediction_type epsilon, so its "
                "first step would divide by zero. If the network predicts v, set prediction_type to v_prediction in "
                "scheduler_config.json. If it predicts noise, start later: timestep_spacing leading, and fewer steps "
                "than num_train_timesteps."
            )

    @property
    def _recomputes_noise(self) -> bool:
        return self.use_clipped_model_output and bool(self.config["clip_sample"] or self.config.get("thresholding"))

    @property
    def _spacing(self) -> str:
        return self.config.get("timestep_spacing", "leading")

    @property
    def _timesteps(self) -> int:
        return self.config.get("num_train_timesteps", 1000)


def _alpha_and_sigma(alpha_cumprod: Tensor) -> tuple[float, float]:
    signal = float(alpha_cumprod)
    return signal**0.5, (1 - signal) ** 0.5
