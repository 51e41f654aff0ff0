"""One small random pipeline of each kind that people have, and plain diffusers' way to sample from it."""

from dataclasses import dataclass, field

import diffusers
import torch

from . import small_models as small


def dit(channels=3, out_channels=None):
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "sample_size": 4, "num_embeds_ada_norm": 3}
    return diffusers.DiTTransformer2DModel(2, 8, in_channels=channels, out_channels=out_channels, **sizes).eval()


@dataclass
class Kind:
    network: object
    scheduler: object
    autoencoder: object = None
    options: dict = field(default_factory=dict)
    guidance: float = 1.0
    rows: tuple = (0, 0)  # of the class table, for LABELS
    null: int | None = None

    @property
    def labels(self):
        return torch.tensor([0, 2] if self.null is not None else [0, 0])

    def save(self, folder):
        is_dit = isinstance(self.network, diffusers.DiTTransformer2DModel)
        self.network.save_pretrained(folder / ("transformer" if is_dit else "unet"))
        self.scheduler.save_pretrained(folder / "scheduler")
        if self.autoencoder is not None:
            self.autoencoder.save_pretrained(folder / "vae")
        return str(folder)

    @torch.no_grad()
    def latents(self, noise, steps, scheduler=None):
        """The loop of diffusers' own tutorials."""
        scheduler = scheduler or self.scheduler
        scheduler.set_timesteps(steps)
        x = noise * getattr(scheduler, "init_noise_sigma", 1)
        for t in scheduler.timesteps:
            given = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
            if self.null is None:
                output = self.network(given, t).sample
            else:
                tables = torch.tensor(self.rows), torch.full((2,), self.null)
                output, plain = (self.network(given, t.expand(2), rows).sample[:, : x.shape[1]] for rows in tables)
                output = plain + self.guidance * (output - plain)
            x = scheduler.step(output, t, x).prev_sample
        return x


KINDS = {
    "noise, not square": lambda: Kind(
        small.unet(sample_size=(8, 12)), diffusers.DDIMScheduler(clip_sample=False, beta_end=0.004)
    ),
    "sample, UniPC": lambda: Kind(small.unet(), diffusers.UniPCMultistepScheduler(prediction_type="sample")),
    "v, Euler, null class": lambda: Kind(
        small.unet(num_class_embeds=4),
        diffusers.EulerDiscreteScheduler(prediction_type="v_prediction"),
        options={"null_class": 0},
        guidance=2.0,
        rows=(1, 3),
        null=0,
    ),
    "latent UNet": lambda: Kind(
        small.unet(),
        diffusers.DDIMScheduler(clip_sample=False, prediction_type="v_prediction"),
        diffusers.VQModel(**small.BLOCKS).eval(),
    ),
    "latent DiT, DPM-Solver++": lambda: Kind(
        dit(4, 8),
        diffusers.DPMSolverMultistepScheduler(prediction_type="v_prediction", use_karras_sigmas=True),
        small.vae(shift_factor=0.1, scaling_factor=2.0),
        guidance=1.5,
        rows=(0, 2),
        null=3,
    ),
    "flow DiT": lambda: Kind(
        dit(), diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), guidance=1.5, rows=(0, 2), null=3
    ),
}
