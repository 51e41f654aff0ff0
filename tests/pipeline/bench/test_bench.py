import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch
from typer.testing import CliRunner

from xyzflow.cli import app
from xyzflow.models.grid import Grid
from xyzflow.models.networks.transformer import SIZES, Size
from xyzflow.models.portable.rounded_layers import why_not_8_bits
from xyzflow.models.sampling import plan, rollout
from xyzflow.pipeline.bench import flops, stage_measures, suite
from xyzflow.pipeline.bench.command_line import MEASURES
from xyzflow.pipeline.bench.meters import peak_memory, time_calls
from xyzflow.pipeline.bench.workload import Workload
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.job import Job

from ... import forking  # noqa: F401  (the ranks of `processes` then start with their imports done)

CPU = torch.device("cpu")
TINY = Workload("tiny", Size(32, 2, 2), CPU, torch.float32, 0, Grid(4, 4, 2), 3, (2, 2, 1, 1), teacher_steps=4)
TINY = replace(TINY, decoder_channels=(32, 32), dit_size=Size(16, 1, 2))


@pytest.fixture(autouse=True)
def no_large_matmul(monkeypatch):
    monkeypatch.setattr("xyzflow.pipeline.bench.suite.matmul_rate", lambda *_: 1e11)


def test_every_measure_runs_and_the_metrics_agree():
    *_, report = suite.benchmark([TINY], batches="2")
    record = json.loads(report.json())
    rows = {row["measure"]: row for row in record["rows"]}
    assert (
        set(MEASURES) - set(rows)
        == set(record["skipped"])
        == ({"8-bit", "8-bit-images"} if why_not_8_bits(CPU) else set())
    )
    for row in rows.values():
        assert row["share_of_limit"] == pytest.approx(row["flops"] * row["per_second"] / 1e11)
        assert row["peak_bytes"] > 0
    assert rows["student"]["memory_ratio"] >= 1
    assert 0 < rows["regression"]["waiting"] < 1
    assert 0.5 <= rows["processes"]["state_ratio"] < 0.55 and rows["processes"]["speedup"] > 0
    saving = rows["checkpoint"]
    assert saving["percent_lost"] == pytest.approx(100 * saving["lost_seconds"] / (128_000 * saving["seconds"]))
    assert rows["dit-25"]["flops"] == 25 * rows["dit-1"]["flops"]
    assert record["speedups"]["tiny against teacher"] == rows["teacher"]["seconds"] / rows["student"]["seconds"]
    assert len([line for line in report.table().splitlines() if line.startswith("|")]) == 2 + len(rows)


@pytest.mark.parametrize("who", ["student", "teacher"])
def test_sampling_flops_are_those_that_torch_counts(who, monkeypatch):
    monkeypatch.setattr("xyzflow.models.fast.matmul._DTYPES", set())  # torch does not count oneDNN's matmuls
    model = TINY.student(torch.float32) if who == "student" else TINY.teacher()
    noise, guidance = torch.randn(1, 4, 4, 4), None if who == "student" else [2.3] * 4
    calls, labels = plan(model.schedule, model.context), torch.tensor([0])
    with torch.no_grad():
        counted = flops.counted(lambda: rollout(model.network, calls, noise, labels, guidance))
    shared = flops.counted(lambda: model.network.time_embedding(torch.zeros(len(model.context.blocks(model.schedule)))))
    assert getattr(flops, who)(TINY) == counted - shared


@pytest.mark.parametrize("who", ["regression", "adversarial"])
def test_training_flops_are_no_more_than_the_step_does(who, monkeypatch):
    work, counts = replace(TINY, size=Size(64, 2, 2), grid=Grid(4, 8, 4)), []

    def one_step(_, objective, *__):
        counts.append(flops.counted(lambda: objective.step(0, objective.batch(0))))
        raise InterruptedError

    monkeypatch.setattr(stage_measures, "_train", one_step)
    with pytest.raises(InterruptedError):
        getattr(stage_measures, who)(work, 2)
    assert 0.75 * counts[0] < 2 * getattr(flops, who)(work) <= counts[0]  # the rest is masked out, unused or recomputed


def test_the_guided_teacher_does_22_times_the_students_work():
    base = Workload("B", SIZES["B"], CPU, torch.float32)
    assert (round(flops.student(base) / 1e12, 2), round(flops.teacher(base) / 1e12, 1)) == (0.28, 6.2)


def test_fashion_is_timed_as_its_preset_sets_it(tmp_path):
    base, work = suite.workloads("b,fashion", "cpu", "float32", 0)
    config = Job.open("fashion", str(tmp_path)).config
    assert (base.size, asdict(work.size)) == (SIZES["B"], config.teacher.model_dump()["size"])
    assert (work.grid.shape[:2], work.grid.token) == ((config.data.channels, config.data.size), config.teacher.token)
    assert ((work.guidance,), work.teacher_steps) == (config.generate.guidance, config.generate.steps)
    assert work.batches["teacher"] == config.generate.batch_size
    assert work.batches["regression"] == config.distill.batch_size
    *_, report = suite.benchmark([replace(work, batches={"student": 3})], "images,student")
    assert [row[:3] for row in report.rows] == [("student", "fashion", 3)]
    assert list(report.skipped) == ["images, fashion"]
    with pytest.raises(PipelineError, match="give --sizes B"):
        next(suite.benchmark([work], "processes"))


def test_peak_memory_is_the_most_held_at_once():
    with peak_memory(CPU) as peak:
        kept = torch.empty(1000, dtype=torch.uint8)
        for _ in range(3):
            torch.empty(50_000, dtype=torch.uint8)
    assert peak.bytes == 50_000 + len(kept)


def test_a_slow_first_call_is_reported_and_left_out(monkeypatch):
    durations = iter([5.0, 1.0, 3.0, 2.0])
    monkeypatch.setattr("xyzflow.pipeline.bench.meters.stopwatch", lambda *_: next(durations))
    performance = time_calls(list, CPU, seconds=6, samples=4, flops=1, weights=0)
    assert (performance.first_seconds, performance.seconds) == (5.0, 0.5)


def options(tmp_path, **changes):
    given = {"sizes": "B", "measures": "student", "batches": "1", "seconds": 0, "device": "cpu", "precision": "auto"}
    return given | {"workdir": tmp_path / "bench"} | changes


@pytest.mark.parametrize(
    "change",
    [{"sizes": "XL"}, {"measures": "studnet"}, {"batches": "0"}, {"batches": "8,"}, {"seconds": -1}, {"device": "tpu"}],
    ids=str,
)
def test_a_wrong_option_is_named_before_any_work(tmp_path, change):
    with pytest.raises(PipelineError, match=f"--{next(iter(change))}"):
        suite.bench(**options(tmp_path, **change))
    assert not list(tmp_path.iterdir())


def test_the_command_passes_on_every_option_and_refuses_others(tmp_path, monkeypatch):
    given, asked = [], options(tmp_path)
    monkeypatch.setattr(suite, "bench", lambda **chosen: given.append(chosen))
    words = [word for name, value in asked.items() for word in (f"--{name}", str(value))]
    assert CliRunner().invoke(app, ["bench", *words]).exit_code == 0
    assert CliRunner().invoke(app, ["bench", "--colour"]).exit_code == 2
    assert all(name in CliRunner().invoke(app, ["bench", "--help"]).output for name in ("--sizes", *MEASURES))
    assert given == [asked]


@pytest.mark.slow
def test_the_metrics_reach_mlflow(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setattr(suite, "workloads", lambda *_: [TINY])
    suite.bench(**options(tmp_path))
    (row,) = json.loads((tmp_path / "bench" / "bench.json").read_text())["rows"]
    client = MlflowClient(f"sqlite:///{next(tmp_path.rglob('mlflow.db'))}")
    (run,) = client.search_runs([client.get_experiment_by_name("xyzflow").experiment_id])
    assert run.data.metrics["student/tiny/batch 1/seconds"] == row["seconds"]


BARE = """
import runpy, sys
for name in "diffusers zarr google_crc32c pydantic mlflow prefect typer rich PIL ruamel fsspec torchmetrics".split():
    sys.modules[name] = None
from xyzflow.models.networks.transformer import SIZES, Size
from xyzflow.pipeline.bench import suite
SIZES["B"], suite.matmul_rate = Size(16, 2, 1), lambda *_: 1e11
runpy.run_module("xyzflow.pipeline.bench", run_name="__main__")
"""


def test_the_core_runs_with_torch_alone(tmp_path):
    arguments = ["--measures", "student,images,loss,regression", "--batches", "1", "--seconds", "0", "--device", "cpu"]
    subprocess.run([sys.executable, "-c", BARE, *arguments, "--workdir", tmp_path], check=True)
    record = json.loads((tmp_path / "bench.json").read_text())
    assert [row["measure"] for row in record["rows"]] == ["student", "loss"]
    assert list(record["skipped"]) == ["images", "regression"]
