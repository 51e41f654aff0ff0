"""A small decoder, trained here, and 8 bits, for students of both families."""

import json
import shutil
import textwrap
from pathlib import Path
from unittest.mock import patch

import diffusers
import mlflow.pyfunc
import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate, mse_loss

import xyzflow
from xyzflow.models.autoencoder import Autoencoder, to_uint8
from xyzflow.models.errors import ModelError
from xyzflow.models.fast.hardware import best_dtype
from xyzflow.models.noise import starting_noise
from xyzflow.models.portable.rounded_layers import why_not_8_bits
from xyzflow.pipeline.commands.export import export
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.reporting.results import Results
from xyzflow.pipeline.runner import check, run_stage
from xyzflow.storage.verify import verify

from ...models import small_models as small
from ...models import text_pipelines as text
from .. import small_runs as runs

EVALUATION = "evaluate={samples: 8, features: classifier, clip: null, save_samples: true}"
SHIFT, SCALE = 0.1, 2.0
needs_8_bits = pytest.mark.skipif(bool(why_not_8_bits(torch.device("cpu"))), reason="no 8-bit instructions")


def tiny(levels=2, **config):
    blocks = {"num_encoder_blocks": (1,) * levels, "num_decoder_blocks": (1,) * levels}
    widths = {"encoder_block_out_channels": (4,) * levels, "decoder_block_out_channels": (16,) * levels}
    return diffusers.AutoencoderTiny(**blocks, **widths, **config)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An autoencoder with a shift and a scale, and a decoder of its latents as TAESD takes them: scaled."""
    home, vae = tmp_path_factory.mktemp("decoder"), small.vae(shift_factor=SHIFT, scaling_factor=SCALE)
    decoder = tiny()

    def train(parameters, loss):
        optimiser = torch.optim.Adam(parameters, 4e-3)
        for _ in range(120):
            optimiser.zero_grad()
            loss(interpolate(2 * torch.rand(4, 3, 2, 2) - 1, 8, mode="bilinear")).backward()
            optimiser.step()

    train(vae.parameters(), lambda x: mse_loss(vae(x).sample, x))
    vae.save_pretrained(home / "vae")
    teachers = Autoencoder(vae)
    train(decoder.parameters(), lambda x: mse_loss(decoder.decode(teachers.encode(x)).sample, x))
    decoder.save_pretrained(home / "tiny")
    return home


def decoded(folder, latents):
    """By diffusers alone."""
    if folder.name == "tiny":
        return to_uint8(diffusers.AutoencoderTiny.from_pretrained(folder).decode(latents).sample)
    return to_uint8(diffusers.AutoencoderKL.from_pretrained(folder).decode(latents / SCALE + SHIFT).sample)


def close(found, expected):
    return (torch.as_tensor(found).float() - expected.float()).abs().max() <= 1


def patchwise_teacher(root, home):
    overrides = runs.model_teacher(root)
    shutil.copytree(home / "vae", root / "teacher/autoencoder", dirs_exist_ok=True)
    return overrides


def test_a_patchwise_student_takes_it_and_drops_it_with_no_training_in_every_form(home, tmp_path, monkeypatch):
    monkeypatch.setattr("xyzflow.pipeline.training.trainer.Trainer._show", lambda *_: None)
    plain = patchwise_teacher(tmp_path, home)
    served = *plain, f"student.decoder={home}/tiny"
    student = Path(runs.run("distill", tmp_path, *plain).path)
    before = xyzflow.load(student).sample([0, 2])
    latents = xyzflow.load(student).sample_latents([0, 2], starting_noise("sample", 0, range(2), (4, 8, 8)))
    expected = decoded(home / "tiny", latents)
    assert close(before, decoded(home / "vae", latents)) and not close(before, expected)

    outcome = runs.run("distill", tmp_path, *served)
    assert (outcome.action, outcome.path) == ("reused", str(student))
    assert close(xyzflow.load(student).sample([0, 2]), expected)
    assert torch.equal(xyzflow.load(student / "checkpoints/step-000000002").sample([0, 2]), before)
    logged = [mlflow.pyfunc.load_model(str(file.parent)) for file in (tmp_path / "work").rglob("MLmodel")]
    assert sorted(close(model.predict([0, 2], params={"seed": 0}), expected) for model in logged) == [False, True]
    for form in "diffusers", "mlflow":
        export(student, tmp_path / form, form)
        assert close(xyzflow.load(tmp_path / form).sample([0, 2]), expected)
    assert not list(verify(runs.job(tmp_path, *plain).workdir))

    assert runs.run("distill", tmp_path, *plain).action == "reused"
    assert torch.equal(xyzflow.load(student).sample([0, 2]), before)


@pytest.mark.usefixtures("untracked")
def test_fine_tuning_is_the_same_with_it(home, tmp_path, perceptual):
    own = *patchwise_teacher(tmp_path, home), *perceptual, "adversarial={steps: 2, batch_size: 4, classifier_steps: 1}"
    own += ("adversarial.validation_samples=8",)
    plain = Path(runs.run("adversarial", tmp_path, *own).path)
    served = Path(runs.run("adversarial", tmp_path, *own, f"student.decoder={home}/tiny", workdir="other").path)
    assert plain.name == served.name
    last = "checkpoints/step-000000002"
    assert torch.equal(xyzflow.load(plain / last).sample([1]), xyzflow.load(served / last).sample([1]))
    assert type(xyzflow.load(served).autoencoder.module).__name__ == "AutoencoderTiny"


@pytest.mark.usefixtures("untracked")
@pytest.mark.slow
def test_only_the_students_rows_have_it_and_so_has_the_export_in_plain_diffusers(home, tmp_path):
    build, options = text.PIPELINES["Flux"]  # which applies the shift as well as the scale
    pipe = build()
    pipe.vae = diffusers.AutoencoderKL.from_pretrained(home / "vae")
    plain = *runs.text_teacher(tmp_path, pipe), f"teacher.options={options}", EVALUATION
    plain += ("evaluate.models=[teacher, unipc, fitted, regression]",)
    served = *plain, f"student.decoder={home}/tiny"
    results = [Path(runs.run("evaluate", tmp_path, *overrides).path) for overrides in (plain, served)]
    for row in "teacher", "unipc", "fitted", "regression":
        first, second = (np.load(folder / f"{row}.npz")["arr_0"] for folder in results)
        assert np.array_equal(first, second) == (row in ("teacher", "unipc"))

    (student,) = (tmp_path / "work/distill").iterdir()
    export(student, tmp_path / "out")
    model = xyzflow.load(student)
    latents = model.sample_latents(text.PROMPTS, text.seeded_noise(2, model.shape))
    exported = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", trust_remote_code=True)
    images = text.called(exported, text.PROMPTS, options, output_type="pt")
    assert close(to_uint8(2 * images - 1), decoded(home / "tiny", latents))
    card = (tmp_path / "out/README.md").read_text()
    tables = [Results.from_json(json.loads((folder / "results.json").read_text())).table() for folder in results]
    assert [textwrap.indent(table, "    ") in card for table in tables] == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: tiny(latent_channels=16).save_pretrained(folder), "enlarges 16 channels 2 times"),
        (lambda folder: tiny(levels=3).save_pretrained(folder), "enlarges 4 channels 4 times"),
        (lambda folder: tiny(upsampling_scaling_factor=4).save_pretrained(folder), "makes images of"),
        (lambda folder: tiny().save_pretrained(folder), "does not decode the teacher's latents"),
        (lambda folder: small.edit_json(folder / "config.json", scaling_factor=5.0), "scaling_factor"),
        (lambda folder: small.edit_json(folder / "config.json", latents_mean=[1] * 4), "would ignore"),
        (lambda folder: diffusers.VQModel().save_pretrained(folder), "is a VQModel"),
    ],
)
def test_one_for_other_latents_is_refused_before_any_work(home, tmp_path, change, message):
    teacher = patchwise_teacher(tmp_path, home)
    change(shutil.copytree(home / "tiny", tmp_path / "wrong"))
    with pytest.raises(PipelineError, match=message):
        run_stage("distill", runs.job(tmp_path, *teacher, f"student.decoder={tmp_path}/wrong"), with_inputs=True)
    assert not (tmp_path / "work").exists()
    check(runs.job(tmp_path, *teacher, f"student.decoder={home}/tiny"), "distill")


def test_a_teacher_in_pixels_takes_none(home, tmp_path):
    small.model(student=False).save(tmp_path / "teacher")
    teacher = f"teacher.source={tmp_path}/teacher", "student.schedule=1,1,1,1"
    with pytest.raises(PipelineError, match="Remove that key"):
        check(runs.job(tmp_path, *teacher, f"student.decoder={home}/tiny"), "distill")
    check(runs.job(tmp_path, *teacher), "distill")


def wide_vae():
    torch.manual_seed(0)
    return diffusers.AutoencoderKL(**small.BLOCKS | {"block_out_channels": (32, 32)}, scaling_factor=2.0)


def in_8_bits(run):
    """The result, and the kinds of layers that ran in 8 bits."""
    onednn = torch.ops.onednn
    with (
        patch.object(onednn, "qconv_pointwise", wraps=onednn.qconv_pointwise) as qconv,
        patch.object(onednn, "qlinear_pointwise", wraps=onednn.qlinear_pointwise) as qlinear,
    ):
        result = run()
    return result, {name for name, spy in {"qconv": qconv, "qlinear": qlinear}.items() if spy.called}


def near(found, expected):
    return (torch.as_tensor(found).float() - expected.float()).abs().mean() < 2


@needs_8_bits
@pytest.mark.usefixtures("untracked")
def test_a_patchwise_student_and_its_decoder_run_in_8_bits_with_no_training_in_every_form(
    tmp_path, monkeypatch, caplog
):
    plain = *runs.model_teacher(tmp_path), "student={size: {width: 32, depth: 2, heads: 2}}", EVALUATION
    plain += "evaluate.models=[teacher, regression]", "distill.lr=1e-3"
    wide_vae().save_pretrained(tmp_path / "teacher/autoencoder")
    student = Path(runs.run("distill", tmp_path, *plain).path)
    floats, kinds = in_8_bits(lambda: xyzflow.load(student).sample([0, 2]))
    assert not kinds

    _, kinds = in_8_bits(lambda: runs.run("evaluate", tmp_path, *plain, "student.precision=int8"))
    assert kinds == {"qconv", "qlinear"} and list(student.parent.iterdir()) == [student]
    model = xyzflow.load(student)
    assert in_8_bits(lambda: model.sample_latents([0], torch.zeros(1, *model.shape)))[1] == {"qlinear"}
    images = model.sample([0, 2])
    assert model.network.dtype == best_dtype(torch.device("cpu")) and near(images, floats)
    for form in "diffusers", "mlflow":
        export(student, tmp_path / form, form)
        assert torch.equal(xyzflow.load(tmp_path / form).sample([0, 2]), images)
    served = mlflow.pyfunc.load_model(str(tmp_path / "mlflow"))
    assert np.array_equal(served.predict([0, 2], params={"seed": 0}), images)
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "diffusers", trust_remote_code=True)
    piped, kinds = in_8_bits(lambda: pipe([0, 2], generator=torch.manual_seed(0), output_type="pt").images)
    assert kinds == {"qconv", "qlinear"} and near(255 * piped, images)

    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    assert torch.equal(xyzflow.load(student).sample([0, 2]), floats)
    assert "runs in floats, since this processor has no 8-bit" in caplog.text
    with pytest.raises(ModelError, match=r"Use torch\.bfloat16"):
        xyzflow.load(tmp_path / "teacher", dtype=torch.int8)
    xyzflow.load(tmp_path / "teacher", dtype=torch.bfloat16)


@needs_8_bits
@pytest.mark.usefixtures("untracked")
def test_so_does_the_decoder_of_a_pipeline_in_plain_diffusers_until_it_is_replaced(tmp_path):
    pipe = text.stable_diffusion()
    pipe.vae = wide_vae()
    own = *runs.text_teacher(tmp_path, pipe), "student.precision=int8", EVALUATION, "evaluate.models=[fitted]"
    assert "qconv" in in_8_bits(lambda: runs.run("evaluate", tmp_path, *own))[1]  # the UNet is too narrow for any
    student = runs.run("distill", tmp_path, *own).path
    export(student, tmp_path / "out")
    model = xyzflow.load(student, dtype=torch.float32)
    latents = model.sample_latents(text.PROMPTS, text.seeded_noise(2, model.shape))
    expected = to_uint8(pipe.vae.decode(latents / 2).sample)
    exported = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", trust_remote_code=True)

    def piped():
        return 255 * text.called(exported, text.PROMPTS, {}, output_type="pt")

    for run in piped, lambda: model.decode(latents), lambda: xyzflow.load(tmp_path / "out").decode(latents):
        images, kinds = in_8_bits(run)
        assert "qconv" in kinds and near(images, expected)
    exported.vae = pipe.vae
    assert not in_8_bits(piped)[1]
