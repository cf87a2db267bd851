"""Exposures, trials, weights, censoring and order, against SciPy's distributions and quadrature."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats
from scipy.special import expit

from occamgp import GPClassifier, GPRegressor, load
from occamgp.cli import run
from occamgp.conditions import Conditions
from occamgp.errors import InputError
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.censored import Censored
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.dispersed import Binomial, NegativeBinomial
from occamgp.likelihoods.ordinal import Ordinal

Y, MEAN, VARIANCE = np.array([1.0, 3, 0, 2]), np.array([0.3, -1, 0.5, 1.2]), [0.2, 1.5, 0.01, 0.6]
SIZES, SIDES = np.array([4.0, 30, 2, 2]), np.array([0.0, 1, -1, 0])
CUTS, RANKS = np.array([-np.inf, 0, 1, 2, np.inf]), [2, 0, 3, 1]


def tobit(y, f, i):
    return [stats.norm.logpdf, stats.norm.logsf, stats.norm.logcdf][int(SIDES[i])](y, f)


CASES = {
    "poisson": (Poisson, "exposure", lambda y, f, i: stats.poisson.logpmf(y, SIZES[i] * np.exp(f))),
    "negative binomial": (
        NegativeBinomial,
        "exposure",
        lambda y, f, i: stats.nbinom.logpmf(y, 5, 1 / (1 + 0.2 * SIZES[i] * np.exp(f))),
    ),
    "binomial": (Binomial, "trials", lambda y, f, i: stats.binom.logpmf(y, SIZES[i], expit(f))),
    "censored": (lambda: Censored(warps=False), "censored", tobit),
    "ordinal": (
        lambda: Ordinal(RANKS),
        "trials",
        lambda y, f, i: np.log(np.diff(expit(CUTS - f))[RANKS[int(y)]]),
    ),
}


def expectation(function, i):
    def integrand(z):
        return function(MEAN[i] + VARIANCE[i] ** 0.5 * z) * stats.norm.pdf(z)

    return integrate.fixed_quad(np.vectorize(integrand), -7, 7, n=60)[0]


def bound_to_rows(name):
    make, column, log_prob = CASES[name]
    return make().for_rows(Conditions({column: SIDES if column == "censored" else SIZES})), log_prob


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_expectations_match_quadrature_and_bounds_lie_below(name):
    likelihood, log_prob = bound_to_rows(name)
    given = torch.tensor(Y), torch.tensor(MEAN)[:, None], torch.tensor(np.array(VARIANCE))[:, None]
    expected = [expectation(lambda f, i=i: log_prob(Y[i], f, i), i) for i in range(4)]
    np.testing.assert_allclose(likelihood.expected_log_prob(*given), expected, rtol=1e-4)
    assert np.all(likelihood.log_prob_bound(*given).numpy() <= np.add(expected, 1e-4))
    densities = [expectation(lambda f, i=i: np.exp(log_prob(Y[i], f, i)), i) for i in range(4)]
    np.testing.assert_allclose(likelihood.log_predictive(*given).exp(), densities, rtol=0.02)


@pytest.mark.parametrize("name", ["poisson", "negative binomial", "binomial"])
def test_new_counts_follow_the_likelihood(name):
    likelihood, log_prob = bound_to_rows(name)
    found, generator = likelihood.observations(MEAN, np.array(VARIANCE)), np.random.default_rng(0)
    below = [
        expectation(lambda f, i=i: np.exp(log_prob(np.arange(Y[i] + 1), f, i)).sum(), i)
        for i in range(4)
    ]
    np.testing.assert_allclose(found.cdf(Y), below, atol=3e-3)
    f = MEAN[:, None] + np.sqrt(VARIANCE)[:, None] * generator.normal(size=(4, 200_000))
    draws, (mean, variance) = found.draw(f, generator), found.moments()
    np.testing.assert_allclose(mean, draws.mean(axis=1), rtol=0.02)
    np.testing.assert_allclose(variance, draws.var(axis=1), rtol=0.15)
    np.testing.assert_allclose(found.quantile(0.8), np.quantile(draws, 0.8, axis=1), atol=1)


def test_the_censored_power_is_one_warp_in_torch_and_in_numpy():
    (likelihood := Censored()).initialise(y := torch.tensor([0.3, 2.0, 9.0, 50.0]).double())
    warp, deviation = likelihood.output_warp, likelihood.added_variance**0.5
    expected = stats.norm.logpdf(warp(y), 1.0, deviation) + warp.log_slope(y.numpy())
    np.testing.assert_allclose(likelihood.log_prob(y, torch.ones(4)).detach(), expected)
    np.testing.assert_allclose(warp.inverse(warp(y)), y)


generator = np.random.default_rng(0)
X, NEW = generator.uniform(0, 6, (150, 1)), np.array([[1.5], [3.0], [4.5]])
SIZE, RATE = generator.choice([2.0, 10, 50], 150), np.exp(np.sin(X[:, 0]))
NEW_RATE, COUNTS = np.exp(np.sin(NEW[:, 0])), generator.poisson(SIZE * RATE)


@pytest.mark.parametrize("dispersion", [0.0, 0.3])
def test_an_exposure_scales_the_counts(dispersion, tmp_path):
    own = np.random.default_rng(1)
    y = own.poisson(SIZE * RATE * own.gamma(1 / 0.3, 0.3, 150)) if dispersion else COUNTS
    gp = GPRegressor().fit(X, y, exposure=SIZE)
    assert getattr(gp.likelihood_, "dispersion", 0.0) == pytest.approx(dispersion, abs=0.12)
    np.testing.assert_allclose(gp.predict(NEW), NEW_RATE, rtol=0.1 + dispersion)
    mean, covariance = gp.predict(NEW, exposure=[1, 10, 1000], return_cov=True)
    np.testing.assert_allclose(mean, gp.predict(NEW) * [1, 10, 1000])
    draws = gp.sample_y(NEW, 4000, exposure=[1, 10, 1000])
    np.testing.assert_allclose(draws.var(axis=1), covariance.diagonal(), rtol=0.2)
    assert 0.8 < gp.leave_one_out().residual.std() < 1.2 and "Average effects" in gp.report()
    gp.save(tmp_path / "m")
    again = load(tmp_path / "m").update(X[:3], y[:3], exposure=SIZE[:3])
    np.testing.assert_allclose(again.predict(NEW), gp.predict(NEW), rtol=0.1)
    with pytest.raises(InputError, match="both the training rows and the new"):
        gp.update(X[:3], y[:3])


def test_successes_of_trials():
    y = np.random.default_rng(2).binomial(SIZE.astype(int), RATE / 3)
    gp = GPRegressor().fit(X, y, trials=SIZE)
    np.testing.assert_allclose(gp.predict(NEW), NEW_RATE / 3, atol=0.05)
    low, high = gp.predict_interval(X, trials=SIZE)
    assert np.mean((low <= y) & (y <= high)) > 0.93 and np.all(high <= SIZE)


@pytest.mark.parametrize("side", [1, -1])
def test_censoring_is_undone(side):
    truth = RATE * np.exp(0.3 * np.random.default_rng(3).normal(size=150))
    limit = 2.2 if side > 0 else 0.45
    hidden = side * (truth - limit) > 0
    y = np.where(hidden, limit, truth)
    gp = GPRegressor().fit(X, y, censored=side * hidden)
    np.testing.assert_allclose(gp.predict_quantiles(NEW, 0.5), NEW_RATE, rtol=0.15)
    assert 0.8 < gp.leave_one_out().residual.std() < 1.2
    assert gp.sample_y(NEW, 4000).mean(axis=1) == pytest.approx(gp.predict(NEW), rel=0.03)


def test_a_weight_is_a_precision_under_gaussian_noise():
    y = RATE + np.random.default_rng(4).normal(size=150) / SIZE**0.5
    weights = np.where(np.arange(150) < 5, 0, SIZE)
    gp = GPRegressor(kernel="se", average=False).fit(
        X, y + 99 * (weights == 0), sample_weight=weights
    )
    K = gp.kernel_(X[5:]) + np.diag(gp.noise_variance_ * SIZE[5:].mean() / SIZE[5:])
    expected = gp.mean_ + gp.kernel_(NEW, X[5:]) @ np.linalg.solve(K, y[5:] - gp.mean_)
    np.testing.assert_allclose(gp.predict(NEW), expected, rtol=1e-7)
    assert gp.noise_variance_ * SIZE[5:].mean() == pytest.approx(1, abs=0.25)
    skewed = GPRegressor().fit(X, np.exp(y), sample_weight=SIZE)
    assert skewed.warp_ is not None and 0.8 < skewed.leave_one_out().residual.std() < 1.2


def test_a_weight_repeats_a_count():
    weights, gp = (
        np.arange(40) % 3 + 1,
        GPRegressor(kernel="se", likelihood="poisson", average=False),
    )
    repeated = gp.fit(X[:40].repeat(weights, 0), COUNTS[:40].repeat(weights)).evidence_.elbo
    weighted = gp.fit(X[:40], COUNTS[:40], sample_weight=weights).evidence_.elbo
    assert weighted == pytest.approx(repeated, abs=1)


def test_the_default_finds_small_counts_and_leaves_rounded_numbers():
    own = np.random.default_rng(5)
    x = own.uniform(0, 6, (400, 1))
    counts = own.poisson(np.exp(2 * np.sin(x[:, 0]) - 1) * own.gamma(1, 1, 400))
    gp = GPRegressor().fit(x, counts)
    assert isinstance(gp.likelihood_, NegativeBinomial)
    assert GPRegressor().fit(x, np.round(9 + x[:, 0] + own.normal(size=400))).likelihood_ is None
    assert gp.update([[1.0]], [0.5]).likelihood_ is None


def test_your_own_likelihood_sees_the_columns():
    class Own(Likelihood):
        discrete = True

        def log_prob(self, y, f, exposure):
            return torch.distributions.Poisson(exposure * f.exp()).log_prob(y)

    own, built_in = (
        GPRegressor(kernel="se", likelihood=each).fit(X, COUNTS, exposure=SIZE)
        for each in (Own(), "poisson")
    )
    assert own.evidence_.elbo == pytest.approx(built_in.evidence_.elbo, abs=1)
    expected = built_in.predict(NEW, exposure=[2, 50, 2])
    np.testing.assert_allclose(own.predict(NEW, exposure=[2, 50, 2]), expected, rtol=0.03)


def test_an_ordered_categorical_is_ordinal(tmp_path):
    names, cuts = np.array(["poor", "fair", "good", "best"]), np.array([-1.5, 0, 1.5])
    f = 2 * np.sin(X[:, 0]) + np.random.default_rng(6).logistic(size=150)
    y = pd.Series(pd.Categorical(names[np.searchsorted(cuts, f)], names, ordered=True))
    gp = GPClassifier().fit(X, y)
    assert isinstance(gp.likelihood_, Ordinal) and gp.classes_.tolist() == sorted(names)
    truth = np.diff(expit(np.r_[-np.inf, cuts, np.inf] - 2 * np.sin(NEW)))[:, np.argsort(names)]
    np.testing.assert_allclose(gp.predict_proba(NEW), truth, atol=0.15)
    gp.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict_proba(NEW), gp.predict_proba(NEW))
    assert "ordinal" in gp.report()
    with pytest.raises(InputError, match="order of these labels"):
        GPClassifier(likelihood="ordinal").fit(X, y.astype(str))


@pytest.mark.parametrize(
    ("options", "columns", "words"),
    [
        ({}, {"exposure": 0 * SIZE}, "exposure holds 0 at row 0"),
        ({}, {"exposure": SIZE[:9]}, "one for each of the 150 rows"),
        ({}, {"trials": SIZE}, "successes cannot come of"),
        ({}, {"censored": SIZE}, "1 where the truth is above"),
        ({}, {"sample_weight": 0.0}, "weight is zero"),
        ({"likelihood": "gaussian"}, {"exposure": SIZE}, "no use for exposure"),
        ({"likelihood": "student_t"}, {"censored": 0}, "no use for censored"),
    ],
)
def test_columns_that_cannot_be_used_are_refused(options, columns, words):
    with pytest.raises(InputError, match=words):
        GPRegressor(**options).fit(X, COUNTS, **columns)


def test_the_command_takes_the_columns_and_reads_limits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lead = [
        f"{value:.3f}" if value > 0.5 else "< 0.5"
        for value in RATE * (1 + 0.1 * np.sin(99 * X[:, 0]))
    ]
    table = pd.DataFrame({"x": X[:, 0], "years": SIZE, "claims": COUNTS, "lead": lead})
    table.to_csv("t.csv", index=False)

    def predicted(*words):
        assert run(["fit", "t.csv", "--kernel", "se", "--features", "x", *words]) == 0
        capsys.readouterr()
        assert run(["predict", "model.occam", "t.csv"]) == 0
        return pd.read_csv(io.StringIO(capsys.readouterr().out))

    found = predicted("--target", "claims", "--exposure", "years")
    np.testing.assert_allclose(found["claims_mean"], SIZE * RATE, rtol=0.2)
    found = predicted("--target", "lead")
    np.testing.assert_allclose(found["lead_mean"], RATE, rtol=0.25)
    assert found["lead_mean"].min() < 0.45
    assert run(["fit", "t.csv", "--target", "claims", "--trials", "x"]) == 2
    assert "row 2" in capsys.readouterr().err
