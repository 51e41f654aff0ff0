"""The sharded optimiser and EMA on three real ranks, against plain PyTorch on one."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from xyzflow.flows.launch import LOOPBACK
from xyzflow.models.grid import Grid
from xyzflow.models.networks.transformer import SIZES, Transformer
from xyzflow.pipeline.commands import timing
from xyzflow.pipeline.config.compute import Compute
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.ranks import Ranks
from xyzflow.pipeline.training.muon import Muon
from xyzflow.pipeline.training.optimiser import Optimiser

from ...forking import Forked

SCRIPT = Path(__file__).with_name("three_ranks.py")
case = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    shared = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    ranks = [Forked(SCRIPT, [folder], shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "012"]
    assert [rank.wait(120) for rank in ranks] == [0, 0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(3)]


def test_unused_weights_and_a_rank_without_rows_leave_the_result_that_of_plain_pytorch(held):
    network, norms = case.Branching(), []
    matrices = [network.first.weight, network.rare.weight]
    rest = [weight for weight in network.parameters() if weight not in set(matrices)]
    adam = torch.optim.AdamW(rest, case.LR, (0.9, 0.95), weight_decay=case.DECAY)
    muon = Muon(matrices, 0.9, case.DECAY, torch.float32)
    muon.param_groups[0]["lr"] = case.MUON_LR
    average = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    for step in range(case.STEPS):
        for weight in network.parameters():
            weight.grad = torch.zeros_like(weight)
        sum(network.loss(step, row) for row in case.rows(step)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(network.parameters(), case.CLIP))
        adam.step()
        muon.step()
        decay = min(0.2, (1 + step) / (10 + step))
        average = {name: decay * average[name] + (1 - decay) * it for name, it in network.state_dict().items()}
    assert min(norms) < case.CLIP < max(norms)
    expected = {"weights": network.state_dict(), "average": average, "norms": torch.stack(norms)}
    for rank in held:
        torch.testing.assert_close({name: rank[name] for name in expected}, expected, rtol=1e-4, atol=1e-5)
    states = [(adam.state | muon.state)[weight] for weight in network.parameters()]
    whole = {f"{index}.{name}": value for index, state in enumerate(states) for name, value in state.items()}
    torch.testing.assert_close(held[0]["state"], whole, rtol=1e-4, atol=1e-5)


def test_one_rank_alone_holds_each_weights_state_and_average(held):
    assert sorted(index for rank in held for index in rank["optimised_here"]) == list(range(8))
    assert all(rank["averaged_here"] == rank["optimised_here"] != [] for rank in held)


def test_gradients_travel_during_the_last_backward_pass_only(held):
    for earlier, last in (rank["exchanges"] for rank in held):
        assert earlier == 0 < last


def test_huges_shards_are_even():
    with torch.device("meta"):
        network = Transformer(SIZES["H"], Grid(16, 16, 8), 1000)
    own = Optimiser(network, Ranks(Compute(device="cpu"), shards=8)).own
    assert sum(map(torch.numel, own)) == pytest.approx(sum(map(torch.numel, network.parameters())) / 8, rel=0.01)


def test_the_plan_measures_with_the_first_processs_shard(tmp_path, monkeypatch):
    shares = []

    def step_seconds(objective, timed=timing._step_seconds):
        own, whole = (sum(map(torch.numel, it)) for it in (objective.optimiser.own, objective.optimiser.parameters))
        shares.append(own / whole)
        return timed(objective)

    monkeypatch.setattr(timing, "_step_seconds", step_seconds)
    monkeypatch.setattr("xyzflow.pipeline.reporting.progress.TIMED_SECONDS", 0)
    timing.probe(Job.open("smoke", str(tmp_path), ["compute.processes=4"]))
    assert shares == pytest.approx([0.25] * 3, rel=0.02)


def test_no_gradient_is_applied_from_the_first_that_is_not_finite():
    network = case.Branching()
    optimiser = Optimiser(network, Ranks(Compute(device="cpu")), muon=[network.first.weight])
    start = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    for factor in torch.nan, torch.inf, 1:
        optimiser.gradients.backward(factor * network.loss(0, 0), last=True)
        optimiser.step(0.1, 1.0, 0.1)
    assert optimiser.failed_steps == 3
    torch.testing.assert_close(network.state_dict(), start, rtol=0, atol=0)
