"""What releases 0.2.0 (b27a095) and 0.3.0 (47c1ffb) stored, and what their docs showed, still works.

These tests use the command line and the documented Python names. fixtures/released/archives.py describes the archives.
"""

import importlib.util
import json
import logging
import pkgutil
import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from typer.main import get_command
from typer.testing import CliRunner

import xyzflow
from xyzflow.cli import app
from xyzflow.pipeline.bench.command_line import parse_options

FIXTURES = Path(__file__).parent / "fixtures" / "released"
archives = runpy.run_path(str(FIXTURES / "archives.py"))
outcome, LABELS, SEED = archives["outcome"], archives["LABELS"], archives["SEED"]
FIRST, SECOND = RELEASES = "b27a095", "47c1ffb"
OLD_DIFFUSION = "student.features=false", "distill.perceptual_weight=0", "adversarial.loss=hinge"
"""The changelog's way to go on with a diffusers student of 0.3."""


def read_index(commit):
    with tarfile.open(FIXTURES / f"{commit}.tar.xz") as archive:
        return json.load(archive.extractfile("index.json"))


INDEX = {commit: read_index(commit) for commit in RELEASES}
STOPPED = {(commit, name): case for commit in RELEASES for name, case in INDEX[commit]["stopped"].items()}
STORES = [key for key, stopped in STOPPED.items() if stopped["case"][0] == "generate"]
TRAININGS = [key for key in STOPPED if key not in STORES]
TEACHERS = [key for key, stopped in STOPPED.items() if stopped["case"][0] == "teacher"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for commit in RELEASES:
        archives["unpack"](commit, root / commit)
    return root


@pytest.fixture
def enter(unpacked, tmp_path, monkeypatch):
    """Goes to a new copy of a release's files, and returns its index."""

    def enter_copy(commit):
        monkeypatch.chdir(shutil.copytree(unpacked / commit, tmp_path / commit))
        return INDEX[commit]

    return enter_copy


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def job(config, *overrides):
    if Path(config).name.startswith(("own", "dit", "sd")):
        overrides = (*OLD_DIFFUSION, *overrides)
    return [config, "--workdir", "work", *(word for override in overrides for word in ("--set", override))]


def run(stage, *case):
    return command(stage, *job(*case))


def states():
    rows = json.loads(command("status", "work", "--json"))
    return {str(Path(row["path"]).relative_to(Path.cwd())): row["state"] for row in rows}


def written(folder):
    """When each file of weights or data was written."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.stat().st_mtime for path in files if path.suffix != ".json" and "leases" not in path.parts}


def stored_samples():
    return {path: time for path, time in written("work/features").items() if path.suffix == ".npz"}


def asked(commit, model):
    return INDEX[commit].get("asked", {}).get(model, LABELS)


def assert_same_images(images, model):
    """Another processor may round a pixel the other way."""
    np.testing.assert_allclose(np.asarray(images, float), np.load("expected/samples.npz")[model], atol=1, err_msg=model)


@pytest.mark.parametrize("commit", RELEASES)
def test_the_work_directory_verifies_and_lists_its_stages(enter, commit):
    index = enter(commit)
    command("verify", "work")
    found = states()
    assert {found[case["path"]] for case in index["finished"].values()} == {"complete"}
    assert {found[case["path"]] for case in index["stopped"].values()} == {"partial"}


@pytest.mark.parametrize("commit", RELEASES)
def test_finished_stages_are_reused_where_they_lie_and_sample_the_same_images(enter, untracked, commit):
    cases = {name: (it["case"], it["path"]) for name, it in enter(commit)["finished"].items()}
    if commit == FIRST:
        cases["every key"] = ["evaluate", "inputs/every-key.yaml"], cases["evaluate"][1]
    before = states()
    samples = stored_samples()
    for name, (case, path) in cases.items():
        files = written(path)
        printed = run(*case)
        assert written(path) == files, name
        if case[0] == "evaluate":  # its samples are scored anew, with their noise
            assert "confidence interval" in printed, name
            if commit != FIRST:  # that archive holds no samples
                assert samples.items() <= stored_samples().items(), name
                anew = {path.parent for path in stored_samples().keys() - samples.keys()}
                assert len(anew) <= (2 if name.startswith(("dit", "sd")) else 0), name  # the solvers' rows, in latents
                samples = stored_samples()
            before |= {
                path: state for path, state in states().items() if path.startswith(("work/evaluate", "work/features"))
            }
        assert states() == before, name
    command("verify", "work")
    for model in np.load("expected/samples.npz"):
        assert_same_images(xyzflow.load(model).sample(asked(commit, model), seed=SEED), model)


@pytest.mark.parametrize(("commit", "name"), STORES)
def test_a_stopped_store_keeps_its_shard_and_ends_with_the_same_trajectories(enter, untracked, commit, name):
    stopped = enter(commit)["stopped"][name]
    folder, before = Path(stopped["path"]), states()
    kept = written(folder / "states")
    run(*stopped["case"])
    assert states() == before | {stopped["path"]: "complete"}
    assert kept and kept.items() < written(folder / "states").items()
    expected = np.load(f"expected/{name}.npz")["states"]
    np.testing.assert_allclose(outcome(folder)["states"], expected, atol=5e-3, rtol=2e-3)
    command("verify", "work")


@pytest.mark.parametrize(("commit", "name"), TRAININGS)
def test_stopped_training_goes_on_from_its_checkpoint_to_the_same_weights(enter, untracked, commit, name, caplog):
    stopped = enter(commit)["stopped"][name]
    folder, expected, before = Path(stopped["path"]), np.load(f"expected/{name}.npz")["weights"], states()
    way = np.linalg.norm(expected - outcome(folder)["weights"])
    with caplog.at_level(logging.INFO, "xyzflow"):
        run(*stopped["case"])
    assert states() == before | {stopped["path"]: "complete"}
    assert f"from step {stopped['step']}" in caplog.text
    assert np.linalg.norm(expected - outcome(folder)["weights"]) < 0.02 * way
    command("verify", "work")


def test_a_key_that_left_out_a_default_stands_for_that_value_alone(enter, untracked):
    stopped = enter(SECOND)["stopped"]["dit-perceptual"]
    branch = f"adversarial.resume_from={stopped['path']}/checkpoints/step-000000003"
    run(*stopped["case"], branch, "adversarial.lr=1e-4")
    with pytest.raises(Exception, match=r"differs from this one in adversarial\.resnet_stages"):
        run(*stopped["case"], branch, "adversarial.resnet_stages=1")


@pytest.mark.parametrize(("commit", "name"), TEACHERS)
def test_a_teacher_goes_on_at_another_rate_from_a_checkpoint_whose_key_left_out_its_cell(
    enter, untracked, commit, name, caplog
):
    stopped = enter(commit)["stopped"][name]
    branch = f"teacher.resume_from={stopped['path']}/checkpoints/step-{stopped['step']:09}"
    with caplog.at_level(logging.INFO, "xyzflow"):
        run(*stopped["case"], branch, "teacher.lr=1e-4")
    assert f"from step {stopped['step']}" in caplog.text
    with pytest.raises(Exception, match=r"differs from this one in teacher\.cell\."):
        run(*stopped["case"], branch, "teacher.cell=1")


@pytest.mark.parametrize("name", INDEX[SECOND]["exported"])
def test_each_kind_of_student_samples_the_same_images_from_its_old_exports_and_a_new_one(enter, name):
    import mlflow

    student = enter(SECOND)["finished"][name]["path"]
    inputs = asked(SECOND, student)
    command("export", student, "again")
    for export in f"exports/{name}-diffusers", f"exports/{name}-mlflow", "again":
        assert_same_images(xyzflow.load(export).sample(inputs, seed=SEED), student)
    served = mlflow.pyfunc.load_model(f"exports/{name}-mlflow")
    assert_same_images(served.predict(inputs, params={"seed": SEED}), student)


@pytest.mark.parametrize(
    ("commit", "export", "model"),
    [
        (FIRST, "export", "model"),
        (SECOND, "exports/patchwise-diffusers", INDEX[SECOND]["finished"]["patchwise"]["path"]),
    ],
    ids=RELEASES,
)
def test_a_patchwise_export_samples_the_same_images_every_documented_way(enter, commit, export, model):
    from xyzflow.models.diffusers_pipeline import XYZFlowPipeline

    enter(commit)
    loaded = xyzflow.load(export, device="cpu", dtype=torch.float32)
    assert_same_images(loaded.sample(LABELS, seed=SEED), model)
    for pipe in DiffusionPipeline.from_pretrained(export, trust_remote_code=True), XYZFlowPipeline.from_model(loaded):
        images = np.stack(pipe(class_labels=LABELS, generator=torch.Generator().manual_seed(SEED)).images)
        assert_same_images(images.reshape(*images.shape[:3], -1).transpose(0, 3, 1, 2), model)


def test_a_model_takes_the_keywords_of_the_first_docs(enter):
    enter(FIRST)
    model = xyzflow.load("export")
    noise = torch.randn(2, *model.grid.shape)
    latents = model.sample_latents(["cat", "Sea_Lion"], noise, schedule=[3, 2, 2, 1], guidance=None, batch_size=1)
    assert model.decode(latents).shape == (2, 3, 16, 16)


def test_a_model_is_saved_and_exported_with_the_bytes_that_it_had(enter):
    enter(FIRST)
    xyzflow.load("model").save(Path("saved"))
    command("export", "model", "exported")
    for old, new in ("model", "saved"), ("export", "exported"):
        for path in Path(old).rglob("*.*"):
            assert path.name == "README.md" or path.read_bytes() == (new / path.relative_to(old)).read_bytes(), path


@pytest.mark.parametrize(
    ("commit", "unsent", "logged"), [(FIRST, "plug-in-distill", "adversarial"), (SECOND, "flux", "sd")], ids=RELEASES
)
def test_mlflow_keeps_its_runs_gets_the_unsent_one_and_serves_a_logged_model(
    enter, commit, unsent, logged, monkeypatch
):
    import mlflow

    finished = enter(commit)["finished"]
    run(*finished[unsent]["case"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('work/mlflow/mlflow.db').absolute()}")
    runs = {}
    for name, stage in finished.items():
        runs[name] = json.loads(Path(stage["path"], "manifest.json").read_text())["info"]["mlflow_run"]
        assert mlflow.get_run(runs[name]).info.status == "FINISHED"
    history = mlflow.MlflowClient().get_metric_history(runs[logged], "loss")
    assert max(point.step for point in history) == 6

    (stage, *_), path = finished[logged]["case"], finished[logged]["path"]
    mlflow.register_model(f"runs:/{runs[logged]}/{stage}", "student")
    images = mlflow.pyfunc.load_model("models:/student/1").predict(asked(commit, path), params={"seed": SEED})
    assert_same_images(images, path)


@pytest.mark.parametrize("commit", RELEASES)
def test_every_command_in_the_docs_is_still_understood(commit):
    root = get_command(app)
    assert len(INDEX[commit]["commands"]) > 20
    for name, *arguments in INDEX[commit]["commands"]:
        assert root.commands[name].make_context(name, arguments).params
        assert name != "bench" or parse_options(name, arguments)


def test_the_quick_commands_run_on_the_old_work(enter):
    finished = enter(FIRST)["finished"]
    evaluation, student = job(*finished["evaluate"]["case"][1:]), finished["adversarial"]["path"]
    assert "reuse" in command("plan", *evaluation, "--no-probe")
    command("export", student, "BEFORE")
    assert "No winner" in Path("BEFORE/README.md").read_text()
    assert "regression" in command("evaluate", *evaluation, "--with-inputs")
    assert student not in command("clean", *evaluation)
    command("verify", "work", "--repair")
    command("export", student, "OUT")
    assert "scored on 16 images" in Path("OUT/README.md").read_text()
    command("sample", "OUT", "--labels", "3,7", "--seed", 0, "--repeat", 2, "--out", "grid.gif")
    with Image.open("grid.gif") as animation:
        assert animation.n_frames == 16


def test_the_names_in_the_docs_and_in_deployments_still_import():
    stages = "prepare", "teacher", "generate", "distill", "adversarial", "evaluate", "generate_shards"
    flows = "end_to_end.pipeline", "studies.sweep", *(f"stages.{stage}" for stage in stages)
    for name in *(f"flows.{name}" for name in flows), "models.autoencoder.Autoencoder.load":
        assert callable(pkgutil.resolve_name(f"xyzflow.{name}"))
    assert len(INDEX[SECOND]["names"]) > 10 and all(map(pkgutil.resolve_name, INDEX[SECOND]["names"]))
    for program in "xyzflow.__main__", "xyzflow.pipeline.bench.__main__":
        assert importlib.util.find_spec(program)
