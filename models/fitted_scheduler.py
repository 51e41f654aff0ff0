"""Fitted steps: each state is a linear function of all that the network has seen and predicted so far (Eq. 3).

Exported pipelines hold a copy of this file, so it imports only torch and diffusers.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor


def call_tensors(state: Tensor, prediction: Tensor, guess: Sequence[float] | None) -> list[Tensor]:
    """What one call adds to the history. For pixels, `guess` has the factors that give the clean image from the two."""
    state, prediction = state.float(), prediction.float()
    if guess is None:
        return [state, prediction]
    return [state, prediction, (guess[0] * state + guess[1] * prediction).clamp(-1, 1)]


def neighbourhoods(history: Sequence[Tensor], side: int = 3) -> Tensor:
    """From tensors of (N, C, H, W), the 3×3 values around each position in each of them: (N, C, H, W, 9 · tensors).

    With a `side` of 1 the tensors may have any shape.
    """
    if side == 1:
        return torch.stack(list(history), -1)
    padded = torch.nn.functional.pad(torch.stack(list(history), 2).flatten(0, 1), (1, 1, 1, 1), "replicate")
    return padded.unfold(2, 3, 1).unfold(3, 3, 1).movedim(1, 3).reshape(*history[0].shape, -1)


def next_state(history: Sequence[Tensor], weights: Tensor, side: int = 3) -> Tensor:
    """`weights` has a filter for each of the latest tensors, shared by the channels, and then a constant."""
    with torch.autocast(weights.device.type, enabled=False):  # large weights cancel, so they need float32
        return neighbourhoods(history[-((len(weights) - 1) // side**2) :], side) @ weights[:-1] + weights[-1]


class FittedScheduler(SchedulerMixin, ConfigMixin):
    """Takes the steps that were fitted to one network, whatever `num_inference_steps` a pipeline passes."""

    __module__ = Path(__file__).stem  # a saved pipeline names it, and looks for that file beside the config
    order, init_noise_sigma = 1, 1.0
    config: Any

    @register_to_config
    def __init__(
        self,
        call_timesteps: Sequence[float],
        guesses: Sequence[Sequence[float] | None],
        weights: Sequence[Sequence[float]],
        filter_side: int = 3,
    ) -> None:
        self.set_timesteps()

    def save_config(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        super().save_config(save_directory, *args, **kwargs)
        Path(save_directory, Path(__file__).name).write_bytes(Path(__file__).read_bytes())

    def set_timesteps(
        self, num_inference_steps: int | None = None, device: Any = None, sigmas: Any = None, mu: float | None = None
    ) -> None:
        self.timesteps = torch.tensor(self.config.call_timesteps, device=device)
        self.num_inference_steps = len(self.timesteps)
        self._history: list[Tensor] = []
        self._call = 0

    def set_begin_index(self, begin_index: int = 0) -> None:
        if begin_index:
            raise ValueError("Fitted steps start from pure noise, so they cannot go on from an image.")

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, generator: Any = None, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        prediction = model_output[:, : sample.shape[1]]  # without any learned variance
        self._history += call_tensors(sample, prediction, self.config.guesses[self._call])
        weights = torch.tensor(self.config.weights[self._call], device=sample.device)
        self._call += 1
        state = next_state(self._history, weights, self.config.filter_side).to(sample.dtype)
        return SchedulerOutput(prev_sample=state) if return_dict else (state,)
