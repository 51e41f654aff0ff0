import numpy as np
import pytest

from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage
from xyzflow.pipeline.stages.generate import GenerateStage
from xyzflow.storage.folder import Folder
from xyzflow.storage.shards import Shards
from xyzflow.storage.trajectories import TrajectoryStore

PLUGIN = """
import torch
from xyzflow.models.teachers.base import Teacher

class Shrinking(Teacher):
    def trajectories(self, noise, labels, steps, guidance, keep):
        return torch.stack([noise * (1 - step / steps) for step in keep], 1)

def make(channels):
    teacher = Shrinking()
    teacher.shape, teacher.takes_guidance = (channels, 4, 4), False
    return teacher
"""


def job(folder, channels, *overrides):
    (folder / "shrinking.py").write_text(PLUGIN)
    (folder / "run.yaml").write_text(
        f"teacher: {{source: '{folder}/shrinking.py:make', options: {{channels: {channels}}}}}\n"
        "student: {size: {width: 32, depth: 1, heads: 2}}\ngenerate: {count: 8, shard_size: 4}"
    )
    return Job.open(str(folder / "run.yaml"), str(folder / "run"), overrides)


@pytest.mark.parametrize("channels", [4, pytest.param(16, marks=pytest.mark.slow)])
def test_latents_without_an_autoencoder_are_generated_and_pictured(tmp_path, channels, caplog):
    path = run_stage("generate", job(tmp_path, channels), with_inputs=True).path
    assert TrajectoryStore.open(Folder(path)).read(np.arange(8))[0].shape[2:] == (channels, 4, 4)
    assert run_stage("generate", job(tmp_path, channels)).action == "reused"
    assert "without a picture" not in caplog.text


def test_a_picture_that_fails_costs_no_stage(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(GenerateStage, "_show", lambda *_: 1 / 0)
    run_stage("generate", job(tmp_path, 3), with_inputs=True)
    assert run_stage("generate", job(tmp_path, 3)).action == "reused"
    assert "without a picture" in caplog.text


def test_a_worker_does_not_list_the_store_for_every_shard_that_others_make(tmp_path, monkeypatch):
    """While it makes one shard, seven other workers make the next seven."""
    shards, write, records, listings, own = 96, TrajectoryStore.write, Shards.records, [], []

    def with_others(store, shard, rows, states, labels):
        own.append(shard)
        write(store, shard, rows, states, labels)
        for other in range(shard + 1, min(shard + 8, shards)):
            if not store.folder.exists(f"states/c.{other}.0.0.0.0"):
                write(store, other, range(other, other + 1), states, labels)

    monkeypatch.setattr(TrajectoryStore, "write", with_others)
    monkeypatch.setattr(Shards, "records", lambda self: listings.append(1) or records(self))
    work = job(tmp_path, 1, f"generate.count={shards}", "generate.shard_size=1")
    path = run_stage("generate", work, with_inputs=True).path
    assert len(own) < shards / 2
    assert len(listings) < 25
    assert TrajectoryStore.open(Folder(path)).missing(shards) == []
