import tracemalloc

import pytest
import torch

from xyzflow.storage import checkpoints as module
from xyzflow.storage.checkpoints import Checkpoints
from xyzflow.storage.folder import Folder


def saved(folder, *steps):
    checkpoints = Checkpoints(folder)
    for step in steps:
        checkpoints.save(step, {"w": torch.full((100,), step)}, {"at": step})
    return checkpoints


def weights(checkpoints, step):
    return next(checkpoints.at(step).path.glob("*.safetensors"))


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_any_tensors_come_back_exactly(tmp_path, protocol):
    matrix = torch.arange(12.0).reshape(3, 4).requires_grad_()
    tensors = {"w": matrix, "tied": matrix, "row": matrix[1], "transposed": matrix.T, "half": matrix.bfloat16()}
    tensors |= {"step": torch.tensor(3), "empty": torch.zeros(0), "mask": matrix > 4}
    checkpoints = Checkpoints(Folder(f"{protocol}{tmp_path}"))
    assert checkpoints.latest() is None
    checkpoints.save(5, tensors, {"best": float("inf")})
    step, loaded, meta = checkpoints.latest()
    assert (step, meta) == (5, {"best": float("inf")})
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    loaded["w"] += 1
    assert torch.equal(checkpoints.latest().tensors["w"], matrix)


def test_older_checkpoints_and_leftovers_are_pruned(workdir):
    workdir.folder.write("step-000000035/0000-dead.safetensors", b"unfinished")
    assert Checkpoints(workdir.folder).steps() == []
    checkpoints = saved(workdir.folder, 10, 20, 30, 30)
    assert checkpoints.steps() == [20, 30]
    assert len(workdir.folder.files()) == 4
    assert checkpoints.latest(at_most=29).meta == {"at": 20}
    assert checkpoints.latest(at_most=19) is None


def test_a_damaged_newest_falls_back_and_says_so(workdir, harm, caplog):
    checkpoints = saved(workdir.folder, 10, 20)
    harm(weights(checkpoints, 20))
    assert checkpoints.latest().tensors["w"][0] == 10
    assert "step 20 is damaged" in caplog.text
    assert "Falling back to step 10" in caplog.text
    checkpoints.save(30, {}, {})
    assert checkpoints.steps() == [10, 30]  # the damaged one does not count as kept


def test_altered_metadata_is_damage_too(workdir):
    checkpoints = saved(workdir.folder, 10, 20)
    path = checkpoints.at(20).path / "checkpoint.json"
    path.write_text(path.read_text().replace('"at": 20', '"at": 21'))
    assert checkpoints.latest().step == 10


def test_a_large_state_is_never_copied_whole(workdir, monkeypatch):
    monkeypatch.setattr(module, "PART_BYTES", 2**20)
    tensors = {str(i): torch.full((2**17,), float(i)) for i in range(32)}  # 16 MiB
    checkpoints = saved(workdir.folder, 0)
    tracemalloc.start()
    checkpoints.save(1, tensors, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2**20 < peak < 2**22
    torch.testing.assert_close(checkpoints.latest().tensors, tensors)


def test_pruning_spares_a_users_files_and_what_lies_behind_a_link(workdir, tmp_path):
    other = saved(Folder(tmp_path / "other"), 5)
    checkpoints = saved(workdir.folder, 10, 20)
    checkpoints.at(5).path.symlink_to(other.at(5).path)
    theirs = {"step-000000010/ema.safetensors", "step-000000015/notes.txt", "step-000000030/notes.txt", "step-7/a"}
    for name in theirs:
        workdir.folder.write(name, b"mine")
    saved(workdir.folder, 30, 40)
    assert checkpoints.steps() == [5, 30, 40]
    assert theirs <= workdir.folder.files().keys()
    assert (checkpoints.at(10).list(), checkpoints.at(20).exists()) == (["ema.safetensors"], False)
    assert other.latest().step == 5
