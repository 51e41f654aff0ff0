"""The C kernels against plain PyTorch, and how they are built."""

import logging
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from itertools import product

import pytest
import torch

from xyzflow.models.context import Context
from xyzflow.models.fast.cpu import library
from xyzflow.models.fast.cpu.library import TUNED_CPU
from xyzflow.models.fast.cpu.network import suits
from xyzflow.models.fast.hardware import best_dtype
from xyzflow.models.grid import Grid
from xyzflow.models.losses import regression_loss
from xyzflow.models.networks.plan import plan
from xyzflow.models.networks.transformer import Size
from xyzflow.models.sampling import result, rollout
from xyzflow.models.schedule import Schedule

GRID, SIZE, SCHEDULE = Grid(3, 8, 4), Size(32, 2, 2), Schedule.uniform([3, 2, 2, 1])  # 3 and 85 inputs are odd
LABELS, HISTORY = torch.tensor([0, 2, 1]), Context(True, True)
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 0.1}


pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or library.INSTRUCTIONS not in library.ARCHITECTURES or not shutil.which("gcc"),
    reason="needs Linux, AVX2 and gcc",
)


@pytest.fixture(params=list(TOLERANCE), ids=str)
def dtype(request):
    if request.param not in (torch.float32, best_dtype(torch.device("cpu"))):
        pytest.skip("this CPU has no bfloat16")
    return request.param


@pytest.fixture
def network_of(random_network):
    def build(grid=GRID, size=SIZE):
        network, random = random_network(grid, size, history_bias=True), torch.Generator().manual_seed(0)
        for parameter in network.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.3 * torch.randn(parameter.shape, generator=random)
        return network

    return build


def noise_of(grid, seed=0):
    return grid.split(torch.randn(len(LABELS), *grid.shape, generator=torch.Generator().manual_seed(seed)))


def assert_as_plain(network, dtype, compute):
    """`compute` gives a tensor from some noise. It and all its gradients are compared with plain float32."""

    def outcome(dtype):
        noise = noise_of(network.grid).requires_grad_(torch.is_grad_enabled())
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            value = compute(noise)
        if not value.requires_grad:
            return {"value": value}
        inputs = {"noise": noise} | {name: it for name, it in network.named_parameters() if it.requires_grad}
        weights = torch.randn(value.shape, generator=torch.Generator().manual_seed(1))
        gradients = torch.autograd.grad(value, list(inputs.values()), weights, materialize_grads=True)
        return {"value": value, **dict(zip(inputs, gradients, strict=True))}

    assert suits(network)
    fast = outcome(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TUNED_CPU, "0")
        assert not suits(network)
        plain = outcome(torch.float32)
    for name, expected in plain.items():
        assert (fast[name] - expected).norm() <= TOLERANCE[dtype] * expected.norm(), name


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("switches", [*product([False, True], repeat=3)], ids=str)
@pytest.mark.parametrize("gradients", [False, True])
def test_a_guided_rollout_is_the_plain_one_in_every_context(network_of, dtype, switches, gradients):
    network, calls = network_of(), plan(SCHEDULE, Context(*switches))
    with torch.set_grad_enabled(gradients):
        assert_as_plain(network, dtype, lambda noise: result(rollout(network, calls, noise, LABELS, [1.5] * 4)))


@pytest.mark.parametrize(
    ("grid", "size", "recompute"), [(GRID, SIZE, False), (GRID, SIZE, True), (Grid(1, 16, 8), Size(96, 1, 2), False)]
)
def test_the_regression_loss_and_its_gradients_are_the_plain_ones(network_of, dtype, grid, size, recompute):
    network = network_of(grid, size)
    network.recompute = recompute

    def loss(noise):
        states = [noise, *(noise_of(grid, seed) for seed in (1, 2, 3))]
        trajectory = [[state[:, patch] for state in states[: steps + 1]] for patch, steps in enumerate(SCHEDULE.steps)]
        return regression_loss(network, trajectory, LABELS, SCHEDULE, HISTORY)

    assert_as_plain(network, dtype, loss)


def test_a_frozen_teachers_features_pass_the_plain_gradient_on(network_of, dtype):
    network = network_of().requires_grad_(False)

    def features(noise):
        network.teacher_pass(noise, LABELS, torch.zeros(4), found := [])
        return torch.stack(found)

    assert_as_plain(network, dtype, features)


@pytest.mark.skipif(library.INSTRUCTIONS != "AVX512", reason="the other tests already run on AVX2")
def test_the_avx2_kernels_are_right_too():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "float32 and (regression or frozen or finite)"]
    run = subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, capture_output=True, text=True)
    assert run.returncode == 0 and "5 passed" in run.stdout, run.stdout


def test_no_bit_depends_on_the_number_of_threads(network_of):
    network, outcomes = network_of(), []
    for count in 1, 3:
        with threads(count):
            value = result(rollout(network, plan(SCHEDULE, HISTORY), noise_of(GRID), LABELS))
            outcomes.append([value, *torch.autograd.grad(value.sum(), network.hidden_matrices())])
    assert all(map(torch.equal, *outcomes))


@torch.no_grad()
def test_a_sample_that_is_not_finite_stays_so_and_spoils_no_other(network_of, dtype):
    network, noise = network_of().to(dtype), noise_of(GRID)
    clean = result(rollout(network, plan(SCHEDULE, HISTORY), noise, LABELS))
    noise[2, 0, 0, 0] = torch.nan
    spoilt = result(rollout(network, plan(SCHEDULE, HISTORY), noise, LABELS))
    assert torch.equal(spoilt[:2], clean[:2]) and spoilt[2].isnan().all()


def test_a_batch_sampled_in_parts_is_the_batch_sampled_whole(network_of, monkeypatch):
    arguments = plan(SCHEDULE, HISTORY), noise_of(GRID), LABELS, (1.5,) * 4
    whole = network_of().sample(*arguments)
    monkeypatch.setattr("xyzflow.models.fast.cpu.network.PART_VALUES", 1)
    monkeypatch.setattr("xyzflow.models.fast.cpu.network.LEAST_SAMPLES", 2)
    with threads(1):
        torch.testing.assert_close(network_of().sample(*arguments), whole, atol=1e-4, rtol=1e-4)


def test_what_would_take_the_kernels_out_of_bounds_is_refused(network_of):
    network, calls, states = network_of(), plan(SCHEDULE, HISTORY), noise_of(GRID)[:, :1]
    with pytest.raises(ValueError, match="do not fit"):
        network.stepper(calls, LABELS)(calls.calls[0], states[..., :2])
    with pytest.raises(ValueError, match="as many states"):
        network.stepper(calls, LABELS[:1])(calls.calls[0], states)
    with torch.no_grad():
        step = network.stepper(calls, LABELS)
    with pytest.raises(ValueError, match="without gradients"):
        step(calls.calls[0], states)


def test_the_sampler_still_exports_as_a_graph(network_of):
    calls = plan(Schedule.uniform([1]), HISTORY)

    class Sampler(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network_of(Grid(1, 4, 4), Size(16, 1, 1))

        def forward(self, noise):
            return result(rollout(self.network, calls, noise, LABELS))

    sampler, noise = Sampler(), noise_of(Grid(1, 4, 4))
    torch.testing.assert_close(torch.export.export(sampler, (noise,)).module()(-noise), sampler(-noise))


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a tiny library in place of the kernels, as a new process would."""
    (tmp_path / "tiny.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(library, "SOURCES", [tmp_path / "tiny.c"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: library._library.__wrapped__(torch.float32)


def test_the_library_is_kept_in_a_private_folder_and_then_needs_no_compiler(build, tmp_path, monkeypatch):
    assert build().answer() == 42
    (kept,) = (tmp_path / "xyzflow" / "kernels").iterdir()
    assert kept.parent.stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("PATH", "")
    assert build().answer() == 42
    kept.parent.chmod(0o777)
    assert build() is None


def test_a_damaged_library_is_built_again(build, tmp_path):
    build()
    (kept,) = (tmp_path / "xyzflow" / "kernels").iterdir()
    whole = kept.read_bytes()
    kept.unlink()  # this process has it mapped
    kept.write_bytes(whole[:1000])
    assert build().answer() == 42 and len(kept.read_bytes()) == len(whole)


def test_without_a_cache_folder_each_process_builds_its_own(build, tmp_path):
    (tmp_path / "xyzflow").touch()
    assert build().answer() == 42


def test_a_failed_build_warns_and_leaves_plain_pytorch(build, tmp_path, caplog):
    (tmp_path / "tiny.c").write_text("#error too old")
    with caplog.at_level(logging.WARNING, "xyzflow"):
        assert build() is None
    assert "too old" in caplog.text and TUNED_CPU in caplog.text
