import json
import os
import shutil

import pytest

from xyzflow.storage.artifacts import Workdir
from xyzflow.storage.errors import StorageError


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model/vae").mkdir(parents=True)
    (tmp_path / "model/weights").write_bytes(b"w" * 100)
    (tmp_path / "model/vae/config.json").write_text("{}")
    return tmp_path / "model"


def progress(artifact):
    status = artifact.status()
    return status.state, status.done, status.total


def test_the_key_depends_on_the_settings_alone(workdir):
    key = workdir.artifact("distill", {"a": 1, "b": {"c": (1, 2)}}).key
    assert key == Workdir("s3://elsewhere/run").artifact("distill", {"b": {"c": [1, 2]}, "a": 1}).key
    assert key != workdir.artifact("distill", {"a": 1, "b": {"c": (2, 1)}}).key
    assert not workdir.folder.exists()


def test_differences_name_each_setting(workdir):
    old = workdir.artifact("distill", {"distill": {"lr": 0.001, "steps": 5}, "schedule": [5, 4]})
    new = workdir.artifact("distill", {"distill": {"lr": 0.002, "steps": 5}, "schedule": (5, 4), "seed": 1})
    assert old.differences(new) == ["distill.lr: 0.001 -> 0.002", "seed: null -> 1"]


def test_an_obsolete_setting_shows_only_if_nothing_else_differs(workdir):
    old = workdir.artifact("distill", {"lr": 1, "log_every": 5, "clip": None})
    assert old.differences(workdir.artifact("distill", {"lr": 2, "muon_lr": None})) == ["lr: 1 -> 2"]
    assert old.differences(workdir.artifact("distill", {"lr": 1, "muon_lr": None})) == ["log_every: 5 -> null"]


def test_a_group_that_one_side_lacks_is_one_difference(workdir):
    old = workdir.artifact("evaluate", {"models": {"teacher": {"model": "a", "steps": 50}}})
    new = workdir.artifact("evaluate", {"models": {"regression": {"model": "b"}}})
    assert old.differences(new) == ["models.regression: null -> set", "models.teacher: set -> null"]


def test_an_artifact_goes_from_running_to_complete(workdir, model):
    artifact = workdir.artifact("distill", {"lr": 1})
    assert artifact.manifest() is None
    with artifact.working(10):
        artifact.update(done=3, run="abc")
        artifact.update(loss=0.5)
        assert progress(artifact) == ("running", 3, 10)
        artifact.finish(model, best=7)
    assert progress(artifact) == ("complete", 10, 10)
    assert artifact.manifest().info == {"run": "abc", "loss": 0.5, "best": 7}
    assert set(artifact.manifest().files) == {"weights", "vae/config.json"}
    assert artifact.folder.read("weights") == b"w" * 100


def test_the_digest_follows_the_content_of_the_files(workdir, model):
    def digest(name):
        artifact = workdir.artifact("teacher", {"name": name})
        with artifact.working(1):
            artifact.finish(model)
        return artifact.manifest().digest

    first = digest("a")
    assert digest("b") == first
    (model / "weights").write_bytes(b"v" * 100)
    assert digest("c") != first


@pytest.mark.parametrize(
    ("error", "state"), [(ValueError("NaN"), "failed"), (KeyboardInterrupt(), "partial"), (SystemExit(1), "partial")]
)
def test_a_failure_is_recorded_and_an_interruption_is_not(workdir, error, state):
    artifact = workdir.artifact("distill", {})
    with pytest.raises(type(error)), artifact.working(10):
        raise error
    assert (artifact.status().state, artifact.status().error) == (state, "NaN" if state == "failed" else None)
    with artifact.working(10):
        pass
    assert artifact.status().state == "partial"


def test_a_higher_total_reopens_and_a_lower_one_does_not_shrink(workdir):
    artifact = workdir.artifact("distill", {})
    for total in (10, 5):
        with artifact.working(total):
            artifact.finish()
        assert progress(artifact) == ("complete", 10, 10)
    with artifact.working(20):
        assert not artifact.complete
    assert progress(artifact) == ("partial", 10, 20)


def test_finishing_claims_only_what_is_there(workdir, layout, generate):
    artifact, _ = generate(workdir, layout, 20)
    with artifact.working(60), pytest.raises(StorageError, match="shard 2"):
        artifact.finish()
    assert progress(artifact) == ("partial", 20, 60)
    assert generate(workdir, layout, 10)[1] == []
    assert progress(artifact) == ("complete", 20, 20)


def test_a_moved_work_directory_is_found_and_reused(workdir, tmp_path, model, layout, generate):
    generate(workdir, layout, 20)
    teacher, failed = workdir.artifact("teacher", {"lr": 1}), workdir.artifact("distill", {})
    with teacher.working(1):
        teacher.finish(model)
    with pytest.raises(StorageError), failed.working(1):
        failed.folder.read("nothing")
    workdir.folder.write("mlflow/artifacts/x", b"")
    assert not any(str(tmp_path).encode() in workdir.folder.read(name) for name in workdir.folder.files())
    moved = Workdir(shutil.move(workdir.folder.path, tmp_path / "moved"))
    assert [artifact.stage for artifact in moved.artifacts()] == ["generate", "teacher", "distill"]
    assert moved.artifacts("teacher")[0].settings == {"lr": 1}
    assert str(moved) in moved.artifacts("distill")[0].status().error
    assert moved.artifact("teacher", {"lr": 1}).complete
    assert generate(moved, layout, 20)[1] == []


def test_check_names_a_damaged_file_and_the_repair(workdir, model, harm):
    artifact = workdir.artifact("teacher", {})
    with artifact.working(1):
        artifact.finish(model)
    artifact.check()
    harm(artifact.folder.path / "weights")
    with pytest.raises(StorageError, match=f"weights .*xyzflow verify {workdir} --repair"):
        artifact.check()


def test_a_newer_manifest_is_refused(workdir):
    artifact = workdir.artifact("teacher", {})
    artifact.update()
    artifact.folder.write("manifest.json", json.dumps({"version": 2}).encode())
    with pytest.raises(StorageError, match=r"version 2.*Upgrade"):
        artifact.manifest()


def test_a_second_process_is_told_who_holds_it_until_that_one_is_killed(workdir, holder):
    artifact, process = workdir.artifact("distill", {}), holder(workdir)
    for shared in (False, True):
        with pytest.raises(StorageError, match=f"held by process {process.pid} on"), artifact.working(10, shared):
            pass
    assert progress(artifact) == ("running", 4, 10)
    process.kill()
    process.wait()
    assert progress(artifact) == ("partial", 4, 10)
    with artifact.working(10):
        artifact.finish()
    assert artifact.folder.files().keys() == {"manifest.json"}


def test_shared_workers_come_in_together_but_claim_different_pieces(workdir, holder):
    artifact, process = workdir.artifact("distill", {}), holder(workdir, shared=True)
    with pytest.raises(StorageError, match="held by"), artifact.working(10):
        pass
    with artifact.working(10, shared=True):
        with artifact.claim("3") as three, artifact.claim("30") as thirty:
            assert (three, thirty) == (False, True)
        process.kill()
        process.wait()
        with artifact.claim("3") as three:
            assert three


def test_a_forked_child_does_not_keep_a_killed_parent_running(workdir, spawn):
    code = """
        import os, sys
        from xyzflow.storage.artifacts import Workdir
        with Workdir(sys.argv[1]).artifact("distill", {}).working(10):
            if os.fork() == 0:
                print(os.getpid(), flush=True)
            sys.stdin.read()
            os._exit(0)
    """
    parent = spawn(code, workdir)
    child = int(parent.stdout.readline())
    assert workdir.artifact("distill", {}).status().state == "running"
    parent.kill()
    parent.wait()
    os.kill(child, 0)  # still there, until its stdin closes
    assert workdir.artifact("distill", {}).status().state == "partial"


def test_racing_processes_lose_no_update(workdir, spawn):
    code = """
        import sys
        from xyzflow.storage.artifacts import Workdir
        artifact = Workdir(sys.argv[1]).artifact("generate", {})
        print(flush=True)
        sys.stdin.readline()
        with artifact.working(10, shared=True):
            for i in range(25):
                artifact.update(**{f"{sys.argv[2]}-{i}": i})
            artifact.finish()
    """
    workers = [spawn(code, workdir, name) for name in "abcd"]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0] * 4
    manifest = workdir.artifact("generate", {}).manifest()
    assert (manifest.complete, len(manifest.info)) == (True, 100)


def test_status_and_verify_import_no_numerical_library(workdir, layout, generate, spawn):
    generate(workdir, layout, 20)
    code = """
        import sys
        from xyzflow.storage.artifacts import Workdir
        from xyzflow.storage.verify import verify
        done = Workdir(sys.argv[1]).artifacts()[0].status().done
        print(done, verify(sys.argv[1]), {"numpy", "torch", "zarr", "fsspec"} & set(sys.modules))
    """
    assert spawn(code, workdir).stdout.read() == "20 [] set()\n"


def test_recorded_settings_can_change_under_the_same_key(workdir, model):
    artifact = workdir.artifact("teacher", {"classes": ["a"]})
    with artifact.working(1):
        artifact.finish(model)
    artifact.record_settings({"classes": ("b",)})
    (found,) = workdir.artifacts()
    assert (found.key, found.settings, found.complete) == (artifact.key, {"classes": ["b"]}, True)
