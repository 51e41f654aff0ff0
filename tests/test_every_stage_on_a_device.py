"""Every stage of both families in the device's own precision, with each loss. `benchmarks/gpu.sh` runs these."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import xyzflow
from xyzflow.models.fast import self_checks
from xyzflow.models.fast.hardware import best_dtype
from xyzflow.models.portable.rounded_layers import why_not_8_bits
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage

from .models import newer_families as newer
from .models import small_models as small
from .models import text_pipelines as text
from .pipeline import small_runs as runs

INT8, RECOMPUTE, LORA = "student.precision=int8", "compute.recompute=true", "student.lora_rank=2"
PATCHWISE = {
    "hinge": (),
    "frechet": ("adversarial.loss=frechet", "student.history_bias=-4", "generate.calls=10"),
    "perceptual": ("adversarial.loss=perceptual", "adversarial.muon_lr=2e-3", RECOMPUTE),
    "projected": ("adversarial.loss=projected",),
    "dmd": ("adversarial.loss=dmd",),
    "8 bits": (INT8, "teacher.size={width: 64, depth: 2, heads: 2}"),
}


def wide_stable_diffusion():
    """Narrower layers stay in floats."""
    pipe = text.stable_diffusion()
    pipe.unet = text.unet(cross_attention_dim=8, block_out_channels=(32, 32))
    return pipe


TEXT = text.PIPELINES | newer.LARGEST
DIFFUSION = {
    "DiT": (small.dit_pipeline, None, "adversarial.loss=frechet"),
    "Stable Diffusion": TEXT["Stable Diffusion"],
    "SDXL": (*TEXT["SDXL"], LORA, RECOMPUTE, "adversarial.loss=perceptual"),
    "dmd": (*TEXT["SDXL"], LORA, RECOMPUTE, "adversarial.loss=dmd", "student.keep_guidance=false"),
    "8 bits": (wide_stable_diffusion, {}, INT8, LORA),
    **{name: (*TEXT[name], LORA) for name in ("SD3", "Flux", "Qwen-Image", "Z-Image", "FLUX.2 klein")},
}
COUNTS = (
    "generate={count: 16, steps: 12}",
    "distill={steps: 2, batch_size: 2, lr: 1e-5}",
    "student.schedule=2",
    "adversarial={steps: 2, batch_size: 2, norm_group: 2, start_step: 0, validation_samples: 8}",
    "evaluate={samples: 8, features: classifier, clip: null}",
)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)])
def check(request, tmp_path, untracked, perceptual, monkeypatch, caplog, recwarn):
    """Runs a config there. Its student must draw there what it draws on the CPU, and no path may fall back."""
    device = torch.device(request.param)
    monkeypatch.setattr(self_checks, "failures", {})

    def run(config, overrides, items):
        if INT8 in overrides and why_not_8_bits(device):
            pytest.skip(why_not_8_bits(device))
        shared = f"compute={{device: {device}, precision: auto}}", perceptual[1], "adversarial.classifier_steps=2"
        job = Job.open(config, str(tmp_path / "work"), [*shared, *overrides])
        assert "adversarial" in run_stage("evaluate", job, with_inputs=True).summary
        export = xyzflow.export(run_stage("adversarial", job).path, tmp_path / "export")
        there, here = xyzflow.load(export, device, best_dtype(device)), xyzflow.load(export, "cpu", torch.float32)
        noise = text.seeded_noise(2, here.shape)
        expected = here.sample_latents(items, noise)
        for _ in range(3):  # the second call of a patch-wise student is captured, and the third replayed
            error = (there.sample_latents(items, noise).cpu() - expected).norm() / expected.norm()
            assert error < (0.2 if INT8 in overrides else 0.1)
        assert not self_checks.failures
        assert "runs in floats" not in caplog.text + "".join(str(warning.message) for warning in recwarn)

    return run


@pytest.mark.parametrize("name", PATCHWISE)
def test_patchwise(check, name):
    check("smoke", PATCHWISE[name], [0, 1])


@pytest.mark.parametrize("name", DIFFUSION)
def test_diffusion(check, tmp_path, name):
    build, options, *overrides = DIFFUSION[name]
    for number in range(8):
        path = Path(tmp_path, "images", str(number % 2), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24, 24), (30 * number, 90, 200)).save(path)
        path.with_suffix(".txt").write_text("blue " * (1 + number % 3))
    overrides.append(f"data.source={tmp_path}/images")
    if options is None:
        build(classes=2).save_pretrained(tmp_path / "teacher")
        check("{}", [f"teacher.source={tmp_path}/teacher", *COUNTS, *overrides], [0, 1])
    else:
        teacher = *runs.text_teacher(tmp_path, build()), f"teacher.options={json.dumps(options)}"
        check("{}", [*teacher, *COUNTS, *overrides], ["a red cat", "sea"])
