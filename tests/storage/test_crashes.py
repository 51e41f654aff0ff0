"""Real processes, killed at every point where a write becomes visible, racing, and out of disk."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from xyzflow.storage.artifacts import Workdir
from xyzflow.storage.checkpoints import Checkpoints
from xyzflow.storage.deletion import delete_artifact
from xyzflow.storage.trajectories import TrajectoryStore
from xyzflow.storage.verify import verify

GENERATE = """
import sys
import numpy as np
from xyzflow.storage.artifacts import Workdir
from xyzflow.storage.trajectories import Layout, TrajectoryStore

def generate(location, count, format=sys.argv[2], side=4):
    artifact, made = Workdir(location).artifact("generate", {"format": format}), []
    with artifact.working(count, shared=True):
        layout = Layout((2, side, side), (0, 25, 50), (1, 0.5, 0), 8, format)
        store = TrajectoryStore.create(artifact.folder, layout, count)
        for shard in store.missing(count):
            with artifact.claim(str(shard)) as mine:
                if mine and (rows := store.rows(shard, count)):
                    states = np.ones((3, 2, side, side)) * np.reshape(rows, (-1, 1, 1, 1, 1))
                    store.write(shard, rows, states, np.array(rows))
                    made += rows
        if not store.missing(count):
            artifact.finish()
    return made
"""

# Runs `job` on copy n of the work directory in a child that is killed at its nth rename or removal, for every n.
KILL_EVERYWHERE = """
import itertools, os, shutil, signal

for n in itertools.count():
    copy = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{n}")
    if os.fork() == 0:
        events = itertools.count()
        def kill(event, arguments):
            if event in ("os.rename", "os.remove") and next(events) == n:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        job(copy)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
    print(copy, flush=True)
"""


def assert_counts_up(artifact, count):
    states, labels = TrajectoryStore.open(artifact.folder).read(np.arange(count))
    assert labels.tolist() == list(range(count))
    assert (states == labels.reshape(-1, 1, 1, 1, 1)).all()


def test_a_kill_anywhere_in_growing_a_store_damages_and_loses_nothing(workdir, layout, spawn, generate):
    job = "generate(sys.argv[1], 5)\njob = lambda copy: generate(copy, 12)\n"
    process, progress = spawn(GENERATE + job + KILL_EVERYWHERE, workdir, layout.format), []
    for copy in map(Workdir, process.stdout.read().splitlines()):
        (artifact,) = copy.artifacts()
        status = artifact.status()
        assert status.state in ("partial", "complete")
        assert verify(copy) == []
        assert_counts_up(artifact, status.done)
        assert generate(copy, layout, 12)[1] == list(range(status.done, 12))
        assert (artifact.complete, verify(copy)) == (True, [])
        assert not list(copy.folder.path.rglob(".xyzflow-tmp-*"))
        progress.append(status.done)
    assert (progress, set(progress)) == (sorted(progress), {5, 8, 12})


def test_a_kill_anywhere_in_a_checkpoint_leaves_a_whole_one(workdir, spawn, caplog):
    job = """
import sys, torch
from xyzflow.storage import checkpoints
from xyzflow.storage.folder import Folder

checkpoints.PART_BYTES = 1
def save(location, *steps):
    for step in steps:
        checkpoints.Checkpoints(Folder(location), keep=1).save(step, {name: torch.tensor(step) for name in "ab"}, {})
save(sys.argv[1], 1)
job = lambda copy: save(copy, 2, 2)
"""
    progress = []
    for copy in map(Workdir, spawn(job + KILL_EVERYWHERE, workdir).stdout.read().splitlines()):
        checkpoints = Checkpoints(copy.folder, keep=1)
        step, tensors, _ = checkpoints.latest()
        assert tensors == {"a": step, "b": step}
        checkpoints.save(3, tensors, {})
        assert sum(path.is_file() for path in copy.folder.path.rglob("*")) == 2
        progress.append(step)
    assert (progress, set(progress)) == (sorted(progress), {1, 2})
    assert not caplog.text


def test_racing_workers_make_every_trajectory_once(workdir, spawn):
    code = GENERATE + "import zarr; print(flush=True); sys.stdin.read(); print(generate(sys.argv[1], 403))"
    workers = [spawn(code, workdir, "zarr") for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert sorted(row for worker in workers for row in json.loads(worker.stdout.read())) == list(range(403))
    (artifact,) = workdir.artifacts()
    assert (artifact.status().state, verify(workdir)) == ("complete", [])
    assert_counts_up(artifact, 403)


def small_disk(path, options):
    """A prefix for a child's command, and the command with which it mounts a disk that exists for it alone."""
    private, mount = (
        ["unshare", "--map-root-user", "--mount"],
        ["mount", "-t", "tmpfs", "-o", options, "none", str(path)],
    )
    if not shutil.which("unshare") or subprocess.run([*private, *mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    return private, mount


def test_a_full_disk_is_explained_and_finished_shards_stay_valid(tmp_path, layout, spawn):
    private, mount = small_disk(tmp_path, "size=600k")
    code = f"""
import json, subprocess
from xyzflow.storage.errors import StorageError
from xyzflow.storage.verify import verify

subprocess.run({mount}, check=True)
ballast = Workdir(sys.argv[1]).folder
ballast.write("ballast", bytes(450_000))
try:
    generate(sys.argv[1], 64, side=16)
except StorageError as error:
    status = Workdir(sys.argv[1]).artifacts()[0].status()
    damage = verify(sys.argv[1])
    ballast.remove("ballast")
    print(json.dumps([str(error), status.done, damage, generate(sys.argv[1], 64, side=16), verify(sys.argv[1])]))
"""
    process = spawn(GENERATE + code, tmp_path, layout.format, prefix=private)
    message, done, damage, made, damage_after = json.loads(process.stdout.read())
    assert "The disk is full" in message
    assert 0 < done < 64
    assert (damage, made, damage_after) == ([], list(range(done, 64)), [])


def test_a_kill_anywhere_in_amending_a_file_leaves_a_sound_artifact(workdir, tmp_path, spawn):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.json").write_text("old")
    original = workdir.artifact("teacher", {})
    with original.working(1):
        original.finish(tmp_path / "model")
    job = """
import sys
from xyzflow.storage.artifacts import Workdir
job = lambda copy: Workdir(copy).artifacts()[0].amend("model.json", b"newer")
"""
    seen = set()
    for copy in map(Workdir, spawn(job + KILL_EVERYWHERE, workdir).stdout.read().splitlines()):
        (artifact,) = copy.artifacts()
        artifact.check()
        assert verify(copy, repair=True) == []
        seen.add(artifact.folder.read("model.json"))
        artifact.amend("model.json", b"newest")
        assert (artifact.complete, artifact.manifest().digest) == (True, original.manifest().digest)
        assert verify(copy) == []
        artifact.folder.write("model.json", b"old")
        assert len(verify(copy)) == 1
    assert seen == {b"old", b"newer"}


FILL = """
import itertools, pathlib, subprocess, sys
def fill(folder):
    try:
        for n in itertools.count():
            pathlib.Path(folder, f"ballast-{n}").write_bytes(bytes(4096))
    except OSError:
        pass
"""


@pytest.mark.parametrize("limit", ["size=400k", "nr_inodes=60"])
def test_an_artifact_is_deleted_from_a_full_disk(tmp_path, spawn, limit):
    private, mount = small_disk(tmp_path, limit)
    code = f"""
from xyzflow.storage.deletion import delete_artifact
subprocess.run({mount}, check=True)
generate(sys.argv[1], 20)
fill(sys.argv[1])
(artifact,) = Workdir(sys.argv[1]).artifacts()
delete_artifact(artifact.folder, lambda: Workdir(sys.argv[1]).folder.write("mlflow", b"there is room again"))
print(artifact.folder.exists())
"""
    assert spawn(GENERATE + FILL + code, tmp_path, "webdataset", prefix=private).stdout.read() == "False\n"


@pytest.mark.parametrize(
    ("limit", "action"),
    [("size=100k", "folder.local()"), ("nr_inodes=4", "folder.local()"), ("nr_inodes=4", "in_turn(folder, 'a')")],
)
def test_a_full_temporary_folder_is_named(tmp_path, spawn, limit, action):
    private, mount = small_disk(tmp_path, limit)
    code = f"""
import os, tempfile
from xyzflow.storage.errors import StorageError
from xyzflow.storage.folder import Folder
from xyzflow.storage.leases import in_turn
subprocess.run({mount}, check=True)
os.environ["TMPDIR"] = sys.argv[1]
folder = Folder("memory://run")
folder.write("weights", bytes(200_000))
fill(tempfile.gettempdir())
try:
    {action}.__enter__()
except StorageError as error:
    print(error)
"""
    message = spawn(FILL + code, tmp_path, prefix=private).stdout.read()
    assert f"The temporary folder {tmp_path} is full" in message


def test_a_kill_anywhere_in_a_deletion_leaves_no_damage_and_the_next_ends_it(workdir, spawn):
    job = """
from xyzflow.storage.deletion import delete_artifact
generate(sys.argv[1], 12)
job = lambda copy: delete_artifact(Workdir(copy).artifacts()[0].folder, list)
"""
    copies = spawn(GENERATE + job + KILL_EVERYWHERE, workdir, "webdataset").stdout.read().split()
    assert len(copies) > 6
    for copy in map(Workdir, copies):
        for artifact in copy.artifacts():
            assert verify(copy) == []
            delete_artifact(artifact.folder, list)
        assert [name for name in copy.folder.files() if "/leases/" not in name] == []
