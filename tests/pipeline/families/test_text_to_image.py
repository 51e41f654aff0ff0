"""Text-to-image pipelines, through the stages and out to plain diffusers."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from diffusers import UniPCMultistepScheduler
from PIL import Image
from safetensors.torch import load_file
from torchmetrics.functional.multimodal import clip_score

import xyzflow
from xyzflow.models.diffusion.text.embeddings import PROBES
from xyzflow.models.diffusion.text.encoders import TextEncoders
from xyzflow.models.errors import ModelError
from xyzflow.models.noise import starting_noise
from xyzflow.pipeline.commands.export import export
from xyzflow.pipeline.commands.sample import sample
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.families.defaults import load_config
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.ranks import Ranks
from xyzflow.pipeline.reporting.overview import Overview
from xyzflow.pipeline.reporting.results import Results
from xyzflow.pipeline.reporting.tracker import Tracker
from xyzflow.pipeline.runner import check, run_stage, standings
from xyzflow.pipeline.training.losses.hinge import HingeLoss
from xyzflow.pipeline.training.trainer import Trainer
from xyzflow.pipeline.work import Work
from xyzflow.storage.folder import Folder
from xyzflow.storage.trajectories import TrajectoryStore
from xyzflow.storage.verify import verify

from ...models import text_pipelines as text
from ...models.small_models import edit_json

SETTINGS = """
student: {schedule: [2]}
generate: {count: 16, steps: 3}
distill: {steps: 4, batch_size: 14, lr: 3e-4, warmup_steps: 0, checkpoint_every: 2, validate_every: 2}
adversarial: {loss: hinge, steps: 2, batch_size: 4, norm_group: 2, start_step: 1, validation_samples: 8}
evaluate: {samples: 8, features: classifier, clip: null, models: [teacher, unipc, regression]}
compute: {precision: float32}
"""
LAST = "checkpoints/step-000000004"
SD, LONG = "Stable Diffusion", "a very long prompt that the encoder cuts short"
LINES = [*(f"{colour} {thing}" for colour in ("red", "blue", "old") for thing in ("cat", "cup", "hat", "sea")), LONG]

PLAIN_DIFFUSERS = """
import json, sys
sys.modules["xyzflow"] = sys.modules["peft"] = None  # importing them now fails
import diffusers, torch
from safetensors.torch import save_file

images = {}
for folder, (prompts, options) in json.loads(sys.argv[1]).items():
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)
    calls, network = [], getattr(pipe, "unet", None) or pipe.transformer
    network.register_forward_hook(lambda *_: calls.append(1))
    options = {name: [it] * 2 if name == "negative_prompt" else it for name, it in options.items()}
    for _ in range(2):
        found = pipe(prompt=list(prompts), generator=torch.manual_seed(0), output_type="pt", **options).images
    images[f"{folder}|{type(pipe).__name__}|{len(calls) // 2}"] = found.contiguous()
save_file(images, sys.argv[2])
"""


@pytest.fixture(autouse=True)
def _untracked(untracked):
    pass


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    (root / "config.yaml").write_text(SETTINGS)
    (root / "prompts.txt").write_text("\n".join(LINES))
    (root / "images").mkdir()
    rows = [{"file_name": f"{number}.png", "text": line} for number, line in enumerate([*LINES, "green door"])]
    for number, row in enumerate(rows):
        Image.new("RGB", (16, 16), (18 * number, 90, 200)).save(root / "images" / row["file_name"])
    (root / "images/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


@pytest.fixture(scope="module")
def job(root):
    """Jobs of one kind of teacher share a work directory."""

    def open_job(name, *overrides, workdir=None):
        (build, options), folder = text.PIPELINES[name], root / str([*text.PIPELINES].index(name))
        if not folder.exists():
            build().save_pretrained(folder / "teacher")
            # As published pipelines say it. An export must still load in one precision.
            edit_json(folder / "teacher/text_encoder/config.json", dtype="float16")
        own = [f"teacher.source={folder / 'teacher'}", f"teacher.options={json.dumps(options)}"]
        own += [f"generate.prompts={root / 'prompts.txt'}"]
        return Job.open(str(root / "config.yaml"), str(workdir or folder / "work"), [*own, *overrides])

    return open_job


def made(job, stage="distill"):
    return Path(run_stage(stage, job, with_inputs=True).path)


def weights(job):
    return xyzflow.load(made(job) / LAST).network.state_dict()


@pytest.mark.parametrize("name", text.PIPELINES)
def test_a_stored_result_is_the_pipelines_own_for_its_prompt(job, name):
    (build, options), own, rows = text.PIPELINES[name], job(name), [0, 5, 15]
    states, labels = TrajectoryStore.open(Folder(made(own, "generate"))).read(np.array(rows))
    prompts, pipe = [own.family.conditioning.training.texts[label] for label in labels], build()
    noise = starting_noise("generate", 0, rows, states.shape[2:])
    packed = (lambda x: pipe._pack_latents(x, *x.shape)) if name == "Flux" else lambda x: x
    expected = text.called(pipe, prompts, options, num_inference_steps=3, latents=packed(noise), output_type="latent")
    assert len(set(prompts)) == 3
    torch.testing.assert_close(packed(torch.tensor(states[:, -1]).float()), expected, atol=0.02, rtol=2e-3)


def test_a_solver_row_is_chosen_by_its_error_in_pixels(job):
    (build, options), own = text.PIPELINES[SD], job(SD)
    made(own)
    found, trials, pipe = standings(own, "distill")["distill"], own.family.solvers, build()
    work = Work(found.artifact, found.inputs, Ranks(own.config.compute), Tracker())
    best = trials.best("unipc", work)
    states, labels = TrajectoryStore.open(Folder(made(own, "generate"))).read(np.arange(trials.count))
    prompts = [own.family.conditioning.training.texts[label] for label in labels]
    call = {"latents": torch.tensor(states[:, 0]).float(), "output_type": "pt"}
    teachers = text.called(pipe, prompts, options, num_inference_steps=3, **call)
    pipe.scheduler = UniPCMultistepScheduler(**trials.variants[best].settings(2))
    expected = 4 * (text.called(pipe, prompts, options, num_inference_steps=2, **call) - teachers).square().mean()
    errors = work.cache.tensors("solver", trials.settings("unipc", work.inputs), dict)
    torch.testing.assert_close(min(errors.values()), expected, rtol=0.05, atol=0)


@pytest.mark.slow
def test_an_export_is_the_users_pipeline_and_gives_our_images_in_two_calls_without_xyzflow(job, tmp_path):
    tuning = {"SDXL": ["student.lora_rank=2"], "Flux": ["student.lora_rank=2", "compute.recompute=true"]}
    expected, calls = {}, {}
    for number, (name, (build, options)) in enumerate(text.PIPELINES.items()):
        student = made(job(name, *tuning.get(name, []))) / LAST  # tuned, even if the start validated best
        export(student, out := tmp_path / str(number))
        model, calls[str(out)] = xyzflow.load(student), (text.PROMPTS, options)
        latents = model.sample_latents(text.PROMPTS, text.seeded_noise(2, model.grid.shape))
        expected[f"{out}|{type(build()).__name__}|2"] = model.decode(latents)
        assert torch.equal(xyzflow.load(out).sample("new words"), model.sample("new words"))
        teacher = build().components.get("unet") or build().transformer
        model.network.merge_lora()
        assert not all(map(torch.equal, model.network.denoiser.module.parameters(), teacher.parameters()))

    arguments = [sys.executable, "-c", PLAIN_DIFFUSERS, json.dumps(calls), tmp_path / "images"]
    subprocess.run(arguments, check=True, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path)})
    found = load_file(tmp_path / "images")
    for key, images in expected.items():
        assert ((images > 0) & (images < 255)).float().mean() > 0.2  # clipped images would agree too easily
        assert (255 * found[key] - images).abs().max() < 0.6


def test_each_prompt_is_encoded_once_and_no_encoder_is_in_memory_while_training(job, root, tmp_path, monkeypatch):
    counts, encode, run, loaded = Counter(), TextEncoders.encode, Trainer.run, []
    monkeypatch.setattr(TextEncoders, "encode", lambda it, texts, *a: counts.update(texts) or encode(it, texts, *a))

    def training(trainer, finish):
        run(trainer, finish)
        loaded.append("_encoders" in vars(trainer.objective.model.condition.encoders))

    monkeypatch.setattr(Trainer, "run", training)
    own = job(SD, workdir=tmp_path)
    summary = run_stage("generate", own, with_inputs=True).summary
    made(own, "evaluate")
    made(job(SD, "distill.lr=1e-4", "generate.guidance=3", workdir=tmp_path))
    assert counts == dict.fromkeys(LINES, 1) and not set(PROBES) & set(counts) and loaded == [False, False]
    assert "cuts 1 of 12 prompts short at 24 tokens, such as 'a very long" in summary


def test_a_run_goes_on_exactly_after_its_embeddings_are_damaged(job, tmp_path):
    made(job(SD, "distill.steps=2", workdir=tmp_path))
    (shard,) = tmp_path.glob("features/*/states/c.*")
    shard.write_bytes(shard.read_bytes()[:-9] + bytes(9))
    assert len(verify(tmp_path, repair=True)) == 1
    resumed, unbroken = weights(job(SD, workdir=tmp_path)), weights(job(SD))
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)


def test_prompts_encoders_and_guidance_are_in_the_key_but_a_files_form_and_the_evaluations_prompts_not(job, tmp_path):
    def key(*overrides):
        made(own := job(SD, *overrides), "teacher")
        return standings(own, "generate")["generate"].artifact.key

    (tmp_path / "same.CSV").write_text(
        "\ufeffid;Caption\r\n" + "".join(f"1;{line} \r\n\r\n" for line in LINES[::-1] * 2)
    )
    (tmp_path / "more.txt").write_text("\n".join([*LINES, "one more"]))
    other = shutil.copytree(job(SD).config.teacher.source, tmp_path / "other")
    assert key() == key(f"generate.prompts={tmp_path}/same.CSV") == key(f"evaluate.prompts={tmp_path}/more.txt")
    assert key() == key(f"teacher.source={other}", "generate.guidance=7.5")
    text.clip().save_pretrained(other / "text_encoder")
    changes = [f"generate.prompts={tmp_path}/more.txt", "generate.guidance=3", f"teacher.source={other}"]
    assert len({key(), *map(key, changes)}) == 4


def test_the_evaluation_shows_unseen_prompts_as_text_with_baselines_and_torchmetrics_clip_score(job, tmp_path):
    odd = "<b>$x^$ [a](http://b) 猫"
    (tmp_path / "asked.txt").write_text(f"{odd}\nRED CAT\nblue hat\nnew words\nmore")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=text.clip_config(), vision_config=vision, projection_dim=4)
    clip, images = transformers.CLIPModel(config).eval(), transformers.CLIPImageProcessorPil(size=8, crop_size=8)
    clip.text_projection.weight.data.abs_(), clip.visual_projection.weight.data.abs_()
    clip.text_model.final_layer_norm.bias.data += 1  # so that the score is above its floor of 0
    clip.vision_model.post_layernorm.bias.data += 1
    for part in clip, (processor := transformers.CLIPProcessor(images, text.clip_tokenizer())):
        part.save_pretrained(tmp_path / "clip")
    own = job(SD, f"evaluate.prompts={tmp_path}/asked.txt", f"evaluate.clip={tmp_path}/clip")
    folder = made(own, "evaluate")
    results = Results.from_json(json.loads((folder / "results.json").read_text()))
    prompts = ([odd, "new words", "more"] * 3)[:8]
    assert results.prompts == prompts[:3] and "Another 2 in evaluate.prompts are left out" in " ".join(results.notes)
    page = "\n".join(Overview.of_evaluation(results, Folder(folder)).markdown(str))
    assert "2. new words" in page and "<b>" not in page and "](" not in page and (folder / "samples.png").exists()

    noise = starting_noise("evaluate", 0, range(8), (4, 8, 8))
    models = (xyzflow.load(made(own, stage)) for stage in ("teacher", "distill"))
    taught, ours = (model.decode(model.sample_latents(prompts, noise)) for model in models)
    metrics = {row.name: row.metrics for row in results.rows}
    assert [row["passes"] for row in metrics.values()] == [6, 4, 4] and "teacher_error" in metrics["unipc"]
    error = 1000 * float((ours / 127.5 - taught / 127.5).square().mean())
    assert metrics["regression"]["teacher_error"] == pytest.approx(error, rel=0.02)
    embedder = SimpleNamespace(  # torchmetrics expects the embeddings, which transformers 5 wraps
        config=config,
        to=lambda _: embedder,
        get_image_features=lambda pixels: clip.get_image_features(pixels).pooler_output,
        get_text_features=lambda tokens, mask: clip.get_text_features(tokens, mask).pooler_output,
    )
    score = clip_score(ours, prompts, lambda: (embedder, partial(processor, truncation=True))).item()
    assert score > 1 and metrics["regression"]["clip_score"] == pytest.approx(score, abs=0.05)


@pytest.mark.parametrize("name", [SD, pytest.param("Flux", marks=pytest.mark.slow)])
def test_fine_tuning_pairs_each_image_with_its_caption_and_never_sees_a_held_out_one(job, root, name, monkeypatch):
    own, seen, judge = job(name, f"data.source={root / 'images'}", "adversarial.batch_size=14"), {}, HingeLoss.__call__

    def judged(loss, fake, real, labels, share):
        table = loss.setup.student.condition.table
        seen.update({table.prompt(label): state for label, state in zip(labels.tolist(), real, strict=True)})
        return judge(loss, fake, real, labels, share)

    monkeypatch.setattr(HingeLoss, "__call__", judged)
    model, (held_out,) = xyzflow.load(made(own, "adversarial")), own.family.conditioning.evaluation.texts
    assert set(seen) == {*LINES, "green door", ""} - {held_out}
    door = torch.tensor([18 * 13, 90, 200]).view(1, 3, 1, 1).expand(1, *model.image_shape) / 127.5 - 1
    torch.testing.assert_close(seen["green door"], model.autoencoder.encode(door)[0], atol=0.01, rtol=2e-3)


def test_captions_alone_serve_as_prompts_for_the_perceptual_loss(job, root, perceptual):
    settings = [*perceptual, "adversarial.muon_lr=null", "adversarial.classifier_steps=2", "distill.steps=0"]
    own = job(SD, "generate.prompts=null", f"data.source={root / 'images'}", *settings)
    assert xyzflow.load(made(own, "adversarial")).sample("a cow").shape == (1, 3, 16, 16)
    prompts = own.family.conditioning
    assert {*prompts.training.texts, *prompts.evaluation.texts} == {
        *LINES,
        "green door",
    }


def test_a_student_takes_prompts_on_the_command_line_and_in_mlflow_and_refuses_labels(job, tmp_path):
    import mlflow

    model, prompts = xyzflow.load(student := made(job(SD))), ["a cat, asleep", "../dog"]
    sample(model, f"{tmp_path}/out/", None, 3, 2, None, None, prompts)
    files = sorted((tmp_path / "out").iterdir())
    assert [file.name for file in files[:2]] == ["000000-a_cat_asleep.png", "000001-_dog.png"] and len(files) == 4
    assert np.array_equal(np.array(Image.open(files[1])), model.sample(prompts, 3)[1].permute(1, 2, 0))
    for name in "grid.png", "steps.gif":
        sample(model, str(tmp_path / name), None, 0, 1, None, None, prompts)
    with pytest.raises(ModelError, match="--prompt"):
        sample(model, str(tmp_path / "grid.png"), "0", 0, 1, None, None)
    with pytest.raises(ModelError, match="takes prompts"):
        export(student, tmp_path / "graph", "onnx")
    export(student, tmp_path / "served", "mlflow")
    served = mlflow.pyfunc.load_model(str(tmp_path / "served")).predict(prompts, params={"seed": 3})
    assert np.array_equal(served, model.sample(prompts, 3))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("generate.prompts=null", "needs prompts"),
        ("generate.prompts={root}/empty.txt", "holds no prompts"),
        ("evaluate.prompts={root}/images/metadata.jsonl --evaluate.prompt_column=alt", "no column alt"),
        ("data.source=digits", "needs captions"),
    ],
)
def test_prompts_that_cannot_serve_are_refused_without_any_weights(job, root, tmp_path, override, cause):
    (root / "empty.txt").write_text("\ufeff\r\n  \n")
    bare = shutil.copytree(
        job(SD).config.teacher.source, tmp_path / "t", ignore=shutil.ignore_patterns("*.safetensors")
    )
    with pytest.raises(PipelineError, match=cause):
        check(job(SD, f"teacher.source={bare}", *override.format(root=root).split(" --")))


def test_settings_that_do_not_suit_the_teacher_are_refused_and_its_defaults_are_its_pipelines(job, root):
    with pytest.raises(PipelineError, match="own network reads prompts"):
        check(job(SD, "student.size=B", "student.schedule=2,2,2,2"))
    with pytest.raises(PipelineError, match="Every prompt"):
        (root / "seen.txt").write_text("red cat")
        check(job(SD, f"evaluate.prompts={root}/seen.txt"))
    with pytest.raises(PipelineError, match=r"generate\.prompts is for a text-to-image"):
        check(Job.open("smoke", str(root / "none"), [f"generate.prompts={root}/prompts.txt"]))
    generate = load_config("imagenet-dit", [f"teacher.source={job('Flux').config.teacher.source}"]).generate
    assert (generate.steps, generate.guidance) == (28, (3.5,))


@pytest.mark.slow
def test_two_processes_share_the_encoding_and_reach_the_weights_of_one(job, root, tmp_path):
    from xyzflow.flows.launch import launch

    settings = "student.lora_rank=2", f"data.source={root / 'images'}", "evaluate.models=unipc,adversarial"
    two = job("SD3", "compute.processes=2", *settings, workdir=tmp_path)
    for stage in "prepare", "teacher":
        made(two, stage)
    for stage in "generate", "distill", "adversarial", "evaluate":
        launch(stage, two)
    ours, theirs = (weights(it) for it in (two, job("SD3", *settings)))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
