"""`xyzflow.fit`, and a student's steps on a user's own copy of its teacher."""

import os
import subprocess
import sys
from copy import deepcopy
from itertools import count
from pathlib import Path

import diffusers
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

import xyzflow
from xyzflow.models.errors import ModelError
from xyzflow.pipeline.commands import budget
from xyzflow.pipeline.commands import fit as command
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.families import defaults, step_search
from xyzflow.pipeline.reporting.ranking import Ranking
from xyzflow.pipeline.training.losses.distribution_matching import DistributionMatchingLoss

from ..models import small_models as small
from ..models import text_pipelines as text
from ..models.teacher_kinds import dit
from ..pipeline.commands.test_export_calls import FAMILIES, Students, assert_same, images, spelt_out

PROMPTS = [f"{a} {b}" for a in ("red", "old") for b in ("cat", "cup", "sea")]
CALL = {"height": 16, "width": 24, "guidance_scale": 5, "num_inference_steps": 5, "negative_prompt": "blurry"}

ON_OWN_TEACHER = """
import sys
sys.modules["xyzflow"] = sys.modules["peft"] = None  # importing them now fails
import diffusers, torch
from safetensors.torch import save_file

found = {}
for teacher, folder in zip(sys.argv[2::2], sys.argv[3::2]):
    pipe = diffusers.DiffusionPipeline.from_pretrained(teacher)
    for _ in range(2):
        steps = diffusers.AutoModel.from_pretrained(folder, trust_remote_code=True)
        pipe = steps.speed_up(pipe)
    prompts, generator = ["a red chair", "two dogs in the rain"], torch.Generator().manual_seed(0)
    found[folder] = pipe(prompts, generator=generator, output_type="pt").images.contiguous()
save_file(found, sys.argv[1])
"""


@pytest.fixture(autouse=True)
def _small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(step_search, "SEARCH_VALUES", 1)
    monkeypatch.setattr(command, "MOST_TRAJECTORIES", 48)
    counts = command._counts
    monkeypatch.setattr(command, "_counts", lambda job: counts(job) | {"evaluate.features": "classifier"})


def error(found, expected):
    return float((found.float() - expected.float()).square().mean())


def state_of(pipe):
    modules = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    weights = {f"{part}.{name}": it for part, module in modules.items() for name, it in module.named_parameters()}
    facts = {name: (it.data_ptr(), it.dtype, it.stride(), it.requires_grad) for name, it in weights.items()}
    modes = [module.training for part in modules.values() for module in part.modules()]
    return type(pipe), pipe.scheduler, facts, modes, [it.sum().item() for it in weights.values()]


def with_lora(pipe):
    torch.manual_seed(1)
    for network, layers in (pipe.unet, ["conv1", "conv_out"]), (pipe.text_encoder, ["q_proj"]):
        network.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=layers, init_lora_weights=False))
    return pipe


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_it_follows_a_pipeline_with_its_loras_on_the_same_weights_and_leaves_it_as_it_was(dtype, capsys):
    pipe = with_lora(text.stable_diffusion()).to(dtype=dtype)
    before, expected, random = state_of(pipe), images(pipe, **CALL | spelt_negative()), torch.get_rng_state()
    fast = xyzflow.fit(pipe, PROMPTS, calls=2, **CALL | spelt_negative())
    assert state_of(pipe) == before and torch.equal(torch.get_rng_state(), random)
    assert torch.equal(images(pipe, **CALL | spelt_negative()), expected)
    assert fast.unet is pipe.unet and not list(Path().glob("*/manifest.json"))
    assert "× as fast" in capsys.readouterr().out
    plain = images(pipe, **CALL | spelt_negative() | {"num_inference_steps": 2})
    assert error(images(fast), expected) < 0.5 * error(plain, expected)

    fast.save_pretrained("saved")
    assert state_of(pipe) == before
    again = diffusers.DiffusionPipeline.from_pretrained("saved", trust_remote_code=True, torch_dtype=dtype)
    assert error(images(again), images(fast)) < (1e-8 if dtype == torch.float32 else 1e-3)

    fast.scheduler.save_pretrained("steps")
    steps = diffusers.AutoModel.from_pretrained("steps", trust_remote_code=True)
    assert torch.equal(images(steps.speed_up(pipe)), images(fast))


def spelt_negative():
    return {"negative_prompt": ["blurry"] * 2}


@pytest.mark.parametrize("name", ["SDXL", "SD3", "Flux"])
@pytest.mark.slow
def test_other_families_are_followed_too(name):
    pipe = FAMILIES[name][0]()
    fast = xyzflow.fit(pipe, PROMPTS, [2, 3], num_inference_steps=6, guidance_scale=5, **FAMILIES[name][1])
    expected = images(pipe, num_inference_steps=6, **spelt_out(name))
    for calls in 2, 3:
        plain = images(pipe, num_inference_steps=calls, **spelt_out(name))
        assert error(images(fast, num_inference_steps=calls), expected) < 0.5 * error(plain, expected)


def test_a_pipeline_without_text_needs_no_prompts():
    scheduler = diffusers.DDIMScheduler(clip_sample=False, beta_end=0.004)
    pipelines = {
        diffusers.DDIMPipeline(small.unet(), scheduler): {"batch_size": 4},
        diffusers.DiTPipeline(dit(4, 8), small.vae(), scheduler): {"class_labels": [0, 1], "guidance_scale": 1},
    }
    for pipe, arguments in pipelines.items():
        fast = xyzflow.fit(pipe, calls=2, num_inference_steps=6, **arguments)
        fast.save_pretrained(type(pipe).__name__)
        again = diffusers.DiffusionPipeline.from_pretrained(type(pipe).__name__, trust_remote_code=True)
        expected, plain, found, loaded = (
            torch.tensor(
                each(**arguments, generator=torch.manual_seed(0), num_inference_steps=steps, output_type="np")[0]
            )
            for each, steps in ((pipe, 6), (pipe, 2), (fast, 2), (again, 2))
        )
        assert error(loaded, found) < 1e-8
        assert error(found, expected) < 0.5 * error(plain, expected)


def test_with_a_workdir_it_records_and_reuses_its_work_until_a_lora_changes(monkeypatch):
    import mlflow

    pipe = with_lora(text.stable_diffusion())
    first = images(xyzflow.fit(pipe, PROMPTS, 2, "work", **CALL))
    assert not [path for path in Path("work").rglob("*") if path.name.startswith("diffusion_pytorch_model")]
    calls = []
    pipe.unet.conv_in.register_forward_hook(lambda *_: calls.append(None))
    again = xyzflow.fit(deepcopy(pipe), PROMPTS, 2, "work", **CALL)
    assert not calls and torch.equal(images(again), first)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('work/mlflow/mlflow.db').absolute()}")
    assert mlflow.search_runs(filter_string="metrics.speed_up > 0", search_all_experiments=True, output_format="list")

    pipe.set_adapters("default", 0.3)
    xyzflow.fit(pipe, PROMPTS, 2, "work", **CALL)
    assert len(list(Path("work/generate").iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": None}, "at least two"),
        ({"prompts": "a red chair"}, "at least two"),
        ({"negative_prompt": ["a", "b"]}, "one negative_prompt"),
        ({"eta": 1.0}, "cannot follow eta"),
        ({"calls": 30, "num_inference_steps": 40}, "one number up to 25"),
        ({"height": 16}, "both"),
        ({"pipe": "a/model"}, "not a str"),
    ],
)
def test_what_it_cannot_do_is_refused_at_once(arguments, message):
    with pytest.raises((PipelineError, ModelError), match=message):
        xyzflow.fit(**{"pipe": text.stable_diffusion(), "prompts": PROMPTS} | arguments)


@pytest.mark.slow
@pytest.mark.parametrize("most_tuned_whole", [10**9, 1], ids=["copy", "LoRA"])
def test_with_a_budget_it_tunes_a_copy_for_one_pass_and_reuses_that(untracked, monkeypatch, most_tuned_whole):
    distances = count(0, -1)  # a random network has no true score, so its student may not improve
    monkeypatch.setattr(DistributionMatchingLoss, "distance", lambda *_: next(distances))
    monkeypatch.setattr(defaults, "MOST_TUNED_WHOLE", most_tuned_whole)
    shares = [budget.Share(f"{name}.steps", 1, 0, 3) for name in ("distill", "adversarial")]
    shares += [budget.Share(key, 1, 16, 16) for key in ("generate.count", "evaluate.samples")]
    monkeypatch.setattr(budget, "_shares", lambda _: shares)
    monkeypatch.setattr("xyzflow.pipeline.stages.evaluate.pretrained_extractor", lambda *_: None)
    monkeypatch.setattr("xyzflow.pipeline.stages.evaluate.perceptual_extractor", lambda *_: None)
    leader = "adversarial"
    monkeypatch.setattr(Ranking, "leader", property(lambda it: next(row for row in it.rivals if row.name == leader)))
    pipe = with_lora(text.stable_diffusion())
    with pytest.raises(ModelError, match=r"fuse_lora\(\) and pipe\.unload_lora_weights\(\)"):
        xyzflow.fit(pipe, PROMPTS, 1, budget="1h", **CALL)
    pipe.fuse_lora()
    pipe.unload_lora_weights()

    before, rows = state_of(pipe), []
    fast = xyzflow.fit(pipe, PROMPTS, 1, "work", budget="1h", **CALL)
    fast.unet.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    found = images(fast)
    assert rows == [len(found)] and state_of(pipe) == before and fast.vae is pipe.vae
    assert not torch.equal(fast.unet.conv_in.weight, pipe.unet.conv_in.weight)
    exported = diffusers.DiffusionPipeline.from_pretrained(xyzflow.export("work", "out"), trust_remote_code=True)
    assert error(found, images(exported)) < 1e-5
    for tuned in fast, exported:
        with pytest.raises(ValueError, match="need their student's tuned weights"):
            tuned.scheduler.speed_up(pipe)

    monkeypatch.setattr(command, "probe", None)
    assert torch.equal(images(xyzflow.fit(pipe, PROMPTS, 1, "work", budget="1h", **CALL)), found)
    assert len([*Path("work/adversarial").iterdir()]) == 1
    assert "frechet_distance" in next(Path("work/evaluate").glob("*/results.json")).read_text()

    leader = "regression"
    regression = xyzflow.export(next(Path("work/distill").iterdir()), "regression")
    expected = images(diffusers.DiffusionPipeline.from_pretrained(regression, trust_remote_code=True))
    again = images(xyzflow.fit(pipe, PROMPTS, 1, "work", budget="1h", **CALL))
    assert error(again, expected) < 1e-5 and not torch.equal(again, found)


def test_the_steps_and_a_lora_alone_give_the_students_images_on_its_teacher_without_xyzflow(untracked, tmp_path):
    class Finished(Students):
        def tuned(self, name, *overrides):
            return xyzflow.run(
                self.root / "config.yaml", self.root / name / "work", "distill", self.job(name, *overrides).overrides
            ).model

    students, finished = Students(tmp_path), Finished(tmp_path)
    cases = {"lora": (students, "SDXL", ()), "frozen": (finished, "Flux", ("distill.steps=0",))}
    arguments = []
    for folder, (source, name, overrides) in cases.items():
        xyzflow.export(source.tuned(name, *overrides), folder, "steps")
        assert [path.name for path in Path(folder).glob("*.safetensors")] == ["pytorch_lora_weights.safetensors"][
            : folder == "lora"
        ]
        arguments += [tmp_path / name / "teacher", folder]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", ON_OWN_TEACHER, "images", *arguments], check=True, env=environment)
    for folder, (source, name, overrides) in cases.items():
        assert_same(load_file("images")[folder], source.images(name, *overrides))

    steps, teacher = diffusers.AutoModel.from_pretrained("lora", trust_remote_code=True), text.sdxl()
    with pytest.raises(ValueError, match="fitted to another model: its addition_embed_type is text_time"):
        steps.speed_up(text.stable_diffusion())
    teacher.scheduler = steps
    with pytest.raises(ValueError, match=r"come with a LoRA.*speed_up"):
        images(teacher)
    assert_same(images(steps.speed_up(teacher)), students.images("SDXL"))
    with pytest.raises(ModelError, match=r"not known to be its teacher's.*student\.lora_rank"):
        xyzflow.export(students.tuned("SDXL", "student.lora_rank=null"), "whole", "steps")
