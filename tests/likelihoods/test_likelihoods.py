"""Each likelihood against adaptive quadrature, SciPy's distributions and plain sampling."""

import numpy as np
import pytest
import torch
from custom_likelihoods import GammaNoise, OwnPoisson, student
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from occamgp.likelihoods.classes import Bernoulli, Softmax
from occamgp.likelihoods.counts import Poisson


def tensors(y, mean, variance):
    return (torch.tensor(each, dtype=torch.float64) for each in ([y], [[mean]], [[variance]]))


def expectation(function, mean, variance, peaks=()):
    std = variance**0.5
    points = [(peak - mean) / std for peak in peaks if abs(peak - mean) < 12 * std]
    weighted = lambda z: function(mean + std * z) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)  # noqa: E731
    return integrate.quad(weighted, -12, 12, points=[0, *points], limit=200)[0]


CASES = {
    "bernoulli": (Bernoulli(), 1.0, lambda f: special.log_expit(f)),
    "poisson": (Poisson(), 3.0, lambda f: 3 * f - np.exp(f) - np.log(6)),
    "student_t": (
        student(3.0, 0.2),
        0.7,
        lambda f: stats.t.logpdf(0, 3) - np.log(0.2) - 2 * np.log1p((0.7 - f) ** 2 / 0.12),
    ),
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=30)
@given(st.floats(-8, 8), st.floats(-4, 2.5))
def test_expectations_and_their_proven_bounds(name, mean, log_variance):
    (likelihood, y, log_prob), variance = CASES[name], 10**log_variance
    variance = min(variance, 9.0) if name == "poisson" else variance
    truth, given = expectation(log_prob, mean, variance, [0, y]), list(tensors(y, mean, variance))
    with torch.no_grad():
        assert float(likelihood.accurate_log_prob(*given)[0]) == pytest.approx(
            truth, rel=1e-4, abs=1e-4
        )
        assert float(likelihood.log_prob_bound(*given)) <= truth + 1e-7 * (1 + abs(truth))
        found = likelihood.log_predictive(*given).exp()
    density = expectation(lambda f: np.exp(log_prob(f)), mean, variance, [y, np.log(y)])
    assert float(found) == pytest.approx(density, rel=0.03, abs=1e-9)


@pytest.mark.parametrize("variance", [0.01, 1.0, 400.0])
def test_bernoulli_probabilities(variance):
    found = Bernoulli().class_probabilities(*list(tensors(1, -1.5, variance))[1:], 2)[0]
    truth = expectation(special.expit, -1.5, variance, [0])
    np.testing.assert_allclose(found, [1 - truth, truth], atol=1e-5)


@pytest.mark.parametrize("spread", [0.03, 1.0, 5.0])
def test_softmax_against_sampling(spread):
    generator = np.random.default_rng(0)
    mean, std = 2 * generator.normal(size=(12, 4)), spread * generator.uniform(0.5, 1, (12, 4))
    logs = special.log_softmax(mean + std * generator.normal(size=(40_000, 12, 4)), axis=-1)
    y, moments = torch.zeros(12, dtype=torch.float64), (torch.tensor(mean), torch.tensor(std**2))
    truth, chance = logs[..., 0].mean(axis=0), 0.03 * spread
    bound = Softmax().log_prob_bound(y, *moments).numpy()
    assert np.all(bound <= truth + chance)
    assert np.all(bound >= truth - chance - 0.3 * spread**2)
    reported, error = Softmax().accurate_log_prob(y, *moments)
    assert abs(float(reported.sum()) - truth.sum()) < 4 * error + chance
    np.testing.assert_allclose(
        Softmax().class_probabilities(*moments, 4), np.exp(logs).mean(0), atol=0.03
    )


def started(likelihood, y):
    likelihood.double().initialise(torch.tensor(y, dtype=torch.float64))
    return likelihood


@pytest.mark.parametrize("variance", [1e-4, 0.5])
@pytest.mark.parametrize(
    ("likelihood", "draw", "error"),
    [
        (Poisson(), lambda f, g: g.poisson(np.exp(f)), 0.004),
        (student(5.0, 0.2), lambda f, g: f + 0.2 * g.standard_t(5, f.shape), 0.004),
        (started(OwnPoisson(), [0, 1, 4, 30]), lambda f, g: g.poisson(np.exp(f)), 0.015),
        (started(GammaNoise(), [0.5, 1, 4, 30]), lambda f, g: g.gamma(3, np.exp(f) / 3), 0.008),
    ],
    ids=["poisson", "student_t", "own counts", "own positive"],
)
def test_new_observations_against_sampling(likelihood, draw, error, variance):
    generator, means = np.random.default_rng(1), np.array([-0.5, 2.0, 6.0])
    f = means[:, None] + variance**0.5 * generator.normal(size=(3, 200_000))
    truth, found = draw(f, generator), likelihood.observations(means, np.full(3, variance))
    np.testing.assert_allclose(found.moments(), [truth.mean(1), truth.var(1)], rtol=0.06)
    for probability in (0.025, 0.5, 0.9):
        value = found.quantile(probability)
        assert np.all(np.mean(truth < value[:, None], axis=1) < probability + error)
        reached = np.mean(truth <= value[:, None], axis=1)
        assert np.all(reached > probability - error)
        np.testing.assert_allclose(found.cdf(value), reached, atol=error)
    drawn = found.draw(f[:, :20_000], generator)
    np.testing.assert_allclose(
        [drawn.mean(1), drawn.std(1)], [truth.mean(1), truth.std(1)], rtol=0.08
    )
