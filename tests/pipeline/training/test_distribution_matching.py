"""`adversarial.loss: dmd`: on a known answer, against diffusers' own noising, and through to the export."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

import xyzflow
from xyzflow.models.formats.opening import open_teacher
from xyzflow.models.portable import eight_bits, rounded_layers
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.families import step_search
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.ranks import Ranks
from xyzflow.pipeline.runner import check, run_stage, standings
from xyzflow.pipeline.tracking import Tracker
from xyzflow.pipeline.training.losses.distribution_matching import DistributionMatchingLoss
from xyzflow.pipeline.work import Work
from xyzflow.storage.checkpoints import Checkpoints
from xyzflow.storage.folder import Folder

from ...models import newer_families as newer
from ...models import small_models as small
from ...models import text_pipelines as text
from ...models.teacher_kinds import KINDS
from .. import small_runs
from . import gaussian_mixture as mixture

pytestmark = pytest.mark.usefixtures("untracked")

DMD = (
    "adversarial={loss: dmd, steps: 3, batch_size: 2, lr: 1e-3, warmup_steps: 0, ema: 0, validation_samples: 8}",
    "adversarial={score_steps: 2, checkpoint_every: 2}",
    "student.keep_guidance=true",  # so that the loss drops the second pass itself
)
LEVELS = torch.tensor([[0.2], [0.8]])


@pytest.fixture
def improving(monkeypatch):
    """A random network has no true score, so its student may not improve."""
    distances = iter(range(100, 0, -1))
    monkeypatch.setattr(DistributionMatchingLoss, "distance", lambda *_: next(distances))


def objective_of(job):
    run_stage("distill", job, with_inputs=True)
    standing = standings(job)["adversarial"]
    with standing.artifact.working(1):
        return standing.stage.objective(Work(standing.artifact, standing.inputs, Ranks(job.config.compute), Tracker()))


def test_one_call_finds_every_mode_of_a_gaussian_mixture_and_its_weight(tmp_path):
    """The student starts with all its samples at the ring's centre, and learns from the exact score alone."""
    config = {
        "teacher": {"source": f"{mixture.__file__}:Mixture"},
        "student": {"network": f"{mixture.__file__}:Student", "schedule": [1]},
        "generate": {"count": 512, "batch_size": 512},
        "distill": {"steps": 1, "lr": 1e-6},
        "adversarial": {"loss": "dmd", "steps": 500, "decay_steps": 500, "batch_size": 256, "validation_samples": 256},
        "compute": {"precision": "float32"},
    }
    rates = ["adversarial={lr: 5e-3, muon_lr: null, warmup_steps: 10, score_steps: 3, score_lr_ratio: 2}"]

    def nearest_modes(stage):
        student = xyzflow.load(xyzflow.run(config, tmp_path, stage, rates).model, trust_remote_code=True)
        points = student.sample_latents([0] * 8000, torch.randn(8000, 2, 1, 1, generator=torch.manual_seed(0)))
        distances, modes = torch.cdist(points.flatten(1), mixture.MEANS).min(1)
        return distances / mixture.SPREAD, modes

    assert nearest_modes("distill")[0].min() > 6
    distances, modes = nearest_modes("adversarial")
    assert (distances < 3).float().mean() > 0.85  # a continuous map leaves some between the modes
    torch.testing.assert_close(modes.bincount() / len(modes), mixture.WEIGHTS, atol=0.045, rtol=0)
    for mode in range(5):  # none has collapsed: a Gaussian's median distance is 1.18
        assert 0.7 < distances[modes == mode].median() < 1.8


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_the_score_is_the_error_that_diffusers_trains_each_kind_of_prediction_on(name, tmp_path):
    kind = KINDS[name]()
    teacher = open_teacher(kind.save(tmp_path), kind.options).load()
    samples, noise = torch.randn(2, 2, *teacher.shape, generator=torch.manual_seed(0))
    asked = []
    teacher.denoiser.register_forward_hook(lambda _, inputs, output: asked.extend([*inputs, output]))
    errors = teacher.score(kind.guidance)(samples, noise, LEVELS, kind.labels)
    x, t, _, guidance, output = asked
    assert t[0] < t[1] and guidance == kind.guidance

    if "flow" in name:
        kind.scheduler.set_timesteps(50)
        noised, expected = kind.scheduler.scale_noise(samples, t, noise), noise - samples - output
    else:
        trainer, t = diffusers.DDPMScheduler.from_config(kind.scheduler.config), t.round().long()
        noised, velocity = trainer.add_noise(samples, noise, t), trainer.get_velocity(samples, noise, t)
        by_type = {"epsilon": noise - output, "v_prediction": velocity - output, "sample": output - samples}
        expected = by_type[trainer.config.prediction_type]
    torch.testing.assert_close(x, noised, atol=0.02, rtol=0)  # some schedulers stand between whole timesteps
    torch.testing.assert_close(errors, expected, atol=0.02, rtol=0)


SIZE = {"height": 16, "width": 16}
PIPELINES = {name: (getattr(text, name), SIZE) for name in ("stable_diffusion", "sdxl", "sd3", "flux")}
PIPELINES |= {"pixart": (text.pixart, SIZE | {"use_resolution_binning": False}), **newer.PIPELINES}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_each_sample_of_a_pipeline_has_its_own_noise_level_and_the_second_network_takes_one_pass(name, tmp_path):
    build, options = PIPELINES[name]
    build().save_pretrained(tmp_path)
    teacher = open_teacher(str(tmp_path), options).load()
    score, conditions = teacher.score(3.0), teacher.model.condition.of_items(text.PROMPTS)
    given = (*torch.randn(2, 2, *teacher.shape, generator=torch.manual_seed(0)), LEVELS, conditions)
    with torch.no_grad():
        alone = [score(*(tensor[row : row + 1] for tensor in given)) for row in range(2)]
        torch.testing.assert_close(score(*given), torch.cat(alone), atol=1e-3, rtol=1e-3)
    learner = score.learner(lora_rank=2)
    assert learner.denoiser.passes(learner.guidance) == 1
    assert (learner.guidance == 3) == (teacher.denoiser.passes(3.0) == 1)
    learner(*given).square().mean().backward()
    assert any(weight.grad.any() for weight in learner.trained() if weight.grad is not None)


def test_a_patch_wise_teachers_score_is_the_error_of_its_own_guided_first_step(tmp_path):
    model = small.model(student=False)
    model.save(tmp_path)
    samples, noise = torch.randn(2, 2, *model.shape, generator=torch.manual_seed(0))
    labels, state = torch.tensor([0, 2]), torch.lerp(samples, noise, 0.5)
    errors = (
        open_teacher(str(tmp_path), {}).load().score((3.0, 1, 1, 1))(samples, noise, torch.full((2, 4), 0.5), labels)
    )
    halfway = type(model.schedule)(((0.5, 0.0),) * 4)
    guess = model.sample_latents(labels, state, schedule=halfway, guidance=3.0)
    first_patch = (..., slice(4), slice(4))
    torch.testing.assert_close(0.5 * errors[first_patch], (guess - samples)[first_patch], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [(), ("student.lora_rank=2", "distill.steps=0")], ids=["whole", "LoRA"])
def test_a_guided_student_comes_out_with_one_pass_resumes_exactly_and_its_export_says_so(
    tmp_path, improving, monkeypatch, tuning
):
    settings = (*small_runs.text_teacher(tmp_path), "generate.guidance=5", "compute.recompute=true", *DMD, *tuning)
    folder = Path(small_runs.run("adversarial", tmp_path, *settings).path)
    job = small_runs.job(tmp_path, *settings)
    assert [job.family.row_metrics(name, 2)["passes"] for name in ("regression", "adversarial")] == [4, 2]

    xyzflow.export(folder, tmp_path / "export")
    pipe, model = (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / "export", trust_remote_code=True),
        xyzflow.load(folder),
    )
    rows = []
    pipe.unet.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    latents = pipe(text.PROMPTS, generator=torch.Generator().manual_seed(0), output_type="latent").images
    assert rows == [2, 2]
    expected = model.sample_latents(text.PROMPTS, text.seeded_noise(2, model.shape))
    torch.testing.assert_close(latents, expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="has guidance 5 built in"):
        pipe(text.PROMPTS, guidance_scale=7)
    assert "5, built in" in (tmp_path / "export/README.md").read_text()
    assert (tmp_path / "export/lora").exists() == bool(tuning)

    def last(path):
        return {name: x.clone() for name, x in Checkpoints(Folder(path) / "checkpoints").latest().tensors.items()}

    unbroken = last(folder)
    assert all(".lora_" in name for name in unbroken if name.startswith("score/")) == bool(tuning)
    shutil.rmtree(folder)
    small_runs.run("adversarial", tmp_path, *settings, "adversarial.steps=2")
    torch.testing.assert_close(last(small_runs.run("adversarial", tmp_path, *settings).path), unbroken, atol=0, rtol=0)


def test_under_a_lora_three_networks_share_the_teachers_weights_and_stay_apart(tmp_path):
    settings = *small_runs.dit_teacher(tmp_path), "student.lora_rank=2", *DMD
    objective = objective_of(small_runs.job(tmp_path, *settings))
    for step in range(3):
        objective.step(step, objective.batch(step))
    networks = objective.critic.teacher.denoiser, objective.critic.learner.denoiser, objective.model.denoiser
    teachers, learners, students = ({weight.data_ptr() for weight in it.parameters()} for it in networks)
    assert teachers == learners & students and teachers < learners and teachers < students

    original = diffusers.DiTTransformer2DModel.from_pretrained(tmp_path / "teacher/transformer")
    given = torch.randn(2, 4, 4, 4), torch.tensor([100, 700]), torch.tensor([0, 2])
    same = [torch.allclose(it(*given), original(*given).sample[:, :4], atol=1e-5) for it in networks]
    assert same == [True, False, False]


@pytest.mark.slow
def test_a_lora_on_weights_that_were_tuned_is_taught_by_the_teachers_own(tmp_path):
    settings = small_runs.dit_teacher(tmp_path)
    tuned = f"{small_runs.run('distill', tmp_path, *settings).path}/checkpoints/step-000000002"
    again = f"student={{init_from: {tuned}, lora_rank: 2}}", "distill.steps=0"
    critic = objective_of(small_runs.job(tmp_path, *settings, *again, *DMD)).critic
    original = diffusers.DiTTransformer2DModel.from_pretrained(tmp_path / "teacher/transformer")
    torch.testing.assert_close(critic.teacher.denoiser.module.state_dict(), original.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_a_student_that_lost_its_guidance_and_learnt_nothing_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(DistributionMatchingLoss, "distance", lambda *_: 1.0)
    settings = *small_runs.dit_teacher(tmp_path), "generate.guidance=1.5", *DMD
    with pytest.raises(PipelineError, match=r"lost its guidance.*student\.keep_guidance=false"):
        small_runs.run("adversarial", tmp_path, *settings)
    advice = "student.keep_guidance=false", "generate.count=64", "distill.steps=0"
    folder = Path(small_runs.run("adversarial", tmp_path, *settings, *advice).path)
    assert json.loads((folder / "manifest.json").read_text())["info"]["step"] == 3


@pytest.mark.parametrize(("distances", "kept"), [([10, 8, 13, 15], 3), ([10, 8, 15, 17], 2), ([10, 21, 30, 25], 0)])
def test_without_real_data_the_latest_weights_are_kept_unless_they_collapsed(tmp_path, monkeypatch, distances, kept):
    remaining = iter(distances)
    monkeypatch.setattr(DistributionMatchingLoss, "distance", lambda *_: next(remaining))
    settings = *small_runs.model_teacher(tmp_path), *DMD, "adversarial.validate_every=1"
    folder = Path(small_runs.run("adversarial", tmp_path, *settings).path)
    assert json.loads((folder / "manifest.json").read_text())["info"]["step"] == kept


def test_a_teachers_pixels_are_compared_as_its_images_show_them(tmp_path):
    small.model(student=False).save(tmp_path / "teacher")
    job = small_runs.job(tmp_path, f"teacher.source={tmp_path}/teacher", "student.schedule=1,1,1,1", *DMD)
    objective = objective_of(job)
    stored = torch.from_numpy(objective.store.read(np.arange(1, 8))[0][:, -1]).float()
    assert stored.abs().max() > 1
    torch.testing.assert_close(objective.data.read(np.arange(7))[0], stored.clamp(-1, 1))


@pytest.mark.slow
def test_a_diffusers_teacher_serves_the_papers_student_in_bfloat16(tmp_path, improving):
    settings = small_runs.dit_teacher(tmp_path)[0], small_runs.PATCHWISE, "compute.precision=bfloat16", *DMD
    before, after = (
        xyzflow.load(small_runs.run(stage, tmp_path, *settings).path) for stage in ("distill", "adversarial")
    )
    assert not torch.equal(before.sample([0, 1]), after.sample([0, 1]))


def test_a_plug_in_without_a_score_is_refused_before_any_work(tmp_path, perceptual):
    settings = small_runs.plug_in_teacher(tmp_path)
    with pytest.raises(PipelineError, match=r"has no `score`.*adversarial\.loss=perceptual"):
        check(small_runs.job(tmp_path, *settings, *DMD))
    check(small_runs.job(tmp_path, *settings, *DMD, *perceptual))


def test_a_list_of_guidances_is_refused_before_any_work(tmp_path, perceptual):
    settings = *small_runs.text_teacher(tmp_path), *DMD, "generate.guidance=[5, 7]"
    with pytest.raises(PipelineError, match=r"builds one guidance.*one number, or set adversarial\.loss=perceptual"):
        check(small_runs.job(tmp_path, *settings), "adversarial")
    for advice in ["generate.guidance=5"], perceptual:
        check(small_runs.job(tmp_path, *settings, *advice), "adversarial")


@pytest.mark.slow
@pytest.mark.parametrize("precision", [(), ("student.precision=int8",)], ids=["floats", "int8"])
def test_every_number_of_calls_takes_one_pass_a_call(tmp_path, improving, monkeypatch, precision):
    if precision and rounded_layers.why_not_8_bits(torch.device("cpu")):
        pytest.skip("no 8-bit instructions")
    monkeypatch.setattr(step_search, "LEAST_WORK", 0)
    teacher = text.stable_diffusion()
    teacher.unet = text.unet(cross_attention_dim=8, block_out_channels=(32, 32))  # narrower layers stay in floats
    settings = *small_runs.text_teacher(tmp_path, teacher), *DMD, "generate={guidance: 5, count: 32}", *precision
    folder = small_runs.run("adversarial", tmp_path, *settings, "student.more_schedules=[[1], [3]]").path
    export, model = xyzflow.export(folder, tmp_path / "export"), xyzflow.load(folder)
    pipe, rows = diffusers.DiffusionPipeline.from_pretrained(export, trust_remote_code=True), []
    pipe.unet.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    for calls in 1, 2, 3:
        rows.clear()
        found = pipe(text.PROMPTS, num_inference_steps=calls, generator=torch.manual_seed(0), output_type="latent")
        expected = model.sample_latents(text.PROMPTS, text.seeded_noise(2, model.shape), schedule=calls)
        assert rows == [2] * calls and (found.images - expected).norm() < 0.05 * expected.norm()
    assert bool(eight_bits.ranges_in(pipe.unet)) == bool(precision)


def test_it_is_the_default_for_one_or_two_tuned_calls_without_real_data(tmp_path):
    teacher = small_runs.dit_teacher(tmp_path)

    def chosen(*settings):
        return Job.open("{}", str(tmp_path / "work"), [*teacher, *settings]).config.adversarial

    default = chosen("distill={steps: 70, batch_size: 3}")
    assert (default.loss, default.steps, default.batch_size, default.gan_weight) == ("dmd", 70, 3, 0)
    assert chosen("student.schedule=1", "adversarial.steps=5").steps == 5
    for other in "student.schedule=3", "distill.steps=0", "generate.guidance=[2, 3]", "data.source=digits":
        assert chosen(other).loss == "hinge"
    assert chosen("student.keep_guidance=true").loss == "hinge"
    assert chosen("distill={steps: 70, batch_size: 3}", "adversarial.loss=dmd") == default
    assert chosen("data.source=digits", "adversarial.loss=dmd").gan_weight > 0


def test_regression_builds_the_guidance_in_only_where_dmd_follows(tmp_path):
    teacher = *small_runs.dit_teacher(tmp_path), "generate.guidance=2"

    def keeps_guidance(*settings):
        return Job.open("{}", str(tmp_path / "work"), [*teacher, *settings]).config.student.keep_guidance

    assert not keeps_guidance()
    assert not keeps_guidance("student.schedule=4", "adversarial.loss=dmd")
    others = "student.keep_guidance=true", "student.schedule=4", "adversarial.steps=0", "adversarial.loss=hinge"
    for other in *others, "distill.steps=0", "generate.guidance=1":
        assert keeps_guidance(other), other
