import re
import resource
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import xyzflow
from xyzflow import cli
from xyzflow.models.errors import ModelError
from xyzflow.pipeline.errors import USER_ERRORS
from xyzflow.pipeline.reporting.pictures import picture_grid
from xyzflow.storage.artifacts import Workdir

from ..models.files.rule_checkpoints import write_checkpoint
from ..models.small_models import model as small_model


def command(*words):
    return CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)


@contextmanager
def files_limited_to(size):
    """The system cuts a longer write short, as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_sample_says_how_a_teacher_is_guided_and_how_to_get_the_rows_guidance(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("xyzflow.pipeline.model_source.best_dtype", lambda device: None)
    (teacher,), out = Workdir(trained).artifacts("teacher"), tmp_path / "grid.png"

    def note(model, *more):
        result = command("sample", model, "--labels", 3, "--out", out, *more)
        assert result.stdout == f"{out}\n"
        return result.stderr

    assert re.search(r"guidance 1 \(unguided\).*add --guidance 1\.3$", note(teacher.folder))
    assert "uses its generate.guidance" in note(shutil.copytree(teacher.folder.path, tmp_path / "copy"))
    assert note(*trained.glob("distill/*")) == ""

    row = {"model": teacher.manifest().digest, "generate.guidance": [1, 1.5, 2, 2.5]}
    with Workdir(trained).artifact("evaluate", {"evaluate.models": {"teacher": row}}).working(1):
        option = note(teacher.folder).split()[-2:]
    assert note(teacher.folder, *option) == "Sampling this teacher with guidance 1,1.5,2,2.5.\n"
    expected = picture_grid(xyzflow.load(teacher.folder.path).sample([3], guidance=row["generate.guidance"]), 1, "3")
    with Image.open(out) as picture:
        np.testing.assert_allclose(np.asarray(picture, float), np.asarray(expected), atol=1)


@pytest.mark.parametrize(("channels", "name"), [(4, "grid.png"), (16, "grid.gif")])
def test_sample_refuses_latents_that_nothing_can_decode(tmp_path, channels, name):
    small_model(channels=channels).save(tmp_path / "model")
    with pytest.raises(ModelError, match=f"{channels} channels and has no autoencoder.*--vae"):
        command("sample", tmp_path / "model", "--out", tmp_path / name)


@pytest.mark.parametrize("name", ["grid.png", "grid.jpg", "grid.gif"])
def test_a_picture_that_does_not_fit_leaves_the_earlier_one(tmp_path, name):
    small_model().save(tmp_path / "model")
    out = tmp_path / "pictures" / name
    command("sample", tmp_path / "model", "--labels", "cat", "--out", out)
    earlier = out.read_bytes()
    with pytest.raises(USER_ERRORS, match=re.escape(str(out.parent))), files_limited_to(100):
        command("sample", tmp_path / "model", "--labels", "dog", "--out", out)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [earlier]


def test_a_model_that_does_not_fit_leaves_nothing(tmp_path, reference):
    small_model().save(tmp_path / "model")
    checkpoint, out = write_checkpoint(reference / "keys.json", "tiny", tmp_path / "xar.pth"), tmp_path / "disk" / "out"
    command("export", tmp_path / "model", tmp_path / "fits")  # its imports may write caches
    for words in ("export", tmp_path / "model"), ("import-xar", checkpoint):
        with pytest.raises(ModelError, match=f"free space.* in {re.escape(str(out.parent))},"), files_limited_to(9000):
            command(*words, out)
        assert not list(out.parent.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_that_no_command_explains_is_still_a_message(monkeypatch):
    monkeypatch.setattr(cli, "app", lambda **_: Path("/dev/full").write_text("lost"))
    with pytest.raises(SystemExit, match=r"Error: A disk is full.*Free some space"):
        cli.main()
    monkeypatch.setattr(cli, "app", lambda **_: Path("/dev/full/file").write_text("lost"))
    with pytest.raises(NotADirectoryError):
        cli.main()
