import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zarr

from tests.s3_server import s3_server
from xyzflow.storage import leases
from xyzflow.storage.artifacts import Workdir
from xyzflow.storage.checkpoints import Checkpoints
from xyzflow.storage.deletion import delete_artifact
from xyzflow.storage.errors import MissingError, StorageError
from xyzflow.storage.folder import Folder
from xyzflow.storage.trajectories import Layout, TrajectoryStore
from xyzflow.storage.verify import verify

LARGE = Layout((16, 16, 16), (0, 50), (1.0, 0.0), 32)  # shards of 0.5 MB


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def remote(s3):
    return Workdir(s3.url())


@pytest.fixture
def impatient(monkeypatch):
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)


def test_files_behave_as_on_a_disk(remote):
    folder = remote.folder / "my run [1]"
    assert (folder.exists(), folder.list()) == (False, [])
    folder.write("a/b", b"12345")
    folder.write("ab", b"")
    assert (folder.files(), folder.read("ab"), folder.exists("a")) == ({"a/b": 5, "ab": 0}, b"", True)
    assert folder.read_ranges([("a/b", 1, 2), ("a/b", 4, 9), ("a/b", 7, 1), ("no", 0, 1)]) == [b"23", b"5", b"", b""]
    folder.remove("a/b")
    assert folder.files() == {"ab": 0}
    with pytest.raises(MissingError):
        folder.read("a/b")


def test_a_work_directory_copied_to_s3_is_reused_extended_and_repaired(workdir, remote, layout, generate, truth):
    generate(workdir, layout, 11)
    remote.folder.upload(workdir.folder.path)
    assert remote.artifacts()[0].status().state == "complete"
    artifact, made = generate(remote, layout, 20)
    assert made == list(range(11, 20))
    name = f"states/{(artifact.folder / 'states').list()[1]}"
    artifact.folder.write(name, artifact.folder.read(name)[:300])
    with pytest.raises(StorageError, match=f"shard 1.*xyzflow verify {remote} --repair"):
        TrajectoryStore.open(artifact.folder).read(np.arange(20))
    assert [damage.path for damage in verify(remote, repair=True)] == [f"{artifact.folder}/{name}"]
    assert generate(remote, layout, 20)[1] == list(range(8, 16))
    expected = truth[0][:20].astype(np.float16)
    np.testing.assert_array_equal(TrajectoryStore.open(artifact.folder).read(np.arange(20))[0], expected)
    if layout.format == "zarr":
        np.testing.assert_array_equal(zarr.open(str(artifact.folder), mode="r")["states"][:], expected)


def test_models_and_checkpoints_make_the_round_trip(remote, tmp_path):
    artifact = remote.artifact("distill", {})
    checkpoints = Checkpoints(artifact.folder / "checkpoints")
    (tmp_path / "weights").write_bytes(b"w")
    with artifact.working(3):
        for step in (1, 2, 3):
            checkpoints.save(step, {"w": torch.tensor(step)}, {})
        artifact.finish(tmp_path)
    artifact.check()
    assert (checkpoints.steps(), checkpoints.latest().tensors) == ([2, 3], {"w": 3})
    checkpoints.at(3).write(checkpoints.at(3).list()[0], b"")
    assert checkpoints.latest().tensors == {"w": 2}
    with artifact.folder.local() as path:
        assert Folder(path).list() == ["manifest.json", "weights"]


def test_a_write_outlasts_an_outage_in_its_middle(s3, remote, impatient, caplog):
    store = TrajectoryStore.create(remote.folder, LARGE, 32)
    states = np.random.default_rng(0).normal(size=(32, 2, 16, 16, 16)).astype(np.float16)
    with ThreadPoolExecutor(1) as pool:
        with s3.outage(after_bytes=250_000):
            write = pool.submit(store.write, 0, range(32), states, np.arange(32))
            assert s3.cut.wait(30)
            while "Trying again" not in caplog.text and not write.done():
                time.sleep(0.05)
            assert not write.done()
        write.result()
    assert f"Cannot write {remote}/states/c.0" in caplog.text
    np.testing.assert_array_equal(store.read(np.arange(32))[0], states)


def test_a_long_outage_is_explained_and_loses_only_the_shard_in_hand(s3, remote, impatient, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "xyzflow")
    monkeypatch.setenv("XYZFLOW_STORAGE_PATIENCE", "0")
    artifact, states = remote.artifact("generate", {}), np.ones((32, 2, 16, 16, 16))
    with pytest.raises(StorageError, match="finished work is kept") as failure, artifact.working(64):
        store = TrajectoryStore.create(artifact.folder, LARGE, 64)
        store.write(0, range(32), states, np.arange(32))
        with s3.outage(after_bytes=250_000):
            store.write(1, range(32, 64), states, np.arange(32))
    assert (store.missing(64), verify(remote), artifact.status().state) == ([1], [], "failed")
    with s3.outage():
        for question in (store.folder.exists, store.folder.list, lambda: store.read(np.arange(1))):
            with pytest.raises(StorageError, match="Gave up"):  # and not "missing", which a repair would act on
                question()
    assert s3.secret not in f"{failure.value}{caplog.text}{artifact.manifest()}"


def test_wrong_credentials_are_explained_at_once(s3, remote, spawn):
    code = """
        import sys
        from xyzflow.storage.artifacts import Workdir
        from xyzflow.storage.errors import StorageError
        try:
            Workdir(sys.argv[1]).artifacts()
        except StorageError as error:
            print(error)
    """
    message = spawn(code, remote, env={**os.environ, "AWS_SECRET_ACCESS_KEY": "hunter2"}).stdout.read()
    assert "Check the credentials" in message
    assert "hunter2" not in message


def test_a_killed_holder_on_this_machine_is_replaced_at_once(remote, holder):
    artifact, process = remote.artifact("distill", {}), holder(remote)
    with pytest.raises(StorageError, match=f"held by process {process.pid}"), artifact.working(10):
        pass
    process.kill()
    process.wait()
    assert artifact.status().state == "partial"
    with artifact.working(10), artifact.claim("3") as mine:
        assert mine


def test_a_silent_holder_on_another_machine_lapses_and_learns_of_it(remote, spawn, tmp_path, monkeypatch):
    code = """
        import sys
        from xyzflow.storage.artifacts import Workdir
        from xyzflow.storage.errors import StorageError
        artifact = Workdir(sys.argv[1]).artifact("distill", {})
        with artifact.working(10):
            print(flush=True)
            sys.stdin.read()
            try:
                artifact.update(done=1)
            except StorageError as error:
                print(error)
    """
    other = spawn(code, remote, env={**os.environ, "TMPDIR": str(tmp_path)})  # its token is out of our sight
    other.stdout.readline()
    artifact = remote.artifact("distill", {})
    with pytest.raises(StorageError, match="lapses in"), artifact.working(10):
        pass
    monkeypatch.setattr(leases, "EXPIRY", 0)
    assert artifact.status().state == "partial"
    with artifact.working(10):
        artifact.update(done=7)
    other.stdin.close()
    assert "took over" in other.stdout.read()
    assert artifact.manifest().done == 7


def test_a_holder_renews_its_heartbeat(remote, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT", 0.05)
    folder = remote.folder / "leases"
    with leases.in_turn(remote.folder, "work"):
        (name,) = folder.list()
        first, deadline = folder.read_json(name)["heartbeat"], time.monotonic() + 20
        while folder.read_json(name)["heartbeat"] == first:
            assert time.monotonic() < deadline
    assert folder.list() == []


def test_a_refused_request_is_no_empty_file_and_deletes_nothing(s3, remote, generate):
    artifact, _ = generate(remote, Layout((2, 4, 4), (0, 25, 50), (1.0, 0.5, 0.0), 8, "webdataset"), 8)
    before = artifact.folder.files()
    for request, code, message in [
        ("GET .*/manifest.json", "InvalidToken", "Check the credentials"),
        ("GET .*/000000.tar", "InvalidRequest", "Cannot read"),
        ("GET .*prefix=.*states", "InvalidArgument", "Cannot list"),
    ]:
        with s3.refusing(request, code), pytest.raises(StorageError, match=message) as failure:
            verify(remote, repair=True)
        assert "--repair" not in str(failure.value)
    assert (artifact.folder.files(), artifact.complete) == (before, True)


def test_a_look_at_another_workers_shard_lists_nothing(s3, remote, layout, generate):
    store = TrajectoryStore.open(generate(remote, layout, 11)[0].folder)
    s3.requests.clear()
    assert not store.rows(0, 11) and not store.rows(1, 11)
    assert {request.split()[0] for request in s3.requests} == {"HEAD"}


def test_deleting_an_artifact_leaves_the_users_objects(remote, layout, generate):
    folder = generate(remote, layout, 11)[0].folder
    folder.write("states/notes.txt", b"mine")
    delete_artifact(folder, list)
    assert folder.files() == {"states/notes.txt": 4}
