import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import webdataset
import zarr

from xyzflow.storage.errors import StorageError
from xyzflow.storage.trajectories import Layout, TrajectoryStore
from xyzflow.storage.verify import verify

ZARR = Layout((2, 4, 4), (0, 25, 50), (1.0, 0.5, 0.0), 8, "zarr")
TAR = replace(ZARR, format="webdataset")


def shard_file(artifact, shard):
    return sorted((artifact.folder.path / "states").glob("[c0]*"))[shard]


def assert_holds(folder, truth, indices):
    states, labels = TrajectoryStore.open(folder).read(indices)
    np.testing.assert_array_equal(states, truth[0][indices].astype(np.float16), strict=True)
    np.testing.assert_array_equal(labels, truth[1][indices], strict=True)


@pytest.mark.parametrize("count", [1, 8, 21])
def test_rows_come_back_in_the_order_asked(workdir, layout, generate, truth, count):
    artifact, made = generate(workdir, layout, count)
    assert made == list(range(count))
    assert TrajectoryStore.open(artifact.folder).layout == layout
    assert_holds(artifact.folder, truth, np.random.default_rng(0).integers(count, size=300))
    assert_holds(artifact.folder, truth, np.arange(0))
    for outside in (-1, count):
        with pytest.raises(StorageError, match=f"no trajectory {outside}"):
            TrajectoryStore.open(artifact.folder).read(np.array([0, outside]))


def test_threads_share_one_store(workdir, layout, generate, truth):
    store = TrajectoryStore.open(generate(workdir, layout, 64)[0].folder)
    batches = np.random.default_rng(0).integers(64, size=(100, 16))
    with ThreadPoolExecutor(4) as pool:
        states = np.stack([states for states, _ in pool.map(store.read, batches)])
    np.testing.assert_array_equal(states, truth[0][batches].astype(np.float16))


def test_raising_the_count_makes_only_the_new_rows(workdir, layout, generate, truth):
    artifact, _ = generate(workdir, layout, 11)
    reader = TrajectoryStore.open(artifact.folder)
    assert (reader.missing(11), reader.missing(30), reader.done(30), reader.done(5)) == ([], [1, 2, 3], 11, 5)
    assert generate(workdir, layout, 30)[1] == list(range(11, 30))
    assert generate(workdir, layout, 9)[1] == []
    assert reader.read(np.array([29]))[1] == truth[1][29]
    assert_holds(artifact.folder, truth, np.arange(30))
    assert verify(workdir) == []


def test_a_late_writer_replaces_no_row(workdir, layout, generate, truth):
    artifact, _ = generate(workdir, layout, 5)
    store = TrajectoryStore.create(artifact.folder, layout, 8)
    other = truth[0][:8].copy()
    other[:5] = 0
    store.write(0, range(8), other, truth[1][:8])
    store.write(0, range(3), other[:3], truth[1][:3])
    assert not store.rows(0, 8)
    assert_holds(artifact.folder, truth, np.arange(8))


def test_plain_zarr_reads_the_store(workdir, generate, truth):
    generate(workdir, ZARR, 11)
    group = zarr.open(str(generate(workdir, ZARR, 21)[0].folder), mode="r")
    np.testing.assert_array_equal(group["states"][:], truth[0][:21].astype(np.float16), strict=True)
    np.testing.assert_array_equal(group["labels"][:], truth[1][:21])
    assert dict(group.attrs) == {"steps": [0, 25, 50], "times": [1.0, 0.5, 0.0]}


def test_zarr_itself_writes_the_same_bytes(workdir, generate, truth, tmp_path):
    ours = generate(workdir, ZARR, 21)[0].folder.path
    theirs = shutil.copytree(ours, tmp_path / "theirs", ignore=shutil.ignore_patterns("c.*"))
    group = zarr.open(theirs, mode="r+")
    group["states"][:], group["labels"][:] = truth[0][:21], truth[1][:21]
    chunks = [path.relative_to(theirs) for path in theirs.rglob("c.*")]
    assert len(chunks) == 6
    assert all((ours / chunk).read_bytes() == (theirs / chunk).read_bytes() for chunk in chunks)


def test_plain_webdataset_reads_the_store(workdir, generate, truth):
    folder = generate(workdir, TAR, 21)[0].folder
    samples = list(webdataset.WebDataset(f"{folder}/states/{{000000..000002}}.tar", shardshuffle=False).decode())
    assert [int(sample["__key__"]) for sample in samples] == list(range(21))
    assert [sample["cls"] for sample in samples] == truth[1][:21].tolist()
    states = np.stack([sample["states.npy"] for sample in samples])
    np.testing.assert_array_equal(states, truth[0][:21].astype(np.float16), strict=True)


def test_a_damaged_shard_is_named_and_remade_alone(workdir, layout, generate, truth, harm):
    artifact, _ = generate(workdir, layout, 30)
    path = shard_file(artifact, 1)
    harm(path)
    with pytest.raises(StorageError, match=rf"{path} \(shard 1\).*xyzflow verify {workdir} --repair"):
        TrajectoryStore.open(artifact.folder).read(np.arange(30))
    assert [damage.path for damage in verify(workdir)] == [str(path)]
    assert artifact.complete
    assert len(verify(workdir, repair=True)) == 1
    assert (verify(workdir), artifact.status().state, artifact.status().done) == ([], "partial", 22)
    assert generate(workdir, layout, 30)[1] == list(range(8, 16))
    assert_holds(artifact.folder, truth, np.arange(30))


def test_a_lost_or_resized_shard_is_noticed_without_reading(workdir, layout, generate, truth):
    artifact, _ = generate(workdir, layout, 30)
    shard_file(artifact, 0).write_bytes(b"short")
    shard_file(artifact, 2).unlink()
    assert (artifact.status().state, artifact.status().done) == ("failed", 14)
    with pytest.raises(StorageError, match="shard 0"):
        artifact.check()
    assert generate(workdir, layout, 30)[1] == [*range(8), *range(16, 24)]
    assert verify(workdir) == []


def test_no_flipped_bit_gives_a_wrong_row(workdir, layout, generate, truth):
    artifact, _ = generate(workdir, layout, 2)
    refused = 0
    for path in artifact.folder.path.glob("*s/[c0]*[0r]"):
        original = path.read_bytes()
        for position in range(0, len(original), 13):
            path.write_bytes(original[:position] + bytes([original[position] ^ 4]) + original[position + 1 :])
            try:
                assert_holds(artifact.folder, truth, np.arange(2))
            except StorageError:
                refused += 1
        path.write_bytes(original)
    assert refused >= 2 * truth[0][0].size * 2 // 13


@pytest.mark.parametrize(("value", "message"), [(np.nan, "holds NaN"), (7e4, "overflows"), (-np.inf, "overflows")])
def test_nan_and_overflow_are_refused_naming_the_sample(workdir, layout, truth, value, message):
    store, states = TrajectoryStore.create(workdir.folder, layout, 16), truth[0][:8].copy()
    states[5, 1, 0, 2, 2] = value
    with pytest.raises(StorageError, match=f"Sample 13 .*{message}"):
        store.write(1, range(8, 16), states, truth[1][:8])
    assert store.done(16) == 0


def test_rows_that_do_not_fit_are_refused(workdir, layout, truth):
    store, states, labels = TrajectoryStore.create(workdir.folder, layout, 12), truth[0][:4], truth[1][:4]
    for shard, rows in [(0, range(2, 6)), (1, range(4)), (2, range(16, 20))]:
        with pytest.raises(StorageError, match="takes trajectories"):
            store.write(shard, rows, states, labels)
    with pytest.raises(StorageError, match="shape"):
        store.write(0, range(4), states[:, :2], labels)
    with pytest.raises(StorageError, match="Label -1"):
        store.write(0, range(4), states, np.full(4, -1))
    with pytest.raises(StorageError, match="Use another folder"):
        TrajectoryStore.create(workdir.folder, replace(layout, shard_size=4), 12)
    with pytest.raises(StorageError, match="no store of trajectories"):
        TrajectoryStore.open(workdir.folder / "elsewhere")
