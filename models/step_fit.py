"""Chooses when a frozen network is called, and fits the steps between the calls by least squares."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from .errors import ModelError
from .fitted_scheduler import call_tensors, neighbourhoods, next_state
from .least_squares import moments, ridge
from .networks.fitted import FittedCall

RIDGE = 1e-5
CHUNK_VALUES = 2**16


class Fit(NamedTuple):
    calls: tuple[FittedCall, ...]
    weights: list[Tensor]
    error: float  # of the result, on the held-out trajectories


class StepFitter:
    """Each step starts from the fitted steps before it, not from the teacher's state, so it learns to correct them."""

    def __init__(
        self,
        predict: Callable[[Tensor, float], Tensor],
        states: Tensor,
        candidates: Sequence[FittedCall],
        held_out: int,
        own_history: bool,
        filter_side: int = 3,
    ) -> None:
        """`states`, (N, state, C, H, W), has the teacher's state at each of the `candidates`, and then its result.

        The first `held_out` trajectories only measure the error.
        """
        self.predict, self.states, self.candidates = predict, states, candidates
        self.held_out, self.own_history, self.side = held_out, own_history, filter_side
        self._known: dict[tuple[int, ...], tuple[list[Tensor], list[Tensor]]] = {}

    def fit(self, places: tuple[int, ...]) -> Fit:
        """With a call at each of these places among the candidates."""
        history, weights = self._after(places)
        result, last = self._step(history, self.states[:, -1])
        error = mse_loss(result[: self.held_out], self.states[: self.held_out, -1]) if self.held_out else torch.nan
        return Fit(tuple(self.candidates[place] for place in places), [*weights, last], float(error))

    def search(self, calls: int, trials: int) -> tuple[int, ...]:
        """The best places found in `trials` fits: from even spacings, then by moving all calls or one."""
        count, errors = len(self.candidates), dict[tuple[int, ...], float]()

        def error(places: tuple[int, ...]) -> float:
            valid = places[0] >= 0 and places[-1] < count and list(places) == sorted(set(places))
            if valid and places not in errors and len(errors) < trials:
                errors[places] = self.fit(places).error
            return errors.get(places, torch.inf)

        # A diffusion model's early states are nearly the noise itself, so its first call can come late.
        firsts = (round(share * count / (calls + 1)) for share in (1, 0.5, 0))
        best = min((tuple(at + (count - at) * k // calls for k in range(calls)) for at in firsts), key=error)
        for stride in range(max(1, count // (3 * calls)), 0, -1):
            start = None
            while start != best:
                start = best
                for move in _moves(calls, stride):
                    while error(moved := tuple(map(sum, zip(best, move, strict=True)))) < error(best):
                        best = moved
                    self._known = {key: it for key, it in self._known.items() if key == best[: len(key)]}
        return best

    def _after(self, places: tuple[int, ...]) -> tuple[list[Tensor], list[Tensor]]:
        """The history once these calls are made, and the weights of the steps between them."""
        if places not in self._known:
            call, (history, weights) = self.candidates[places[-1]], self._after(places[:-1]) if places[1:] else ([], [])
            state = self.states[:, 0]  # the first call reads the noise itself, as every diffusers pipeline passes it
            if history:
                state, step = self._step(history, call.scale * self.states[:, places[-1]])
                weights = [*weights, step]
            if not (prediction := self.predict(state, call.timestep)).isfinite().all():
                raise ModelError("The teacher's prediction is not finite. Set compute.precision=float32.")
            earlier = history if self.own_history else []
            self._known[places] = earlier + call_tensors(state, prediction, call.guess), weights
        return self._known[places]

    def _step(self, history: list[Tensor], target: Tensor) -> tuple[Tensor, Tensor]:
        """The next state of every trajectory, and the weights that bring it nearest to `target`."""
        size = max(1, CHUNK_VALUES // target[0].numel())
        total = torch.zeros((), dtype=torch.float64)
        for *inputs, wanted in zip(*(x[self.held_out :].split(size) for x in [*history, target]), strict=True):
            rows = torch.cat(
                [neighbourhoods(inputs, self.side), torch.ones_like(wanted)[..., None], wanted[..., None]], -1
            )
            total = total + moments(rows)
        weights = ridge(total[:-1, :-1], total[:-1, -1], RIDGE)
        chunks = zip(*(x.split(size) for x in history), strict=True)
        return torch.cat([next_state(chunk, weights, self.side) for chunk in chunks]), weights


def _moves(calls: int, stride: int) -> Iterator[list[int]]:
    """The last call moves first, since the fits of the calls before a moved one are kept."""
    for moving in [range(calls), *([call] for call in reversed(range(calls)))]:
        for sign in -1, 1:
            yield [sign * stride * (call in moving) for call in range(calls)]
