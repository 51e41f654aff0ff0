import json
import subprocess
import sys

import pytest
from PIL import Image
from typer.testing import CliRunner

from xyzflow.cli import app
from xyzflow.models.errors import ModelError
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.job import Job
from xyzflow.storage.errors import StorageError


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def process(*words, flags=()):
    return subprocess.run([sys.executable, *flags, "-m", "xyzflow", *map(str, words)], capture_output=True, text=True)


def test_status_lists_the_stages_oldest_first_and_its_paths_are_models(trained, tmp_path):
    rows = json.loads(command("status", trained, "--json").stdout)
    assert [(row["stage"], row["state"], row["done"], row["total"]) for row in rows] == [
        ("prepare", "complete", 200, 200),
        ("teacher", "complete", 20, 20),
        ("generate", "complete", 64, 64),
        ("distill", "complete", 20, 20),
        ("adversarial", "complete", 6, 6),
    ]
    for row in rows[1], rows[3], rows[4]:
        command("sample", row["path"], "--labels", "3,7", "--seed", 0, "--out", tmp_path / "new" / "grid.png")
        with Image.open(tmp_path / "new" / "grid.png") as picture:
            assert picture.width == 2 * 50 < 2 * picture.height  # with the classes' names


def test_verify_exits_1_on_damage_and_names_the_file(trained):
    assert command("verify", trained).exit_code == 0
    weights = next(trained.glob("distill/*/model.safetensors"))
    expected = weights.read_bytes()
    weights.write_bytes(expected[:-1])
    result = command("verify", trained)
    assert (result.exit_code, str(weights) in result.stdout) == (1, True)
    command("verify", trained, "--repair")
    command("distill", "smoke", "--workdir", trained)
    assert weights.read_bytes() == expected


def test_clean_deletes_only_when_told_to_and_once_the_configs_own_work_exists(trained):
    job = "smoke", "--workdir", trained, "--set", "adversarial.steps=4"
    (old,) = trained.glob("adversarial/*")
    assert "adversarial keeps" in command("clean", *job, "--delete").stdout
    command("adversarial", *job)
    assert str(old) in command("clean", *job).stdout
    assert old.exists()
    command("clean", *job, "--delete")
    assert not old.exists()
    assert len(json.loads(command("status", trained, "--json").stdout)) == 5


def test_another_programs_folder_is_no_work_directory(tmp_path):
    snapshot = tmp_path / "snapshots/202612311200"
    snapshot.mkdir(parents=True)
    (snapshot / "manifest.json").write_text('{"files": ["a.csv"]}')
    for words in ["verify", tmp_path, "--repair"], ["clean", "smoke", "--workdir", tmp_path, "--delete"]:
        with pytest.raises(StorageError, match="not a work directory"):
            command(*words)
    assert command("status", tmp_path, "--json").stdout == "[]\n"
    assert sorted(tmp_path.rglob("*")) == [snapshot.parent, snapshot, snapshot / "manifest.json"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "digit", "--workdir", "unused"], "Did you mean digits?"),
        (["status", "no/such/folder"], "does not exist"),
        (["sample", "x", "--out", "grid.txt"], "must end in .png"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(words, message):
    result = process(*words)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_help_and_status_import_nothing_heavy(trained):
    for words in ["--help"], ["status", trained]:
        result = process(*words, flags=["-X", "importtime"])
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0
        assert "typer" in imported
        assert not imported & {"torch", "numpy", "zarr", "mlflow", "prefect", "diffusers"}


def test_a_printed_command_leaves_out_only_the_overrides_that_later_ones_replace(tmp_path):
    kept = ["distill={steps: 7}", "distill={lr: 0.5}", "distill=", "compute.fan_out=1"]
    job = Job.open("smoke", str(tmp_path), ["compute.fan_out=2", *kept])
    assert job.arguments()[4::2] == kept and Job.open("smoke", str(tmp_path), kept).config == job.config


def test_status_tells_two_runs_of_a_stage_apart(trained):
    command("distill", "smoke", "--workdir", trained, "--set", "distill.steps=21")
    assert command("status", trained).stdout.splitlines()[-1].endswith("distill.steps: 20 -> 21")


def test_clean_refuses_a_config_that_made_nothing_here(trained):
    with pytest.raises(PipelineError, match="was made with this config"):
        command("clean", "digits", "--workdir", trained, "--delete")
    assert list(trained.glob("prepare/*/manifest.json"))


def test_a_missing_imagenet_teacher_points_to_the_import_and_not_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=r"no folder teachers/xar-b.*import-xar"):
        command("teacher", "imagenet-b", "--workdir", "runs")
