"""The noise of the metrics, and who wins."""

import csv
import json
import math
from dataclasses import replace

import pytest
import torch
from scipy import stats

from xyzflow.models.critics.frechet import frechet_distance, moments
from xyzflow.pipeline.metrics.quality import Target
from xyzflow.pipeline.metrics.replicates import frechet_influences, replicates
from xyzflow.pipeline.reporting.plots import quality_against_time
from xyzflow.pipeline.reporting.ranking import DISTANCE, ERROR, Ranking, Row, lead
from xyzflow.pipeline.reporting.results import Results


def scored(name, points, reference):
    target = Target(*moments(reference), reference)
    distance = frechet_distance(*moments(points), target.mean, target.cov)
    estimates = replicates(distance, *frechet_influences(points, target))
    return Row(name, len(points), 4, {DISTANCE: distance}, {DISTANCE: estimates})


def contests(trials, width, shifts, shared=0.0):
    """Rankings of models whose features are skewed and correlated. The reference's shift is 0."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(8, width, generator=generator) / 8**0.5

    def noise():
        return torch.randn(100, 8, generator=generator)

    for _ in range(trials):
        reference, common = (noise() @ mixing).relu(), noise()
        latents = [shared**0.5 * common + (1 - shared) ** 0.5 * noise() + shift for shift in shifts]
        rows = [scored(str(number), (it @ mixing).relu(), reference) for number, it in enumerate(latents)]
        yield Ranking(rows, None, "FD", True)


def row(name, distance=None, error=None, steps=4):
    """Each score is a list of replicates."""
    estimates = {metric: values for metric, values in {DISTANCE: distance, ERROR: error}.items() if values}
    return Row(name, 100, steps, {metric: sum(it) / len(it) for metric, it in estimates.items()}, estimates)


@pytest.mark.parametrize("count", [6, 40], ids=["fewer images than features", "more"])
def test_an_images_influence_is_the_derivative_of_the_distance_by_its_weight(count):
    generator = torch.Generator().manual_seed(0)
    sets = [torch.randn(size, 8, generator=generator).double() * scale + scale for size, scale in ((count, 2), (30, 1))]
    weights = [torch.ones(len(points), dtype=torch.float64, requires_grad=True) for points in sets]
    means = [weight @ points / weight.sum() for weight, points in zip(weights, sets, strict=True)]
    a, b = (
        (weight / weight.mean() / (len(points) - 1)).sqrt()[:, None] * (points - mean)
        for weight, points, mean in zip(weights, sets, means, strict=True)
    )
    distance = (means[0] - means[1]).square().sum() + a.square().sum() + b.square().sum()
    (distance - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")).backward()
    for influence, weight in zip(frechet_influences(sets[0], Target(*moments(sets[1]), sets[1])), weights, strict=True):
        expected = len(weight) * weight.grad  # to within the n / (n − 1) of an unbiased covariance
        assert (influence - influence.mean() - expected).norm() < 1.5 / len(weight) * expected.norm()


@pytest.mark.parametrize("shared", [0, 0.9], ids=["other noise", "much the same noise"])
def test_two_draws_of_one_model_have_a_winner_once_in_twenty(shared):
    winners = sum(ranking.winner is not None for ranking in contests(400, 8, [1, 1], shared))
    assert 9 <= winners <= 33  # 99.5% of a binomial of 400 at 5%


@pytest.mark.parametrize(("width", "shifts"), [(8, [0, 0]), (8, [1] * 4), (128, [0.5, 0.5])])
def test_perfect_models_many_rivals_and_wide_features_make_false_winners_no_more_common(width, shifts):
    assert sum(ranking.winner is not None for ranking in contests(40, width, shifts)) <= 5


@pytest.mark.parametrize("width", [8, 128])
def test_a_better_model_wins(width):
    assert {ranking.winner and ranking.winner.name for ranking in contests(10, width, [1, 0.3, 1.2], 0.5)} == {"1"}


def test_the_lead_in_a_mean_has_the_interval_of_scipys_paired_t_test():
    ours, theirs = torch.rand(2, 9, generator=torch.Generator().manual_seed(0)).double()
    rows = [row("", error=replicates(float(errors.mean()), errors)) for errors in (ours, theirs)]
    difference, margin = lead(*rows, ERROR)
    interval = stats.ttest_rel(theirs, ours).confidence_interval(0.95)
    assert (difference - margin, difference + margin) == pytest.approx(tuple(interval))


def test_without_real_data_nearness_to_the_teacher_decides():
    rows = [row("3 calls", [600, 601, 602], [14, 14.1, 13.9], 3), row("5 calls", [610, 611.1, 612], [1.1, 1.2, 1], 5)]
    assert Ranking(rows, None, "FD", True).winner.name == "3 calls"
    assert Ranking(rows, None, "FD", False).verdict == (
        "Best: 5 calls, with error 1.10 in 5 steps. It leads 3 calls by 12.90±0.00. By FD alone, 3 calls is ahead."
    )


def test_a_fine_tuned_student_is_judged_by_its_distance_even_without_real_data():
    rows = [
        row("adversarial", [600, 601, 602], [14, 14.1, 13.9], 1),
        row("regression", [610, 611.1, 612], [1, 1.2, 1], 1),
    ]
    results = Results("features", "FD", "the teacher", rows, None, [], real_reference=False)
    assert results.ranking.winner.name == "adversarial"
    assert "By error alone, regression is ahead" in results.verdict and "error decides" not in results.table()


def test_a_winner_must_beat_every_rival_but_its_twin():
    first, twin, steady, erratic = row("a", [1, 2, 3]), row("b", [1, 2, 3]), row("c", [2, 3, 4.1]), row("d", [0, 2, 9])
    diverged = row("e", [math.nan] * 3)
    assert Ranking([diverged, first, twin, steady], None, "FD", True).winner is first
    tied = Ranking([first, twin, steady, erratic], None, "FD", True)
    assert (tied.winner, tied.leader, tied.twins) == (None, first, {"b": "a"})
    assert tied.verdict == "No winner: a, with FD 2.00 in 4 steps, leads d by 1.67±9.40, which is within the noise."


def test_distances_from_different_numbers_of_images_have_no_winner():
    ranking = Ranking([row("a", [1, 2, 3]), replace(row("b", [11, 12, 13.1]), samples=200)], None, "FD", True)
    assert ranking.winner is None and "number of images" in ranking.verdict


@pytest.mark.parametrize(("rival", "winner"), [([5, 6, 7.1], "a"), ([0, 2, 9], None)])
def test_the_files_and_the_table_give_one_verdict(tmp_path, rival, winner):
    rows = [row("teacher", [0, 1, 2]), row("a", [1, 2, 3]), row("b", rival)]
    results = Results("net", "FD", "photos", rows, row("real data", [0, 0, 1]), [])
    results.save(tmp_path)
    record = json.loads((tmp_path / "results.json").read_text())
    lines = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert record["winner"] == next((line["model"] for line in lines if line["winner"] == "True"), None) == winner
    assert record["verdict"] in " ".join(results.table().split()) and "2.00±2.48" in results.table()
    assert float(lines[1]["frechet_distance_margin"]) == pytest.approx(stats.t.ppf(0.975, 2) / 3**0.5)


@pytest.mark.parametrize("samples", [9, 1000])
def test_results_of_version_1_name_no_winner_and_show_no_distance_of_few_images(samples):
    rows = [{"name": str(n), "samples": samples, "steps": 4, "metrics": {DISTANCE: 77 * n, ERROR: n}} for n in (1, 9)]
    record = {"version": 1, "extractor": "net", "distance": "FD", "reference": "x", "floor": None, "notes": []}
    results = Results.from_json(record | {"rows": rows})
    assert results.ranking.winner is None and "did not measure its noise" in results.ranking.verdict
    assert ("77.00" in results.table()) == (samples == 1000)


def test_the_solvers_are_drawn_in_both_errors_beside_rows_that_have_only_a_distance():
    def measured(name, steps, **metrics):
        return Row(name, 100, steps, metrics, {metric: [value, 1.1 * value] for metric, value in metrics.items()})

    other = measured("other system", None, frechet_distance=1)
    student = measured("regression", 4, frechet_distance=5, teacher_error=2, perceptual_error=0.1, seconds_per_image=1)
    solvers = [
        measured(name, calls, teacher_error=error, perceptual_error=perceptual, seconds_per_image=calls)
        for name, calls, error, perceptual in [("a", 4, 9, 0.4), ("b", 4, 8, 0.5), ("a", 6, 2, 0.2)]
    ]
    figure = quality_against_time([other, student], Ranking([other, student], None, "FD", True), solvers=solvers)
    curves = [axes.lines[-1].get_xydata().tolist() for axes in figure.axes[1:]]
    assert curves == [[[4, 8], [6, 2]], [[4, 0.4], [6, 0.2]]]
    assert len(figure.legends[0].get_texts()) == 3
