"""Turns a sample's integer, or what a user types, into the embeddings that a text-conditioned network takes."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ..errors import ModelError
from .embeddings import EmbeddingLayout
from .encoders import TextEncoders

MAX_CHARACTERS = 20_000
"""Of one prompt. The longest that an encoder reads is about a tenth of that."""


class PromptTable(Protocol):
    """Prompts whose embeddings exist already, so that no encoder need be in memory."""

    @property
    def layout(self) -> EmbeddingLayout: ...

    def __len__(self) -> int: ...

    def prompt(self, label: int) -> str: ...

    def embeddings(self, labels: Sequence[int]) -> Tensor: ...


class TextCondition:
    def __init__(self, encoders: TextEncoders) -> None:
        self.encoders = encoders
        self.table: PromptTable | None = None

    def __deepcopy__(self, _: Any) -> Self:
        return self  # a network and its EMA read the same prompts

    @property
    def layout(self) -> EmbeddingLayout:
        return self.encoders.layout if self.table is None else self.table.layout

    def of_labels(self, labels: Tensor) -> Tensor:
        """(N, width), from places in the table. Embeddings pass as they are."""
        if labels.is_floating_point():
            return labels
        assert self.table is not None
        return self.table.embeddings(labels.tolist()).to(labels.device)

    def of_prompts(self, prompts: Sequence[str]) -> Tensor:
        """(N, width). A prompt that repeats is encoded once."""
        distinct = list(dict.fromkeys(prompts))
        return self.encoders.encode(distinct, self.layout)[torch.tensor([*map(distinct.index, prompts)])]

    def typed(self, given: Any) -> list[str] | None:
        """A user's prompts, checked. None where `given` holds places in the table."""
        items = given.tolist() if hasattr(given, "tolist") else given
        items = list(items) if isinstance(items, Sequence) and not isinstance(items, str) else [items]
        if self.table is not None and not any(isinstance(item, str) for item in items):
            return None
        if not items or not all(isinstance(item, str) for item in items):
            raise ModelError('This model takes prompts, one for each image: sample(["a red chair"]), or --prompt TEXT.')
        if (longest := max(map(len, items))) > MAX_CHARACTERS:
            raise ModelError(f"A prompt has {longest:,} characters, over the limit of {MAX_CHARACTERS:,}. Shorten it.")
        if cut := self.encoders.cut_short(items, self.layout):
            notes = (described_cut(len(over), len(items), "prompts", limit, over[0]) for limit, over in cut.items())
            warnings.warn(" ".join(notes), stacklevel=2)
        return items


def described_cut(count: int, total: int, name: str, limit: int, example: str) -> str:
    return f"A text encoder cuts {count:,} of {total:,} {name} short at {limit} tokens, such as {example[:50] + '…'!r}."
