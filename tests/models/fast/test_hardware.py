import logging
import os

import pytest
import torch

from xyzflow.models.fast import hardware
from xyzflow.pipeline.config.compute import Compute
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.ranks import Ranks


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes this a machine on which CUDA does not start. Returns the warnings that follow."""
    warnings = []

    def make(smi="echo 'NVIDIA A100, 535.104.05'", cuda="13.0", counted=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
        monkeypatch.setattr(logging.getLogger(hardware.__name__), "warning", lambda _, text: warnings.append(text))
        return warnings

    forget()
    yield make
    forget()


def forget():
    hardware._nvidia_gpu.cache_clear()
    hardware._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ({}, ["NVIDIA A100, driver 535.104.05", "CUDA 13.0", "Update the driver"]),
        ({"cuda": None}, ["NVIDIA A100", "Install a CUDA build"]),
        ({"smi": "exit 127", "counted": 1}, ["has a GPU", "Update the driver"]),
    ],
)
def test_auto_says_once_that_a_gpu_is_unusable_and_cuda_refuses(machine, kind, words):
    warnings = machine(**kind)
    assert [Ranks(Compute()).device.type for _ in range(2)] == ["cpu"] * 2
    (warning,) = warnings
    assert all(word in warning for word in words)
    with pytest.raises(PipelineError, match=words[-1]):
        Ranks(Compute(device="cuda"))


def test_a_chosen_cpu_is_not_remarked_on(machine, monkeypatch):
    warnings = machine()
    Ranks(Compute(device="cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Ranks(Compute())
    assert warnings == []


def test_a_machine_without_a_gpu_is_not_remarked_on(machine):
    warnings = machine(smi="echo 'No devices were found'; exit 6")
    assert hardware.best_device().type == "cpu" and warnings == []
