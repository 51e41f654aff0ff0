"""What release 0.2.0 (commit b27a095) stored, and what its docs showed, still works. See fixtures/released/make.py."""

import importlib.util
import json
import logging
import pkgutil
import runpy
import sqlite3
import tarfile
from contextlib import closing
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
from xyzflow.pipeline.bench.options import parse_options
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage
from xyzflow.storage.verify import verify

FIXTURES = Path(__file__).parent / "fixtures" / "released"
ARCHIVE = FIXTURES / "b27a095.tar.xz"
make = runpy.run_path(str(FIXTURES / "make.py"))
outcome = make["outcome"]
with tarfile.open(ARCHIVE) as archive:
    INDEX = json.load(archive.extractfile("index.json"))
FINISHED, STOPPED, LABELS, SEED = (INDEX[key] for key in ("finished", "stopped", "labels", "seed"))


def unpack(folder):
    """As if the work directory had been moved here."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    dump = folder / "work" / "mlflow" / "mlflow.sql"
    with closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
        database.executescript(dump.read_text().replace(make["PLACE"], str(folder / "before")))
    dump.unlink()
    return folder


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))


def run(stage, config, *overrides):
    return run_stage(stage, Job.open(config, "work", overrides))


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_same_images(images, model):
    """Another processor may round a pixel the other way."""
    np.testing.assert_allclose(np.asarray(images, float), np.load("expected/samples.npz")[model], atol=1)


def test_the_work_directory_verifies_and_lists_its_stages():
    assert verify("work") == []
    states = {row["path"]: row["state"] for row in json.loads(command("status", "work", "--json"))}
    for cases, state in (FINISHED, "complete"), (STOPPED, "partial"):
        assert {states[str(Path(case["path"]).absolute())] for case in cases.values()} == {state}


def test_finished_stages_are_reused_where_they_lie():
    every_key = {"case": ["evaluate", "inputs/every-key.yaml"], "path": FINISHED["evaluate"]["path"]}
    for name, finished in (FINISHED | {"every key": every_key}).items():
        result = run(*finished["case"])
        assert (result.action, Path(result.path)) == ("reused", Path(finished["path"]).absolute()), name
    assert verify("work") == []
    for model in np.load("expected/samples.npz"):
        assert_same_images(xyzflow.load(model).sample(LABELS, seed=SEED), model)


@pytest.mark.parametrize("name", ["zarr", "webdataset"])
def test_a_stopped_store_keeps_its_shard_and_ends_with_the_same_trajectories(name):
    folder = Path(STOPPED[name]["path"]).absolute()
    kept = {path: path.stat().st_mtime for path in folder.glob("states/**/*") if path.is_file()}
    kept.pop(folder / "states" / "zarr.json", None)
    assert Path(run(*STOPPED[name]["case"]).path) == folder
    assert kept and kept == {path: path.stat().st_mtime for path in kept}
    np.testing.assert_allclose(outcome(folder)["states"], np.load(f"expected/{name}.npz")["states"], atol=5e-3)
    assert verify("work") == []


@pytest.mark.parametrize("name", [name for name, stopped in STOPPED.items() if stopped["case"][0] != "generate"])
def test_stopped_training_goes_on_from_its_checkpoint_to_the_same_weights(name, caplog):
    folder, expected = Path(STOPPED[name]["path"]).absolute(), np.load(f"expected/{name}.npz")["weights"]
    way = np.linalg.norm(expected - outcome(folder)["weights"])
    with caplog.at_level(logging.INFO, "xyzflow"):
        assert Path(run(*STOPPED[name]["case"]).path) == folder
    assert f"from step {STOPPED[name]['step']}" in caplog.text
    assert np.linalg.norm(expected - outcome(folder)["weights"]) < 0.02 * way
    assert verify("work") == []


def test_an_export_samples_the_same_images_every_documented_way():
    from xyzflow.models.diffusers_pipeline import XYZFlowPipeline

    model = xyzflow.load("export", device="cpu", dtype=torch.float32)
    assert_same_images(model.sample(LABELS, seed=SEED), "model")
    for pipe in DiffusionPipeline.from_pretrained("export", trust_remote_code=True), XYZFlowPipeline.from_model(model):
        images = pipe(class_labels=LABELS, generator=torch.Generator().manual_seed(SEED)).images
        assert_same_images(np.stack(images).transpose(0, 3, 1, 2), "model")
    noise = torch.randn(2, *model.grid.shape)
    latents = model.sample_latents(["cat", "Sea_Lion"], noise, schedule=[3, 2, 2, 1], guidance=None, batch_size=1)
    assert model.decode(latents).shape == (2, 3, 16, 16)


def test_a_model_is_saved_and_exported_with_the_bytes_that_it_had():
    xyzflow.load("model").save(Path("saved"))
    command("export", "model", "exported")
    for old, new in ("model", "saved"), ("export", "exported"):
        for path in Path(old).rglob("*.*"):
            assert path.name == "README.md" or path.read_bytes() == (new / path.relative_to(old)).read_bytes(), path


def test_mlflow_keeps_its_runs_gets_the_unsent_one_and_serves_a_logged_model(monkeypatch):
    import mlflow

    run(*FINISHED[make["UNSENT"]]["case"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('work/mlflow/mlflow.db').absolute()}")
    runs = {}
    for name, finished in FINISHED.items():
        runs[name] = json.loads(Path(finished["path"], "manifest.json").read_text())["info"]["mlflow_run"]
        assert mlflow.get_run(runs[name]).info.status == "FINISHED"
    assert [point.step for point in mlflow.MlflowClient().get_metric_history(runs["distill"], "loss")] == [
        5,
        10,
        15,
        20,
    ]
    mlflow.register_model(f"runs:/{runs['adversarial']}/adversarial", "digits")
    images = mlflow.pyfunc.load_model("models:/digits/1").predict(LABELS, params={"seed": SEED})
    assert_same_images(images, FINISHED["adversarial"]["path"])


def test_every_command_in_the_docs_is_still_understood():
    root = get_command(app)
    assert len(INDEX["commands"]) > 20
    for name, *arguments in INDEX["commands"]:
        assert root.commands[name].make_context(name, arguments).params
        assert name != "bench" or parse_options(name, arguments)


def test_the_quick_commands_run_on_the_old_work():
    _, config, *overrides = FINISHED["evaluate"]["case"]
    job = [config, "--workdir", "work", *(word for override in overrides for word in ("--set", override))]
    student = FINISHED["adversarial"]["path"]
    assert "reuse" in command("plan", *job, "--no-probe")
    assert "regression" in command("evaluate", *job, "--with-inputs")
    assert student not in command("clean", *job)
    command("verify", "work", "--repair")
    command("export", student, "OUT")
    assert "scored on 16 images" in Path("OUT/README.md").read_text()
    command("sample", "OUT", "--labels", "3,7", "--seed", 0, "--repeat", 2, "--out", "grid.gif")
    with Image.open("grid.gif") as animation:
        assert animation.n_frames == 16


def test_the_names_in_the_docs_and_in_deployments_still_import():
    stages = "prepare", "teacher", "generate", "distill", "adversarial", "evaluate", "generate_shards"
    flows = "end_to_end.pipeline", "studies.sweep", *(f"stages.{stage}" for stage in stages)
    models = "teachers.base.Teacher", "autoencoder.Autoencoder.load"
    for name in *(f"flows.{name}" for name in flows), *(f"models.{name}" for name in models):
        assert callable(pkgutil.resolve_name(f"xyzflow.{name}"))
    for program in "xyzflow.__main__", "xyzflow.flows.deployments", "xyzflow.pipeline.bench.__main__":
        assert importlib.util.find_spec(program)
