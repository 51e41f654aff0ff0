import io
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image
from prefect.utilities.names import generate_slug

from xyzflow.flows.deployments import DEPLOYED
from xyzflow.flows.run_page import PICTURE_BYTES, _data_url, is_random
from xyzflow.pipeline.errors import PipelineError
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import run_stage


def test_every_field_of_every_form_has_help():
    for flow in DEPLOYED:
        assert all(field.get("description") for field in flow.parameters.properties.values()), flow.name


def test_prefects_own_names_are_told_from_typed_ones():
    assert all(is_random(generate_slug(2)) for _ in range(2000)) and is_random("Sleek-Alpaca")
    assert not any(map(is_random, ["first-try", "big-batch", "Small-Model", "fox", "amber-fox-2", "lr 3e-4"]))


def test_a_large_picture_is_made_small_enough_for_prefects_database():
    noise = np.random.default_rng(0).integers(0, 256, (1000, 3000, 3), np.uint8)
    Image.fromarray(noise).save(png := io.BytesIO(), "PNG")
    content = b64decode(_data_url(png.getvalue()).removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(content)).width == 1400 and len(content) < 2 * PICTURE_BYTES


def test_a_line_break_makes_no_second_work_directory(tmp_path):
    with pytest.raises(PipelineError, match="line break"):
        Job.open("smoke", f"{tmp_path}/work\r")


def test_every_missing_stage_is_named(tmp_path):
    with pytest.raises(PipelineError, match=r"needs the stage prepare, .* it needs teacher, generate and distill\."):
        run_stage("adversarial", Job.open("smoke", str(tmp_path)))
