"""The solver that a student is timed against gives diffusers' own images, and has none of XYZFlow's speed-ups."""

from dataclasses import replace

import diffusers
import pytest
import torch

from xyzflow.models.diffusion.plain_diffusers import plain_sampler
from xyzflow.models.diffusion.solver_choice import Variant, baseline_variants, own_variant
from xyzflow.models.files.weights import Placement
from xyzflow.models.formats.opening import open_teacher
from xyzflow.models.portable.cpu_layers import ChannelsLastGroupNorm

from .. import newer_families
from .. import text_pipelines as text
from ..teacher_kinds import KINDS

CPU = torch.device("cpu")
PIPELINES = text.PIPELINES | newer_families.PIPELINES | newer_families.LARGEST


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_a_model_without_prompts_runs_the_tutorials_loop_in_the_default_layout(name, tmp_path):
    kind = KINDS[name]()
    stored = open_teacher(kind.save(tmp_path), kind.options, None)
    variants = baseline_variants(stored.solver, kind.autoencoder is None)
    solver = next(it for variant, it in variants.items() if variant.solver == "singlestep DPM-Solver++")
    model, layouts = replace(stored.model(), solver=solver), []
    sampler = plain_sampler(model, 3, kind.guidance, CPU, torch.float32)
    convolution = next(layer for layer in model.denoiser.modules() if isinstance(layer, torch.nn.Conv2d))
    convolution.register_forward_hook(lambda _layer, _inputs, output: layouts.append(output.is_contiguous()))

    noise = torch.randn(2, *model.shape)
    expected = kind.latents(noise, 3, diffusers.DPMSolverSinglestepScheduler.from_config(solver.config))
    expected = model.autoencoder.decode(expected) if model.autoencoder else expected
    torch.testing.assert_close(sampler(kind.labels, noise), expected, atol=1e-3, rtol=1e-3)
    assert layouts == [True] * 3


@pytest.mark.parametrize("name", PIPELINES)
@torch.no_grad()
def test_a_text_pipeline_runs_its_own_call_under_its_own_scheduler_and_another(name, tmp_path):
    build, options = PIPELINES[name]
    pipe, prompts = build(), ["red cat", "old hat"]
    pipe.save_pretrained(tmp_path)
    stored = open_teacher(str(tmp_path), options, None)
    model, variants = stored.model(), baseline_variants(stored.solver, False)
    conditions, noise = model.condition.of_items(prompts), text.seeded_noise(2, model.shape)

    own = plain_sampler(replace(model, solver=variants[own_variant(stored.solver)]), 3, 2.0, CPU, torch.float32)
    call = {"num_inference_steps": 3, stored.spec.guidance_name: 2.0, "output_type": "pt"}
    expected = text.called(pipe, list(prompts), options, **call)
    torch.testing.assert_close(own(conditions, noise), 2 * expected - 1, atol=2e-3, rtol=0)

    solver = variants.get(Variant("UniPC", "shift 2")) or variants[Variant("UniPC", "trailing spacing")]
    model = replace(model, solver=solver)
    scored = model.autoencoder.decode(model.sampler(3, 2.0)(conditions, noise)).clamp(-1, 1)
    other = plain_sampler(model, 3, 2.0, CPU, torch.float32)
    for _ in range(2):
        torch.testing.assert_close(other(conditions, noise), scored, atol=2e-3, rtol=0)
    assert plain_sampler(model, 3, 2.0, CPU, torch.bfloat16)(conditions, noise).isfinite().all()


def test_only_our_own_sampler_has_the_faster_norms(tmp_path):
    build, options = PIPELINES["Stable Diffusion"]
    build().save_pretrained(tmp_path)
    stored = open_teacher(str(tmp_path), options, None)
    ours, plain = (stored.model(placement=Placement(CPU, torch.bfloat16)) for _ in range(2))
    ours.to(CPU, torch.bfloat16)
    plain_sampler(plain, 3, 2.0, CPU, torch.bfloat16)
    for model, kind in (ours, ChannelsLastGroupNorm), (plain, torch.nn.GroupNorm):
        for part in model.denoiser, model.autoencoder.module:
            assert {type(layer) for layer in part.modules() if isinstance(layer, torch.nn.GroupNorm)} == {kind}
