import pytest
import torch

from xyzflow.models.critics.frechet import frechet_distance
from xyzflow.models.critics.population import ClassPopulation, class_moments, class_statistics

LABELS = torch.tensor([0, 1, 1] * 20)  # class 2 has no image


def features(seed, positions=4):
    random = torch.Generator().manual_seed(seed)
    mixed = torch.randn(60, positions, 3, generator=random) @ torch.randn(3, 3, generator=random)
    return mixed + torch.randn(2, 3, generator=random)[LABELS, None]


def statistics(points):
    means = torch.stack([points[label == LABELS].double().mean((0, 1)) for label in (0, 1)])
    return means, (points - means[LABELS, None]).flatten(0, 1).T.cov(correction=0)


def distance(points, real):
    (means, within), (real_means, real_within), zero = statistics(points), statistics(real), torch.zeros(3)
    return (
        float((means - real_means)[LABELS].square().sum(1).mean()) + frechet_distance(zero, within, zero, real_within)
    ) / 3


@pytest.fixture
def fitted():
    population = ClassPopulation(positions=4, width=3, classes=3)
    population.fit(class_moments(features(0), LABELS, 3))
    return population


def test_the_moments_of_parts_add_up_to_the_statistics_of_the_whole():
    points = features(0)
    moments = sum(class_moments(*part, 3) for part in zip(points.split(25), LABELS.split(25), strict=True))
    counts, means, within = class_statistics(moments, 3)
    assert counts.tolist() == [20, 40, 0]
    torch.testing.assert_close((means[:2], within), statistics(points), rtol=0, atol=1e-5)


def test_real_data_has_unit_variance_and_no_loss(fitted):
    real = fitted.project(features(0))
    assert real.square().mean() == pytest.approx(1, rel=1e-4)
    assert fitted.loss(real, LABELS) < 1e-8


def test_a_settled_population_gives_the_frechet_distance_and_its_gradient(fitted):
    real, points = fitted.project(features(0)), fitted.project(features(1))
    for _ in range(60):
        fitted.loss(points, LABELS)
        fitted.update()
    expected = distance(points, real)
    assert fitted.distance(class_moments(points, LABELS, 3)) == pytest.approx(expected, rel=1e-4)

    nudge = 1e-3 * features(2)
    change = (distance(points + nudge, real) - distance(points - nudge, real)) / 2
    loss = fitted.loss(points.requires_grad_(), LABELS)
    assert loss.item() == pytest.approx(expected, rel=1e-3)
    assert (torch.autograd.grad(loss, points)[0] * nudge).sum().item() == pytest.approx(change, rel=1e-2)
