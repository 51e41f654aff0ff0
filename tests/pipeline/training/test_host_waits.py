"""On a GPU, reading a value or copying one from the host waits for all queued work. A CPU makes the same calls."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xyzflow.models.critics import matrix_powers
from xyzflow.models.critics.exemplars import Exemplars
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.ranks import Ranks
from xyzflow.pipeline.runner import run_stage
from xyzflow.pipeline.training.losses.table import LOSSES
from xyzflow.pipeline.training.trainer import Trainer

from ...models.teacher_kinds import KINDS

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "__format__"}
CHECKED_ON_THE_HOST = {"nonzero", "masked_select", "unique", "equal", "linalg_eigh", "linalg_svd", "linalg_solve"}


class Waits(TorchFunctionMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_function__(self, function, _types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        copies = name == "new_tensor" or (name in ("tensor", "as_tensor") and "device" in options)
        if name in READS | CHECKED_ON_THE_HOST or copies or (name.endswith("etitem__") and _waits(arguments[1])):
            self.note(name)
        return function(*arguments, **options)


def _waits(index):
    """A list is copied from the host, and a mask's size is read."""
    parts = index if isinstance(index, tuple) else [index]
    return any(isinstance(it, list) or (isinstance(it, Tensor) and it.dtype == torch.bool) for it in parts)


@pytest.fixture
def assert_no_waits(untracked, monkeypatch):
    """Runs four steps of a stage, of which only the last logs and saves. The first two fill caches."""
    train, gather = Trainer._train, Ranks.gather

    def check(stage, workdir, *settings):
        waits = []

        def watched(trainer):
            def note(name):
                waits.append((trainer.done, name))

            monkeypatch.setattr(Ranks, "gather", lambda *given: note("gather") or gather(*given))
            with Waits(note):
                train(trainer)

        monkeypatch.setattr(Trainer, "_train", watched)
        rarely = f"{stage}={{steps: 4, lr: 1e-4, log_every: 9, validate_every: 9, checkpoint_every: 9}}"
        run_stage(
            stage, Job.open("smoke", str(workdir), [*settings, rarely, "compute.micro_batch=4"]), with_inputs=True
        )
        assert [wait for wait in waits if wait[0] in (2, 3)] == []
        assert {(4, "__float__"), (4, "gather")} <= set(waits)

    return check


@pytest.mark.parametrize("stage", ["teacher", "distill"])
def test_only_a_step_that_logs_or_saves_waits_for_the_device(assert_no_waits, trained, stage):
    assert_no_waits(stage, trained)


@pytest.mark.parametrize("loss", LOSSES)
def test_no_fine_tuning_loss_waits(assert_no_waits, trained, perceptual, monkeypatch, loss):
    """Two parts are given the way that a GPU takes with XYZFLOW_TUNED_CUDA=all."""
    monkeypatch.setattr(Exemplars, "_by_class", Exemplars._at_once)
    monkeypatch.setattr("xyzflow.models.critics.population.inverse_root", matrix_powers.iterated_inverse_root)
    own = f"adversarial={{loss: {loss}, precision_weight: 0.2, classifier_steps: 1}}"
    assert_no_waits("adversarial", trained, own, *perceptual[1:])


@pytest.mark.parametrize("kind", ["latent DiT, DPM-Solver++", "v, Euler, null class"])
def test_the_teachers_own_network_does_not_wait(assert_no_waits, tmp_path, kind):
    teacher = f"teacher.source={KINDS[kind]().save(tmp_path / 'teacher')}"
    small = (
        "generate={count: 8, steps: 3, schedules: [], calls: null, guidance: 1}",
        "student={schedule: 2, lora_rank: 2}",
    )
    assert_no_waits("distill", tmp_path / "work", teacher, "data={source: null, size: null, channels: null}", *small)
