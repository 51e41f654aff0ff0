import errno
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from xyzflow.cli import app
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage
from xyzflow.storage.artifacts import Artifact, Workdir
from xyzflow.storage.errors import StorageError
from xyzflow.storage.folder import Folder


def clean(workdir, *overrides, config="smoke", options=()):
    changes = [word for override in overrides for word in ("--set", override)]
    words = ["clean", str(config), "--workdir", str(workdir), *changes, *options, "--delete"]
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()}


def older(workdir, stage):
    """The folder of a finished artifact that other settings made."""
    (own,) = Workdir(workdir).artifacts(stage)[:1]
    other = Workdir(workdir).artifact(stage, own.settings | {"seed": 99, "images": 99})
    shutil.copytree(own.folder.path, other.folder.path)
    manifest = own.manifest()
    manifest.settings, manifest.created = other.settings, "2100"
    manifest.write(other.folder)
    return other.folder.path


@pytest.mark.parametrize(
    "slip", ["teacher.lr=3e-4", "generate.steps=40", "distill.steps=40", "adversarial.lr=0.002", "adversarial.steps=0"]
)
def test_a_mistyped_setting_costs_no_work(trained, slip):
    before = files(trained)
    assert f"{slip.partition('.')[0]} keeps" in clean(trained, slip)
    assert files(trained) == before


def test_a_study_that_has_not_run_keeps_the_stages_that_its_cells_have_yet_to_finish(trained, tmp_path):
    (tmp_path / "study.yaml").write_text("grid: {distill.lr: [0.002, 0.003]}")
    store, student = older(trained, "generate"), older(trained, "distill")
    clean(trained, options=["--study", str(tmp_path / "study.yaml")])
    assert (store.exists(), student.exists()) == (False, True)


def test_an_unfinished_folder_is_listed_with_its_progress(trained):
    finished, (own,) = older(trained, "teacher"), Workdir(trained).artifacts("distill")
    with Workdir(trained).artifact("distill", own.settings | {"seed": 99}).working(900) as begun:
        begun.update(341)
    lines = clean(trained)
    assert f"{begun.folder}  partial, 341/900; settings differ" in lines
    assert f"{finished}  settings differ" in lines


def test_older_work_stays_while_the_configs_own_is_damaged(trained):
    (own,) = trained.glob("adversarial/*/model.safetensors")
    old = older(trained, "adversarial")
    own.write_bytes(own.read_bytes()[:-1])
    assert "own is damaged" in clean(trained)
    assert (old / "model.safetensors").exists()


def test_every_stage_loses_its_older_work_and_none_of_the_users_files(trained, tmp_path):
    before = files(trained)
    old = {stage: older(trained, stage) for stage in ("prepare", "teacher", "generate", "distill", "adversarial")}
    step = max((old["teacher"] / "checkpoints").glob("step-*"))
    theirs = [old["teacher"] / name for name in ("notes.txt", "plots/a.png", "leases/rent.txt", "images/000000.tar")]
    theirs += [step / "ema.safetensors", step.parent / "best/checkpoint.json", trained / "teacher/notes.txt"]
    theirs += [old["prepare"] / "images/000099.tar", old["generate"] / "records/mine.json"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    shutil.copytree(old["distill"], backup := trained / "backup" / old["distill"].name)
    shutil.move(old["generate"] / "states", elsewhere := tmp_path / "states")
    (link := old["generate"] / "states").symlink_to(elsewhere)
    linked, saved = files(elsewhere), {f"backup/{backup.name}/{name}" for name in files(backup)}

    assert "no record of writing" in clean(trained)
    assert files(trained) == before | saved | {str(path.relative_to(trained)) for path in [*theirs, link]}
    assert files(elsewhere) == linked
    assert not old["distill"].exists()


def test_an_artifact_behind_a_link_stays_whole(trained, tmp_path):
    old = older(trained, "teacher")
    old.symlink_to(shutil.move(old, tmp_path / "shared"))
    before = files(tmp_path / "shared")
    assert "a link leads there" in clean(trained)
    assert (old.is_symlink(), files(tmp_path / "shared")) == (True, before)


def test_any_path_that_the_config_names_is_in_use(trained, tmp_path, monkeypatch):
    old = older(trained, "prepare")
    before = files(old)
    (tmp_path / "link").symlink_to(old / "images")
    (tmp_path / "farm/a").mkdir(parents=True)
    (tmp_path / "farm/a/0.tar").symlink_to(old / "images/000000.tar")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    unopened = "distill.lr=0.002"  # evaluate's key stays unknown, so the values need not be images
    for value in (
        old / "images",
        f"file://{old}/images",
        f"s3://bucket/run/prepare/{old.name}/images",
        "link",
        "~/link/{000000..000002}.tar",
        "link/000000.tar:function",
        "farm",
        "trained/prepare/*/images/*.tar",
        "trained/prepare",
    ):
        settings = f"evaluate.others={json.dumps({'theirs': str(value)})}"
        assert "names a path there" in clean(trained, unopened, settings), value
    assert "names a path there" in clean(trained, unopened, "evaluate.reference=link")
    assert files(old) == before

    (old / "images/run.yaml").write_text("preset: smoke")
    assert "names a path there" in clean(trained, config="link/run.yaml")
    clean(trained, unopened, f"evaluate.reference={tmp_path}")  # it only holds the work directory
    assert files(old) == {"images/run.yaml"}


def test_mlflows_copy_goes_with_its_model_unless_the_config_names_it(trained, tmp_path):
    def copies(workdir):
        return set(workdir.glob("mlflow/**/model.safetensors"))

    before, change = copies(trained), "adversarial.steps=4"
    run_stage("adversarial", Job.open("smoke", str(trained), [change]))
    (new,) = copies(trained) - before
    named = Path(shutil.copytree(trained, tmp_path / "named"))
    clean(trained)
    assert copies(trained) == before
    assert "Deleted" in clean(named, f"adversarial.resnet={named / new.parent.relative_to(trained)}")
    assert len(copies(named)) == len(before) + 1


def test_no_stage_can_take_an_artifact_while_it_is_deleted(trained, monkeypatch):
    old = older(trained, "adversarial")
    artifact, unlink, refused = Artifact(Folder(trained), "adversarial", old.name, {}), Path.unlink, []

    def watched(path, **options):
        if path.parent == old and path.name in ("model.safetensors", "manifest.json"):
            with pytest.raises(StorageError, match="held by"), artifact.working(6):
                pass
            refused.append(path.name)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", watched)
    clean(trained)
    assert (refused, old.exists()) == (["model.safetensors", "manifest.json"], False)


def test_a_failed_read_deletes_nothing(trained, monkeypatch):
    older(trained, "generate")
    older(trained, "teacher")
    before, entries = files(trained), Folder.entries

    def failing(folder):
        if folder.name.startswith("step-"):
            raise StorageError(f"Cannot list {folder}: {errno.errorcode[errno.EIO]}")
        return entries(folder)

    monkeypatch.setattr(Folder, "entries", failing)
    with pytest.raises(StorageError, match="Cannot list"):
        clean(trained)
    assert files(trained) == before
