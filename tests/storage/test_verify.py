import errno
import os
import shutil

import pytest
import torch

from xyzflow.storage.artifacts import Workdir
from xyzflow.storage.checkpoints import Checkpoints
from xyzflow.storage.errors import StorageError
from xyzflow.storage.verify import verify


def train(workdir, tmp_path):
    artifact = workdir.artifact("distill", {})
    (tmp_path / "model").mkdir(exist_ok=True)
    for name in ("weights", "config.json"):
        (tmp_path / "model" / name).write_text(name)
    with artifact.working(2):
        for step in (1, 2):
            Checkpoints(artifact.folder / "checkpoints").save(step, {"w": torch.ones(50)}, {})
        artifact.finish(tmp_path / "model")
    return artifact


def test_damage_to_any_file_of_a_store_is_found_and_a_rerun_restores_it(workdir, layout, generate, harm, tmp_path):
    original = generate(workdir, layout, 11)[0].folder
    expected = {name: original.read(name) for name in original.files(exclude=["manifest.json"])}
    for number, name in enumerate(expected):
        copy = Workdir(shutil.copytree(workdir.folder.path, tmp_path / str(number)))
        harm(copy.artifacts()[0].folder.path / name)
        assert len(verify(copy, repair=True)) == 1, name
        assert (verify(copy), copy.artifacts()[0].status().state) == ([], "partial"), name
        artifact, made = generate(copy, layout, 11)
        assert made in ([[]] if name.endswith(("zarr.json", "store.json")) else [[*range(8)], [8, 9, 10]]), name
        assert {name: artifact.folder.read(name) for name in artifact.folder.files(["manifest.json"])} == expected


def test_a_shard_copied_over_another_is_found(workdir, layout, generate):
    first, second = sorted((generate(workdir, layout, 16)[0].folder.path / "states").glob("[c0]*"))
    shutil.copy(first, second)
    assert [(damage.path, damage.problem) for damage in verify(workdir)] == [
        (str(second), "shard 1 fails its checksum")
    ]


def test_an_unreadable_manifest_costs_no_shard(workdir, layout, generate, flip):
    artifact, _ = generate(workdir, layout, 20)
    flip(artifact.folder.path / "manifest.json")
    assert "xyzflow verify" in workdir.artifacts()[0].status().error
    assert [damage.path for damage in verify(workdir, repair=True)] == [f"{artifact.folder}/manifest.json"]
    assert generate(workdir, layout, 20)[1] == []
    assert artifact.complete


def test_a_damaged_model_file_reopens_its_artifact_and_spares_the_rest(workdir, tmp_path, harm):
    artifact = train(workdir, tmp_path)
    before = artifact.folder.files().keys()
    harm(artifact.folder.path / "weights")
    assert [damage.path for damage in verify(workdir, repair=True)] == [f"{artifact.folder}/weights"]
    assert before - artifact.folder.files().keys() == {"weights"}
    assert (artifact.complete, verify(workdir)) == (False, [])
    train(workdir, tmp_path).check()


def test_a_damaged_checkpoint_goes_and_the_finished_model_stays(workdir, tmp_path, harm):
    artifact = train(workdir, tmp_path)
    checkpoints = Checkpoints(artifact.folder / "checkpoints")
    harm(next(checkpoints.at(2).path.glob("*.safetensors")))
    assert [damage.path for damage in verify(workdir, repair=True)] == [str(checkpoints.at(2))]
    assert (checkpoints.steps(), artifact.complete) == ([1], True)


def test_what_a_live_process_holds_is_left_alone(workdir, tmp_path, holder, flip, caplog):
    artifact = train(workdir, tmp_path)
    flip(artifact.folder.path / "weights")
    process = holder(workdir)
    assert verify(workdir, repair=True) == []
    assert "is being written" in caplog.text
    assert artifact.folder.exists("weights")
    process.kill()
    process.wait()
    with artifact.claim("3"):
        assert verify(workdir, repair=True) == []
    assert len(verify(workdir)) == 1


@pytest.mark.parametrize("pattern", ["manifest.json", "checkpoints/*2/checkpoint.json"])
def test_a_newer_format_is_refused_and_not_repaired_away(workdir, tmp_path, pattern):
    path = next(train(workdir, tmp_path).folder.path.glob(pattern))
    path.write_text('{"version": 2}')
    with pytest.raises(StorageError, match="Upgrade"):
        verify(workdir, repair=True)
    assert path.exists()


def test_a_mistyped_work_directory_does_not_pass(workdir):
    with pytest.raises(StorageError, match="does not exist"):
        verify(workdir)


@pytest.mark.parametrize("place", ["snapshots", "evaluate"])
@pytest.mark.parametrize(
    "content",
    [b'{"files": ["a.csv"]}', b'{"version": 3}', b'{"version": 1, "stage": "evaluate"}', b"[]", b"", b"\xff\x00"],
)
def test_another_programs_manifest_in_a_work_directory_is_left_alone(workdir, tmp_path, place, content):
    artifact = train(workdir, tmp_path)
    theirs = workdir.folder / place / "202612311200"
    theirs.write("manifest.json", content)
    theirs.write("a.csv", b"1")
    assert verify(workdir, repair=True) == []
    assert theirs.list() == ["a.csv", "manifest.json"]
    assert [found.key for found in workdir.artifacts()] == [artifact.key]


@pytest.mark.parametrize("harm", ["emptied", "cut short", "bit flipped"], indirect=True)
def test_our_own_damaged_manifest_is_repaired_also_in_a_copy_without_empty_folders(workdir, tmp_path, harm):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/results.json").write_text("{}")
    artifact = workdir.artifact("evaluate", {"seed": 0})
    with artifact.working(1):
        artifact.finish(tmp_path / "results")
    (artifact.folder.path / "leases").rmdir()
    harm(path := artifact.folder.path / "manifest.json")
    assert [damage.path for damage in verify(workdir, repair=True)] == [str(path)]
    assert (path.exists(), artifact.folder.exists("results.json"), verify(workdir)) == (False, True, [])


def test_a_repair_spares_a_users_files_whatever_their_names(workdir, tmp_path, flip):
    artifact = train(workdir, tmp_path)
    theirs = {"store.json", "records/1.json", "leases/rent.txt", "checkpoints/step-000000002/ema.safetensors"}
    flip(next(artifact.folder.path.glob("checkpoints/*2/*.safetensors")))
    for name in theirs:
        artifact.folder.write(name, b"mine")
    assert len(verify(workdir, repair=True)) == 1
    assert theirs <= artifact.folder.files().keys()
    assert (artifact.status().state, verify(workdir)) == ("complete", [])


def test_a_read_that_stops_at_a_bad_block_deletes_nothing(workdir, layout, generate, monkeypatch):
    artifact, _ = generate(workdir, layout, 20)
    before, pread = artifact.folder.files(), os.pread

    def up_to_the_bad_block(descriptor, length, start):
        if start >= 100:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return pread(descriptor, min(length, 100 - start), start)

    monkeypatch.setattr(os, "pread", up_to_the_bad_block)
    with pytest.raises(StorageError, match="Input/output error"):
        verify(workdir, repair=True)
    assert (artifact.folder.files(), artifact.complete) == (before, True)


def test_shards_on_a_disk_that_is_not_mounted_keep_their_records(workdir, layout, generate, tmp_path):
    artifact, _ = generate(workdir, layout, 20)
    states = artifact.folder.path / "states"
    states.rename(tmp_path / "away")
    states.symlink_to(tmp_path / "mounted")
    with pytest.raises(StorageError, match="leads nowhere"):
        verify(workdir, repair=True)
    (tmp_path / "away").rename(tmp_path / "mounted")
    assert (artifact.complete, verify(workdir)) == (True, [])
