"""Steps that read the network's features, and a student in 8 bits, wherever a student runs."""

import json
import logging
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

import xyzflow
from xyzflow.models.diffusion import last_layer
from xyzflow.models.portable import rounded_layers
from xyzflow.pipeline.commands.export import export
from xyzflow.pipeline.families import step_search
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage

from ...models import small_models as small
from ...models import text_pipelines as text
from ...models.teacher_kinds import KINDS, Kind

SETTINGS = """
student: {schedule: [2]}
generate: {count: 96, steps: 5, batch_size: 96, shard_size: 96}
distill: {steps: 0}
compute: {precision: float32}
"""
needs_8_bits = pytest.mark.skipif(
    bool(rounded_layers.why_not_8_bits(torch.device("cpu"))), reason="no 8-bit instructions"
)


@pytest.fixture(autouse=True)
def _local(untracked, tmp_path, monkeypatch):
    monkeypatch.setattr(step_search, "LEAST_WORK", 0)
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text(SETTINGS)


def distilled(teacher, *overrides):
    own = ["teacher.source=teacher"]
    if isinstance(teacher, Kind):
        own += [f"teacher.options={json.dumps(teacher.options)}", f"generate.guidance={teacher.guidance}"]
    else:
        Path("prompts.txt").write_text("\n".join(f"{a} {b}" for a in ("red", "old") for b in ("cat", "cup", "sea")))
        own += ["generate.prompts=prompts.txt", "generate.guidance=5", "teacher.options={height: 16, width: 16}"]
    if not Path("teacher").exists():
        (teacher.save if isinstance(teacher, Kind) else teacher.save_pretrained)(Path("teacher"))
    return Path(run_stage("distill", Job.open("config.yaml", "work", [*own, *overrides]), with_inputs=True).path)


def held_out_error(folder):
    return json.loads((folder / "manifest.json").read_text())["info"]["figures"]["rollout_error"]


def exported(folder):
    export(folder, out := Path(f"export of {folder.name}"))
    pipe = diffusers.DiffusionPipeline.from_pretrained(out, trust_remote_code=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def latents(pipe, **arguments):
    return pipe(text.PROMPTS, generator=torch.Generator().manual_seed(0), output_type="latent", **arguments).images


def wide_unet():
    scheduler = diffusers.DDIMScheduler(clip_sample=False, beta_end=0.004)
    return Kind(small.unet(block_out_channels=(32, 32)), scheduler)


@pytest.mark.parametrize(
    "build", [KINDS["noise, not square"], KINDS["flow DiT"], text.stable_diffusion, text.flux], ids=range(4)
)
def test_features_bring_the_fit_nearer_to_the_teacher_on_unseen_noise(build):
    with_them, without = distilled(build()), distilled(build(), "student.features=false")
    assert held_out_error(with_them) < 0.97 * held_out_error(without)


@pytest.mark.parametrize("build", [text.stable_diffusion, pytest.param(text.flux, marks=pytest.mark.slow)])
def test_a_wide_last_layer_is_read_through_its_principal_components_in_an_export_too(build, monkeypatch):
    monkeypatch.setattr(last_layer, "WIDTH", 3)
    folder = distilled(build())
    model = xyzflow.load(folder)
    assert model.network.learned.reader.projection.shape[1] == 3
    expected = model.autoencoder.decode(model.sample_latents(text.PROMPTS, text.seeded_noise(2, model.grid.shape)))
    found = exported(folder)(text.PROMPTS, generator=torch.Generator().manual_seed(0), output_type="pt").images
    torch.testing.assert_close(found, (expected / 2 + 0.5).clamp(0, 1), atol=2e-4, rtol=0)


def test_an_export_follows_its_teacher_to_another_guidance():
    pipe, teacher = exported(distilled(text.stable_diffusion())), text.stable_diffusion()
    wanted = latents(teacher, guidance_scale=7, num_inference_steps=5, height=16, width=16)
    there, as_fitted = ((latents(pipe, guidance_scale=scale) - wanted).square().mean() for scale in (7, 5))
    assert there < 0.8 * as_fitted


def test_a_compiled_network_and_a_loop_of_ones_own_give_the_pipelines_images():
    pipe = exported(distilled(text.stable_diffusion()))
    expected = latents(pipe)

    embeddings = torch.cat(pipe.encode_prompt(text.PROMPTS, "cpu", 1, True)[::-1])
    x = text.seeded_noise(2, expected.shape[1:])
    pipe.scheduler.set_timesteps(50)
    for t in pipe.scheduler.timesteps:
        plain, prompted = pipe.unet(torch.cat([x, x]), t, embeddings).sample.chunk(2)
        x = pipe.scheduler.step(plain + 5 * (prompted - plain), t, x).prev_sample
    torch.testing.assert_close(x, expected, atol=1e-4, rtol=1e-4)

    pipe.unet = torch.compile(pipe.unet, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(latents(pipe), expected, atol=1e-4, rtol=1e-4)


def test_steps_that_saw_no_network_say_so():
    scheduler = exported(distilled(text.stable_diffusion())).scheduler
    alone = type(scheduler).from_config(scheduler.config)
    alone.set_timesteps(2)
    with pytest.raises(ValueError, match="Put this scheduler into the pipeline"):
        alone.step(torch.zeros(1, 4, 8, 8), alone.timesteps[0], torch.zeros(1, 4, 8, 8))


@needs_8_bits
@pytest.mark.parametrize("tuning", ["distill.steps=0", "distill={steps: 2, batch_size: 2}"])
def test_a_student_in_8_bits_runs_so_when_loaded_and_exported_and_stays_near_its_teacher(tuning):
    floats, folder = distilled(wide_unet(), tuning), distilled(wide_unet(), tuning, "student.precision=int8")
    assert held_out_error(folder) < held_out_error(floats) + (3 / 127.5) ** 2
    model, pipe = xyzflow.load(folder, dtype=torch.float32), exported(folder)
    noise = text.seeded_noise(2, model.grid.shape)
    with torch.profiler.profile() as loaded:
        ours = model.decode(model.sample_latents([0, 0], noise))
    with torch.profiler.profile() as piped:
        theirs = pipe(batch_size=2, generator=torch.Generator().manual_seed(0), output_type="np").images
    for profile in loaded, piped:
        calls = {event.key: event.count for event in profile.key_averages()}
        assert calls["onednn::qconv_pointwise"] > calls["aten::conv2d"]
    assert np.abs(255 * theirs.transpose(0, 3, 1, 2) - ours.numpy()).mean() < 2


@needs_8_bits
def test_without_8_bit_instructions_it_runs_in_floats_and_says_so(monkeypatch, caplog):
    folder = distilled(wide_unet(), "student.precision=int8")
    expected = xyzflow.load(folder).sample([0, 0]).float()
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    with caplog.at_level(logging.WARNING), torch.profiler.profile() as profile:
        found = xyzflow.load(folder).sample([0, 0]).float()
    assert "runs in floats, since this processor has no 8-bit" in caplog.text
    assert not [event for event in profile.key_averages() if "qconv" in event.key]
    assert (found - expected).abs().mean() < 4
    with pytest.warns(UserWarning, match="runs in floats"):
        exported(folder)(batch_size=1)


def test_layers_that_8_bits_would_slow_stay_in_floats(monkeypatch):
    monkeypatch.setattr(step_search, "LEAST_WORK", 8 * 8 * 32 * 32 * 9)
    ranges = xyzflow.load(distilled(wide_unet(), "student.precision=int8")).network.learned.ranges
    assert "down_blocks.0.resnets.0.conv1" in ranges and "mid_block.resnets.0.conv1" not in ranges
