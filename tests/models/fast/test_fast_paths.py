"""What can be proved of the fast paths without a GPU."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn.functional import gelu, scaled_dot_product_attention

from xyzflow.models.context import Context
from xyzflow.models.fast import attention, matmul
from xyzflow.models.fast.compilation import compiled
from xyzflow.models.fast.hardware import TUNED_CUDA, best_dtype, can_fuse, tuned_cuda
from xyzflow.models.grid import Grid
from xyzflow.models.model import PatchwiseModel
from xyzflow.models.networks import layers
from xyzflow.models.networks.transformer import Size
from xyzflow.models.portable.rounded_layers import why_not_8_bits
from xyzflow.models.sampling import plan, result, rollout
from xyzflow.models.schedule import Schedule, uniform_times

GRID = Grid(2, 4, 2)
CALLS = plan(Schedule.snapped([5, 4, 3, 2], uniform_times(50)), Context(True, True))
LABELS = torch.tensor([0, 2])


@torch.no_grad()
def test_the_sampler_compiles_as_one_graph_with_static_shapes(random_network):
    network, graphs = random_network(GRID, Size(8, 1, 1)), []

    def sample(noise, labels):
        return result(rollout(network, CALLS, noise, labels))

    fast = torch.compile(sample, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for labels in LABELS, LABELS.flip(0):
        noise = GRID.split(torch.randn(2, *GRID.shape))
        torch.testing.assert_close(fast(noise, labels), sample(noise, labels))
    (graph,) = graphs
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    assert {type(side) for value in values if isinstance(value, torch.Tensor) for side in value.shape} == {int}


def test_a_ninth_shape_is_compiled_too_in_any_thread(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    double = compiled(lambda x: 2 * x)
    with ThreadPoolExecutor(1) as other_thread:
        for size in [*range(2, 14)] * 2:
            assert other_thread.submit(double, torch.ones(size)).result().sum() == 2 * size
    assert len(graphs) == 12


@torch.no_grad()
@pytest.mark.parametrize("guidance", [None, [2.3] * 4])
def test_the_sampler_never_reads_a_value_on_the_host(random_network, guidance):
    """Tensors on the meta device have no values, so reading one raises."""
    network = random_network(GRID, Size(8, 1, 1), history_bias=not guidance, step_embedding=not guidance).to("meta")
    noise = GRID.split(torch.empty(2, *GRID.shape, device="meta"))
    assert result(rollout(network, CALLS, noise, LABELS.to("meta"), guidance)).shape == noise.shape


@torch.no_grad()
@pytest.mark.parametrize("queries", [4, 64])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_by_matmuls_is_torchs_in_any_number_of_chunks(monkeypatch, queries, masked):
    q, k, v = torch.randn(5, 2, queries, 8), torch.randn(5, 2, 70, 8), torch.randn(5, 2, 70, 8)
    bias = torch.full((queries, 70), -torch.inf).triu(3) if masked else None
    for values in 2**20, 2 * k[0].numel():
        monkeypatch.setattr(attention, "CHUNK_VALUES", values)
        torch.testing.assert_close(attention.attention(q, k, v, bias), scaled_dot_product_attention(q, k, v, bias))


@torch.no_grad()
@pytest.mark.parametrize("offset", [-200, 200])
def test_so_is_attention_whose_scores_are_too_large_to_exponentiate(offset):
    q, k, v = torch.randn(3, 3, 2, 4, 8)
    bias = torch.zeros(4, 4).index_fill(0, torch.tensor(1), offset)
    expected = scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(attention.attention(q, k, v, bias), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_fused_gate_is_the_exact_gelus_and_follows_the_weights_from_one_rollout_to_the_next():
    x, layer = torch.randn(3, 2, 5, 8), torch.nn.Linear(8, 42)
    for _ in range(2):
        gate, value = layer(x).chunk(2, dim=-1)
        with matmul.fixed_weights():
            torch.testing.assert_close(matmul.gated(layer, x), gelu(gate) * value, atol=1e-4, rtol=1e-5)
        layer.weight.data *= -1


def test_the_cpus_own_norm_and_rotation_give_the_plain_values_and_gradients(monkeypatch):
    x = torch.randn(2, 1, 4, 16, requires_grad=True)
    scale, shift = torch.randn(2, 2, 1, 1, 16, dtype=torch.bfloat16)
    rotary, direction = layers.rotary_table(GRID, 8)[3:], torch.randn(2, 1, 4, 2, 8)

    def both():
        turned = layers.rotate(layers.modulate(x, scale, shift).unflatten(-1, (2, 8)), rotary)
        return turned, *torch.autograd.grad(turned, x, direction)

    fast = both()
    monkeypatch.setattr(layers, "eager_cpu", lambda _: False)
    torch.testing.assert_close(fast, both(), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton, whose interpreter runs GPU kernels on a CPU")
def test_the_gpu_kernels_give_the_plain_results_in_tritons_interpreter():
    script = Path(__file__).with_name("interpreted_kernels.py")
    output = subprocess.check_output([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}, text=True)
    errors = list(map(float, output.split()))
    assert len(errors) == 4
    assert max(errors) < 1e-4


def test_the_tuned_cuda_paths_are_on_unless_turned_off(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setenv(TUNED_CUDA, "0")
    assert not tuned_cuda(gpu) and not can_fuse(gpu)
    monkeypatch.delenv(TUNED_CUDA)
    assert tuned_cuda(gpu) and not tuned_cuda(torch.device("cpu"))


@pytest.mark.skipif(bool(why_not_8_bits(torch.device("cpu"))), reason="this CPU has no int8 matmuls")
def test_int8_samples_nearly_the_same_for_any_batch_and_leaves_the_weights_whole(random_network):
    model = PatchwiseModel(random_network(GRID, Size(32, 2, 2)), CALLS.schedule, Context(True, True), ("a", "b", "c"))
    noise = torch.randn(2, *GRID.shape, generator=torch.Generator().manual_seed(0))
    plain = model.to("cpu", best_dtype(torch.device("cpu"))).sample_latents(LABELS, noise)
    weights = copy.deepcopy(model.network.state_dict())
    coarse = model.to("cpu", torch.int8).sample_latents(LABELS, noise)
    assert 0 < (coarse - plain).norm() < 0.05 * plain.norm()
    assert (model.sample_latents(LABELS, noise, batch_size=1) - coarse).norm() < 0.02 * plain.norm()
    torch.testing.assert_close(model.network.state_dict(), weights, atol=0, rtol=0)
