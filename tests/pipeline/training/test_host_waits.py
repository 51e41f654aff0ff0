"""On a GPU, reading a value or copying one from the host waits for all queued work. A CPU makes the same calls."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xyzflow.models.critics import matrix_powers
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.ranks import Ranks
from xyzflow.pipeline.runner import run_stage
from xyzflow.pipeline.training.trainer import Trainer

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


@pytest.mark.parametrize("case", ["teacher", "distill", "hinge", "frechet", "perceptual", "projected"])
def test_only_a_step_that_logs_or_saves_waits_for_the_device(trained, untracked, perceptual, monkeypatch, case):
    stage, waits, train, gather = (
        case if case in ("teacher", "distill") else "adversarial",
        [],
        Trainer._train,
        Ranks.gather,
    )

    def watched(trainer):
        def note(name):
            waits.append((trainer.done, name))

        monkeypatch.setattr(Ranks, "gather", lambda *given: note("gather") or gather(*given))
        with Waits(note):
            train(trainer)

    monkeypatch.setattr(Trainer, "_train", watched)
    monkeypatch.setattr("xyzflow.models.critics.population.inverse_root", matrix_powers.iterated_inverse_root)
    settings = [f"{stage}={{steps: 4, lr: 1e-4, log_every: 9, validate_every: 9, checkpoint_every: 9}}"]
    if stage == "adversarial":
        settings += [*perceptual[1:], f"adversarial.loss={case}", "adversarial.precision_weight=0.2"]
        settings += ["adversarial.classifier_steps=1"]
    run_stage(stage, Job.open("smoke", str(trained), [*settings, "compute.micro_batch=4"]))
    assert [wait for wait in waits if wait[0] in (2, 3)] == []  # the first steps fill caches
    assert {(4, "__float__"), (4, "gather")} <= set(waits)
