import subprocess
import sys

import pytest
import torch

import xyzflow
from xyzflow.models.context import Context
from xyzflow.models.errors import ModelError
from xyzflow.models.grid import Grid
from xyzflow.models.model import Model
from xyzflow.models.noise import starting_noise
from xyzflow.models.schedule import Schedule, uniform_times


@pytest.fixture
def student(random_network):
    times, classes = uniform_times(50), ("Ankle boot", "Sneaker, trainer", "Bag")
    schedule = Schedule.snapped([5, 4, 3, 2], times)
    return Model(random_network(Grid(3, 4, 2)), schedule, Context(True, True), classes, teacher_times=times)


def test_a_saved_model_draws_the_same_images(student, tmp_path):
    student.save(tmp_path)
    images = xyzflow.load(tmp_path).sample([0, 2], seed=3)
    assert (images.dtype, images.shape) == (torch.uint8, (2, 3, 4, 4))
    assert torch.equal(images, student.sample([0, 2], seed=3))
    assert not torch.equal(images, student.sample([0, 2], seed=4))


def test_samples_do_not_depend_on_the_batch_size(student):
    whole, pieces = (student.sample([0, 1, 2, 0, 1], batch_size=size).int() for size in (5, 2))
    assert (whole - pieces).abs().max() <= 1


def test_bfloat16_stays_near_float32(student):
    noise = starting_noise("sample", 0, range(3), student.grid.shape)
    exact = student.sample_latents([0, 1, 2], noise)
    rounded = student.to("cpu", torch.bfloat16).sample_latents([0, 1, 2], noise)
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.05


def test_labels_may_be_names(student):
    assert torch.equal(student.sample(["sneaker", "ankle boot", "2"]), student.sample([1, 0, 2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [3]}, "labels 0 to 2"),
        ({"labels": [-1]}, "labels 0 to 2"),
        ({"labels": [1.5]}, "number or name"),
        ({"labels": ["sneakers"]}, "Did you mean sneaker"),
        ({"labels": []}, "at least one label"),
        ({"labels": [0], "schedule": [5, 4]}, "4 patches"),
        ({"labels": [0], "guidance": 2.0}, "built in"),
        ({"labels": [0], "seed": -1}, "whole number from 0"),
    ],
)
def test_a_bad_request_is_refused(student, arguments, message):
    with pytest.raises(ModelError, match=message):
        student.sample(**arguments)


def test_streams_of_noise_never_meet():
    draws = [starting_noise(stream, seed, range(4), (8,)) for stream in ("generate", "evaluate") for seed in (0, 1)]
    assert len(torch.cat(draws).unique(dim=0)) == 16


def test_sampling_needs_only_torch_numpy_and_safetensors(student, tmp_path):
    student.save(tmp_path)
    heavy = {"prefect", "mlflow", "diffusers", "zarr", "pydantic", "accelerate", "fsspec", "PIL", "huggingface_hub"}
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({heavy})); import xyzflow, xyzflow.models.losses;"
        f"print(tuple(xyzflow.load({str(tmp_path)!r}).sample([0]).shape))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "(1, 3, 4, 4)"
