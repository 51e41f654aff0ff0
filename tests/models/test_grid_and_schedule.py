import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xyzflow.models.errors import ModelError
from xyzflow.models.grid import Grid
from xyzflow.models.schedule import Schedule, progressive, teacher_states, uniform_times


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_joining_undoes_splitting(channels, across, cell, token):
    grid = Grid(channels, across * cell * token, cell, token)
    latents = torch.randn(2, 3, *grid.shape)
    assert torch.equal(grid.join(grid.split(latents)), latents)


def test_patches_and_their_tokens_are_row_major():
    assert Grid(1, 4, 2).positions().tolist() == [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]


def test_a_cell_that_does_not_fit_names_those_that_do():
    with pytest.raises(ModelError, match="one of 1, 2, 4, 8, 16"):
        Grid(16, 16, 3)


def test_equation_5_gives_the_papers_schedule():
    assert progressive(4) == (5, 4, 3, 2)
    assert progressive(6, least=2) == (5, 4, 3, 2, 2, 2)


def test_steps_snap_to_the_teachers_states():
    assert teacher_states([[5, 4, 3, 2]], 50) == (0, 10, 12, 17, 20, 25, 30, 33, 38, 40, 50)
    assert len(teacher_states([[5, 4, 3, 2], [8, 4, 2, 1]], 50)) == 15
    assert Schedule.snapped([3], uniform_times(50)).times[0] == pytest.approx((1, 0.66, 0.34, 0))


@pytest.mark.parametrize("steps", [0, 51])
def test_a_patch_cannot_take_more_steps_than_its_teacher_or_none(steps):
    with pytest.raises(ModelError, match="1 to 50"):
        Schedule.snapped([steps], uniform_times(50))
