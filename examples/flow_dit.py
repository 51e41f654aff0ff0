"""Trains a small flow-matching DiT on scikit-learn's digits with plain diffusers, to have a model to distil.

python examples/flow_dit.py teachers/flow-dit
xyzflow run examples/flow_dit.yaml --workdir runs/flow-dit
"""

import sys
from pathlib import Path

import torch
from diffusers import DiTTransformer2DModel, FlowMatchEulerDiscreteScheduler
from sklearn.datasets import load_digits


def train(out: Path, steps: int = 2500, batch: int = 64) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 8 - 1, torch.tensor(digits.target)
    dit = DiTTransformer2DModel(2, 32, in_channels=1, num_layers=3, sample_size=8, num_embeds_ada_norm=10)
    embedders = [block.norm1.emb.class_embedder for block in dit.transformer_blocks]
    for embedder in embedders:
        embedder.dropout_prob = 0  # each block would drop other labels, so they are dropped below
    optimiser = torch.optim.AdamW(dit.parameters(), 3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps, pct_start=0.05, cycle_momentum=False)
    for _ in range(steps):
        rows, times = torch.randint(len(images), (batch,)), torch.rand(batch)
        data, noise = images[rows], torch.randn(batch, 1, 8, 8)
        classes = torch.where(torch.rand(batch) < 0.1, 10, labels[rows])
        velocity = dit(torch.lerp(data, noise, times.view(-1, 1, 1, 1)), 1000 * times, classes).sample
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(velocity, noise - data).backward()
        torch.nn.utils.clip_grad_norm_(dit.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    dit.save_pretrained(out / "transformer")
    FlowMatchEulerDiscreteScheduler().save_pretrained(out / "scheduler")


if __name__ == "__main__":
    train(Path(sys.argv[1]))
