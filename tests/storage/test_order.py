import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xyzflow.storage.order import batch_indices


def stream(seed, batch_size, count, length):
    steps = range(-(-length // batch_size))
    return np.concatenate([batch_indices(seed, step, batch_size, count) for step in steps])[:length]


@given(st.integers(-5, 2**70), st.integers(8, 200), st.integers(1, 150))
def test_each_epoch_holds_every_index_once_whatever_the_batch_size(seed, batch_size, count):
    order = stream(seed, batch_size, count, 3 * count)
    assert (np.sort(order.reshape(3, count)) == np.arange(count)).all()
    assert (order == batch_indices(seed, 0, 3 * count, count)).all()


def test_epochs_and_seeds_are_unrelated():
    orders = np.concatenate([batch_indices(seed, 0, 20_000, 10_000).reshape(2, -1) for seed in (0, 1)])
    correlations = np.corrcoef([*orders, np.arange(10_000), np.roll(orders[0], 1)])
    assert np.abs(correlations - np.eye(6)).max() < 0.04  # four standard deviations


def test_every_index_is_equally_likely_at_every_position():
    orders = batch_indices(0, 0, 10 * 5000, 10).reshape(5000, 10)
    counts = np.stack([np.bincount(column) for column in orders.T])
    assert ((counts - 500) ** 2 / 500).sum() < 150  # χ²: mean 90, deviation 14


def test_a_batch_of_class_sorted_images_mixes_classes_as_a_random_draw_does():
    distinct = [len(set(batch_indices(0, step, 128, 1_280_000) // 1280)) for step in range(200)]
    assert abs(np.mean(distinct) - 1000 * (1 - 0.999**128)) < 0.75


def test_a_late_step_of_a_large_store_needs_memory_for_its_batch_alone():
    tracemalloc.start()
    indices = batch_indices(0, 290_000, 128, 2_500_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (indices.dtype, len(set(indices))) == (np.int64, 128)
    assert peak < 200_000
