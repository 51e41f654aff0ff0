"""A learned solver: each state is a linear function of all that the network has seen and computed so far (Eq. 3)."""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pixel_shuffle, pixel_unshuffle

_listening = threading.local()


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


def filtered(history: Sequence[Tensor], weights: Tensor, side: int = 3) -> Tensor:
    """`weights` has a filter for each of the tensors, shared by the channels, and then a constant."""
    with torch.autocast(weights.device.type, enabled=False):  # large weights cancel, so they need float32
        if side == 1:
            return neighbourhoods(history, side) @ weights[:-1] + weights[-1]
        # This is the same product. Mixing the tensors before shifting them copies 9 images, and not 9 for each tensor.
        taps = torch.tensordot(weights[:-1].view(len(history), 9), torch.stack(list(history)), dims=([0], [0]))
    height, width = taps.shape[-2:]
    padded = torch.nn.functional.pad(taps.flatten(1, 2), (1, 1, 1, 1), "replicate")
    shifted = [padded[3 * y + x, :, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    return sum(shifted, weights[-1]).view_as(history[0])


def as_tokens(x: Tensor, tokens: int) -> Tensor:
    """(N, token, value), with the values of a transformer's patch together. Flux packs its latents so."""
    if x.ndim == 3:
        return x
    patch = math.isqrt(x.shape[2] * x.shape[3] // tokens)
    return (pixel_unshuffle(x, patch) if patch > 1 else x).flatten(2).mT


def readout_inputs(history: Sequence[Tensor], features: Sequence[Tensor]) -> list[Tensor]:
    """Each is (N, token, value)."""
    tokens = features[0].shape[1]
    return [torch.cat([as_tokens(tensor, tokens) for tensor in history], -1), *features]


def read_out(history: Sequence[Tensor], features: Sequence[Tensor], weights: Tensor) -> Tensor:
    """A 1×1 map from all channels of the history and the features. The last row of `weights` is a constant."""
    inputs, like = readout_inputs(history, features), history[-1]
    with torch.autocast(weights.device.type, enabled=False):
        blocks = weights[:-1].split([tensor.shape[-1] for tensor in inputs])
        tokens = weights[-1]
        for tensor, block in zip(inputs, blocks, strict=True):
            tokens = tokens + linear(tensor.float(), block.T.contiguous())  # with few outputs, thrice as fast as `@`
    if like.ndim == 3:
        return tokens
    patch = math.isqrt(tokens.shape[-1] // like.shape[1])
    return pixel_shuffle(tokens.mT.unflatten(2, (like.shape[2] // patch, -1)), patch)


def note_last_layer(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    passes = getattr(_listening, "passes", None)
    if passes is not None:
        passes.append((inputs[0], output))
        del passes[:-3]  # a call has at most so many, and a batch that was abandoned must not keep more


def _noting_hooks(layer: nn.Module) -> list[int]:
    """Those of this copy of the file, even from before a reload. Students on one network may each bring a copy."""
    return [key for key, hook in layer._forward_hooks.items() if getattr(hook, "__globals__", None) is globals()]


class FeatureReader(NamedTuple):
    """Reads what enters and leaves the network's last layer, in each pass of a call."""

    layer: str
    projection: Tensor | None  # to fewer channels, for a wide network
    passes: int
    guidance: float

    def listen(self, network: Any) -> None:
        """Until `read`, on this thread. The hook stays, so that a compiled network need not be compiled again."""
        layer = getattr(network, "_orig_mod", network).get_submodule(self.layer)
        if not _noting_hooks(layer):
            for wrapped in layer.modules():  # by a LoRA that was loaded since the last call
                for key in _noting_hooks(wrapped):
                    del wrapped._forward_hooks[key]
            layer.register_forward_hook(note_last_layer)
            if hasattr(network, "_orig_mod") or network._compiled_call_impl:
                torch.compiler.reset()  # its graphs would not notice a first hook
        _listening.passes = []

    def read(self, count: int, guidance: float) -> Tensor:
        """(N, token, value). The difference of two passes counts in proportion to the guidance, as in a prediction."""
        noted, _listening.passes = getattr(_listening, "passes", None), None
        if not noted:
            raise ValueError(
                "These steps read the network's last layer, and saw no call of it. Put this scheduler into the "
                "pipeline that has the student's network, and call set_timesteps on the thread that takes the steps."
            )
        inputs, outputs = (torch.cat([_rows(it) for it in tensors]) for tensors in zip(*noted, strict=True))
        if self.projection is not None:
            inputs = inputs @ self.projection.to(inputs)
        rows = torch.cat([inputs, outputs.to(inputs.dtype)], -1)
        first = rows[:count]
        if self.passes == 1:
            return first
        second = rows[count : 2 * count] if rows.shape[0] > count else first
        share = (guidance - 0.5) / (self.guidance - 0.5)
        return torch.cat([(first + second) / 2, share * (first - second)], -1)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(2).mT if tensor.ndim == 4 else tensor


class Plan(NamedTuple):
    """Some calls of the network, and the step after each."""

    calls: Sequence[dict[str, Any]]
    filters: Sequence[Tensor]
    readouts: Sequence[Tensor] = ()
    guidance: float = 1.0
    size: Sequence[int] | None = None  # the images' height and width
    start: float | None = None  # the timestep of the noised image that it starts from
    masked: bool = False  # for inpainting, where each step is followed by the noised image outside a mask


class Stepped(NamedTuple):
    prev_sample: Tensor


class LearnedSteps:
    """The steps of one batch, as a diffusers scheduler takes them. Gradients reach the filters and the network."""

    def __init__(
        self,
        plan: Plan,
        filter_side: int,
        own_history: bool,
        reader: FeatureReader | None,
        network: Any,
        guidance: float,
    ) -> None:
        self.plan, self.filter_side, self.own_history = plan, filter_side, own_history
        self.reader, self.network, self.guidance = reader if plan.readouts else None, network, guidance
        self.timesteps = torch.tensor([call["timestep"] for call in plan.calls])
        self.history: list[Tensor] = []
        self.features: list[Tensor] = []
        self.done = 0
        self._listen()

    def step(self, model_output: Tensor, timestep: Any, sample: Tensor) -> Stepped:
        if not self.own_history:
            self.history, self.features = [], []
        prediction = model_output[:, : sample.shape[1]]  # without any learned variance
        self.history += call_tensors(sample, prediction, self.plan.calls[self.done]["guess"])
        state = filtered(self.history, self.plan.filters[self.done].to(sample.device), self.filter_side)
        if self.reader:
            self.features.append(self.reader.read(sample.shape[0], self.guidance))
            state = state + read_out(self.history, self.features, self.plan.readouts[self.done].to(sample.device))
        self.done += 1
        self._listen()
        return Stepped(state.to(sample.dtype))

    def _listen(self) -> None:
        if self.reader and self.network is not None and self.done < len(self.plan.calls):
            self.reader.listen(self.network)
