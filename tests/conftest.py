import os
from pathlib import Path

import pytest
from hypothesis import settings

import xyzflow  # noqa: F401  (turns telemetry off before any test imports Prefect or MLflow)

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    folder = Path(__file__).parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the original networks' outputs are not beside this checkout")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
