"""An export, called as serving code calls a pipeline, gives the right images or says why not."""

import copy
import inspect
import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import diffusers
import pytest
import torch
from peft import PeftModel

import xyzflow
from xyzflow.pipeline.commands.export import export
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import check, run_stage

from ...models import text_pipelines as text
from ...models.teacher_kinds import KINDS

SETTINGS = """
student: {schedule: [2], lora_rank: 2}
generate: {count: 16, steps: 4, guidance: 5}
distill: {steps: 2, batch_size: 4, lr: 3e-3, warmup_steps: 0, ema: 0}
adversarial: {loss: hinge}
compute: {precision: float32}
"""
SIZE = {"height": 24, "width": 16}
FAMILIES = {
    "Stable Diffusion": (text.stable_diffusion, SIZE | {"negative_prompt": "blurry"}),
    "SDXL": (text.sdxl, SIZE | {"negative_prompt": "blurry", "guidance_rescale": 0.5}),
    "SD3": (lambda: text.sd3(16), SIZE | {"negative_prompt": "blurry", "max_sequence_length": 12}),
    "Flux": (text.flux, SIZE | {"max_sequence_length": 12}),
}
TWO_PASSES = [name for name in FAMILIES if name != "Flux"]
ONE_PASS = "student.keep_guidance=false"


class Students:
    def __init__(self, root):
        self.root = root
        (root / "config.yaml").write_text(SETTINGS)
        (root / "prompts.txt").write_text("\n".join(f"{a} {b}" for a in ("red", "old") for b in ("cat", "cup", "sea")))

    def job(self, name, *overrides):
        build, options = FAMILIES[name]
        folder = self.root / name
        if not folder.exists():
            build().save_pretrained(folder / "teacher")
        own = [f"teacher.source={folder}/teacher", f"teacher.options={json.dumps(options)}"]
        own.append(f"generate.prompts={self.root}/prompts.txt")
        return Job.open(str(self.root / "config.yaml"), str(folder / "work"), [*own, *overrides])

    @cache  # noqa: B019
    def tuned(self, name, *overrides):
        """The last checkpoint, which is tuned even if the start validated best."""
        return Path(
            run_stage("distill", self.job(name, *overrides), with_inputs=True).path, "checkpoints/step-000000002"
        )

    @cache  # noqa: B019
    def exported(self, name, *overrides):
        out = self.root / name / f"export {abs(hash(overrides))}"
        export(self.tuned(name, *overrides), out)
        return out

    def pipe(self, name, *overrides, kind=diffusers.DiffusionPipeline):
        return kind.from_pretrained(self.exported(name, *overrides), trust_remote_code=True)

    def images(self, name, *overrides):
        model = xyzflow.load(self.tuned(name, *overrides))
        latents = model.sample_latents(text.PROMPTS, text.seeded_noise(2, model.grid.shape))
        return (model.autoencoder.decode(latents) / 2 + 0.5).clamp(0, 1)


@pytest.fixture(scope="module")
def students(tmp_path_factory):
    return Students(tmp_path_factory.mktemp("exports"))


pytestmark = pytest.mark.usefixtures("untracked")


def images(pipe, prompts=text.PROMPTS, **arguments):
    pipe.set_progress_bar_config(disable=True)
    return pipe(prompts, generator=torch.Generator().manual_seed(0), output_type="pt", **arguments).images


def assert_same(found, expected):
    assert ((expected > 0) & (expected < 1)).float().mean() > 0.2  # clipped images would agree too easily
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def spelt_out(name):
    options = FAMILIES[name][1] | {"guidance_scale": 5}
    return {key: [value] * 2 if key == "negative_prompt" else value for key, value in options.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_its_defaults_are_those_that_it_was_distilled_with_however_it_is_built(students, name, tmp_path):
    expected, original = students.images(name), FAMILIES[name][0]()
    pipe = students.pipe(name)
    assert_same(images(pipe), expected)
    assert_same(images(pipe, num_inference_steps=30, **spelt_out(name)), expected)
    assert_same(images(pipe, negative_prompt=None, guidance_scale=None), expected)
    assert images(pipe, "a red chair", num_images_per_prompt=2).shape == expected.shape
    assert inspect.signature(pipe.__call__) == inspect.signature(original.__call__)
    assert isinstance(pipe, type(original))

    pipe.save_pretrained(tmp_path)
    rebuilt = [
        students.pipe(name, kind=type(original)),
        students.pipe(name, kind=diffusers.AutoPipelineForText2Image),
        diffusers.DiffusionPipeline.from_pretrained(tmp_path, trust_remote_code=True),
        type(original).from_pipe(pipe),
        type(original)(**pipe.components),
        copy.deepcopy(pipe),
    ]
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
    for other in [*rebuilt, pipe]:
        assert_same(images(other), expected)
    assert images(original, num_inference_steps=1).shape[-2:] != (24, 16), "other pipelines keep their own defaults"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_guidance_far_from_the_fitted_one_is_used_with_a_warning(students, name):
    pipe = students.pipe(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        near = images(pipe, guidance_scale=6)
    assert not [warning for warning in caught if "distilled" in str(warning.message)]
    with pytest.warns(UserWarning, match="distilled at guidance_scale=5"):
        assert not torch.equal(images(pipe, guidance_scale=12), near)


@pytest.mark.parametrize("name", TWO_PASSES)
def test_guidance_that_is_built_in_is_never_applied_again(students, name):
    pipe, expected, batches = students.pipe(name, ONE_PASS), students.images(name, ONE_PASS), []
    network = pipe.components.get("unet") or pipe.transformer
    network.register_forward_hook(lambda _module, _inputs, output: batches.append(len(output[0])))
    for arguments in {}, {"guidance_scale": 1}, spelt_out(name):
        assert_same(images(pipe, **arguments), expected)
    assert set(batches) == {2}
    with pytest.raises(ValueError, match=r"guidance 5 built in.*Leave guidance_scale out"):
        images(pipe, guidance_scale=7.5)
    with pytest.raises(ValueError, match=r"'blurry' built in.*Leave negative_prompt out"):
        images(pipe, negative_prompt=["dull", "dull"])


def test_a_student_of_one_pass_ignores_nothing_of_the_second_in_silence(students):
    pipe = students.pipe("SDXL", ONE_PASS)
    with pytest.raises(ValueError, match=r"guidance_rescale=0.5. Leave guidance_rescale out"):
        images(pipe, guidance_rescale=0.7)
    _, negative, _, pooled = pipe.encode_prompt(["dull"] * 2, negative_prompt=["dull"] * 2)
    with pytest.warns(UserWarning, match="negative_prompt_embeds has no effect"):
        images(pipe, negative_prompt_embeds=negative, negative_pooled_prompt_embeds=pooled)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_scheduler_from_its_config_is_the_teachers_solver(students, name):
    pipe, original = students.pipe(name, "distill.lr=1e-30"), FAMILIES[name][0]()
    kind = diffusers.DPMSolverMultistepScheduler if "unet" in pipe.components else type(original.scheduler)
    stock = type(original).from_pretrained(students.root / name / "teacher")
    for each in pipe, stock:
        each.scheduler = kind.from_config(each.scheduler.config)
    with pytest.warns(UserWarning, match="remove the line that sets the scheduler"):
        assert_same(images(pipe, num_inference_steps=5), images(stock, num_inference_steps=5, **spelt_out(name)))


@pytest.mark.parametrize("name", FAMILIES)
def test_threads_can_call_one_pipeline_at_once(students, name):
    pipe, expected = students.pipe(name), students.images(name)
    lock, encode = threading.Lock(), pipe.encode_prompt

    def encode_in_turn(*arguments, **options):
        """A tokenizer of transformers keeps its padding as state, so even a stock pipeline's threads take turns."""
        with lock:
            return encode(*arguments, **options)

    pipe.encode_prompt = encode_in_turn
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda _: images(pipe), range(12)):
            assert_same(found, expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_its_lora_turns_the_teacher_into_the_export_and_is_never_added_twice(students, name):
    out, pipe, expected = students.exported(name), students.pipe(name), students.images(name)
    by_diffusers, by_peft = FAMILIES[name][0](), FAMILIES[name][0]()
    by_diffusers.scheduler = by_peft.scheduler = pipe.scheduler
    assert (images(by_diffusers) - expected).abs().max() > 3e-3, "the LoRA must matter"
    by_diffusers.load_lora_weights(out / "lora")
    PeftModel.from_pretrained(by_peft.components.get("unet") or by_peft.transformer, out / "lora").merge_and_unload()
    with pytest.warns(UserWarning, match="hold that LoRA already"):
        pipe.load_lora_weights(out / "lora")
    for each in by_diffusers, by_peft, pipe:
        assert_same(images(each), expected)


@pytest.mark.slow
def test_a_lora_that_began_from_another_is_still_an_adapter_of_the_teacher(students):
    name = "Stable Diffusion"
    start = f"student.init_from={students.tuned(name)}"
    with pytest.raises(PipelineError, match=r"Set student\.lora_rank=2 or more"):
        check(students.job(name, start, "student.lora_rank=1"))
    second = start, "student.lora_rank=3"
    teacher = text.stable_diffusion()
    teacher.scheduler = students.pipe(name, *second).scheduler
    teacher.load_lora_weights(students.exported(name, *second) / "lora")
    assert_same(images(teacher), students.images(name, *second))
    assert_same(students.images(name, *second, "distill.lr=1e-30"), students.images(name))

    merged = f"student.init_from={students.exported(name)}"
    assert not (students.exported(name, merged) / "lora").exists(), "that would be no adapter of the teacher"


@pytest.mark.parametrize("name", ["flow DiT", "v, Euler, null class"])
def test_a_model_with_classes_keeps_its_guidance_and_its_teachers_solver_too(students, name, tmp_path):
    kind = KINDS[name]()
    own = [f"teacher.source={kind.save(tmp_path / 'teacher')}", f"teacher.options={json.dumps(kind.options)}"]
    own += [f"generate.guidance={kind.guidance}", "distill.steps=0"]
    student = run_stage("distill", Job.open(str(students.root / "config.yaml"), str(tmp_path), own), with_inputs=True)
    export(student.path, tmp_path / "out")
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", trust_remote_code=True)
    with pytest.warns(UserWarning, match=f"distilled at guidance_scale={kind.guidance:g}"):
        images(pipe, kind.labels, guidance_scale=9)
    pipe.scheduler = type(kind.scheduler).from_config(pipe.scheduler.config)
    expected = kind.latents(text.seeded_noise(2, xyzflow.load(student.path).grid.shape), 3)
    assert_same(images(pipe, kind.labels, num_inference_steps=3), (expected / 2 + 0.5).clamp(0, 1))
