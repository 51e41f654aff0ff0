"""Trains a small Stable Diffusion pipeline on tinted Fashion-MNIST with plain diffusers, to have a model to distil.

python examples/tinted_fashion.py teachers/tinted
xyzflow run examples/tinted_fashion.yaml --workdir runs/tinted

Captions are made from each image's tint and class. The teacher learns every pairing of the two. Twelve pairings are
left out of `prompts.txt` and `captioned/`, and make up `unseen.txt` and `unseen/`.
"""

import json
import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from xyzflow.pipeline.config.data import Data
from xyzflow.pipeline.sources import open_source, read_images

TINTS = {
    "red": (1, 0.15, 0.15),
    "green": (0.15, 1, 0.15),
    "blue": (0.2, 0.3, 1),
    "yellow": (1, 1, 0.15),
    "purple": (0.9, 0.15, 1),
    "white": (1, 1, 1),
}
CLASSES = ("t-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
TEMPLATES = ("{0} {1}", "a {0} {1}", "a photo of a {0} {1}", "{1} in {0}", "one {1}, {0}", "a {0} {1} on black")
PAIRS = list(product(range(len(TINTS)), range(len(CLASSES))))
UNSEEN = [(tint, kind) for tint, kind in PAIRS if (kind - 2 * tint) % 5 == 0]


def caption(tint: int, kind: int, template: int) -> str:
    return TEMPLATES[template % len(TEMPLATES)].format(list(TINTS)[tint], CLASSES[kind])


def tinted(source: str, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Images of 32×32 from −1 to 1, their tints and their classes."""
    batches = read_images(open_source(Data(source=source, limit=count, pad=True)), (1, 32, 32))
    grey, kinds = (torch.cat([*map(torch.from_numpy, part)]) for part in zip(*batches, strict=True))
    tints = torch.randint(len(TINTS), (count,), generator=torch.manual_seed(0))
    return grey / 127.5 * torch.tensor([*TINTS.values()])[tints, :, None, None] - 1, tints, kinds


def fit(network: nn.Module, loss: Callable[[], Tensor], steps: int, lr: float) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, lr, steps, pct_start=0.05, cycle_momentum=False)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 200 == 0:
            print(f"{type(network).__name__}: {step}/{steps}, loss {value.item():.4f}", flush=True)
    network.eval().requires_grad_(False)


def autoencoder(images: Tensor, steps: int) -> AutoencoderKL:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    vae = AutoencoderKL(**blocks, block_out_channels=(16, 16, 32), norm_num_groups=4, mid_block_add_attention=False)
    vae.to(memory_format=torch.channels_last)

    def loss() -> Tensor:
        batch = images[torch.randint(len(images), (16,))]
        posterior = vae.encode(batch).latent_dist
        return mse_loss(vae.decode(posterior.sample()).sample, batch) + 2e-6 * posterior.kl().mean()

    fit(vae, loss, steps, 4e-3)
    vae.register_to_config(scaling_factor=1 / vae.encode(images[:256]).latent_dist.mode().std().item())
    return vae


def train(out: Path, vae_steps: int = 1500, steps: int = 4000, count: int = 20_000) -> None:
    images, tints, kinds = tinted("fashion-mnist", count)
    vae = autoencoder(images, vae_steps)
    latents = torch.cat([vae.encode(part).latent_dist.mode() for part in images.split(64)]) * vae.config.scaling_factor

    texts = [caption(*pair, template) for pair in PAIRS for template in range(len(TEMPLATES))]
    tokenizer = CLIPTokenizer(model_max_length=12).train_new_from_iterator(texts, 512, show_progress=False)
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = CLIPTextModel(CLIPTextConfig(vocab_size=len(tokenizer), max_position_embeddings=12, **sizes, **special))
    tokens = tokenizer([*texts, ""], padding="max_length", return_tensors="pt").input_ids
    unet = UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 48),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        attention_head_dim=2,
    ).to(memory_format=torch.channels_last)
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}  # Stable Diffusion 2's
    scheduler = DDIMScheduler(**betas, prediction_type="v_prediction", clip_sample=False, steps_offset=1)

    def loss(batch: int = 48) -> Tensor:
        rows, times = torch.randint(count, (batch,)), torch.randint(1000, (batch,))
        noise = torch.randn(batch, *latents.shape[1:])
        asked = (tints[rows] * len(CLASSES) + kinds[rows]) * len(TEMPLATES) + torch.randint(len(TEMPLATES), (batch,))
        text = encoder(tokens[torch.where(torch.rand(batch) < 0.1, -1, asked)])[0]
        output = unet(scheduler.add_noise(latents[rows], noise, times), times, text).sample
        return mse_loss(output, scheduler.get_velocity(latents[rows], noise, times))

    fit(nn.ModuleList([encoder, unet]), loss, steps, 3e-3)
    pipe = StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False)
    for module in vae, unet:
        module.to(memory_format=torch.contiguous_format)
    pipe.save_pretrained(out / "pipeline")


def write_data(out: Path) -> None:
    """The prompts, some captioned training images, and test images of the unseen pairings in class folders."""
    out.mkdir(parents=True, exist_ok=True)
    for name, pairs in ("prompts", [pair for pair in PAIRS if pair not in UNSEEN]), ("unseen", UNSEEN):
        lines = (caption(*pair, template) + "\n" for template in range(len(TEMPLATES)) for pair in pairs)
        (out / f"{name}.txt").write_text("".join(lines))
    rows = []
    for source, count, unseen in ("fashion-mnist", 4000, False), ("fashion-mnist:test", 10_000, True):
        images, tints, kinds = tinted(source, count)
        for number, pair in enumerate(zip(tints.tolist(), kinds.tolist(), strict=True)):
            if (pair in UNSEEN) == unseen:
                folder = out / (f"unseen/{caption(*pair, 0)}" if unseen else "captioned")
                folder.mkdir(parents=True, exist_ok=True)
                pixels = ((images[number] + 1) * 127.5).round().byte().permute(1, 2, 0)
                Image.fromarray(pixels.numpy()).save(folder / f"{number}.png")
                rows += [] if unseen else [json.dumps({"file_name": f"{number}.png", "text": caption(*pair, number)})]
    (out / "captioned/metadata.jsonl").write_text("\n".join(rows))


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
    train(Path(sys.argv[1]))
