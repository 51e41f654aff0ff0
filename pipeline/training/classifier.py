"""The training of small classifiers: the evaluation's, and the auxiliary one of the perceptual loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..reporting.progress import progress

LOG_EVERY = 50  # reading the loss makes the host wait for the device


def train_classifier(
    name: str, network: nn.Module, examples: Callable[[int], tuple[Tensor, Tensor]], steps: int, lr: float, warmup: int
) -> None:
    """`examples` gives the network's logits and their labels at each step. The rate warms up, and falls to 0."""
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    with torch.enable_grad(), progress(name, steps) as bar:
        for step in range(steps):
            loss = cross_entropy(*examples(step))
            optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / warmup) * (1 - step / steps)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % LOG_EVERY == 0 or step == steps - 1:
                shown = loss.item()
            bar.advance(loss=shown)
