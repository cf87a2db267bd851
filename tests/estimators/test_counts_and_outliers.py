"""`GPRegressor` with a likelihood that is not Gaussian."""

import numpy as np
import pytest
import torch
from custom_likelihoods import GammaNoise, OwnNormal, OwnPoisson
from oracles import dense_evidence, mixed_table, wavy

from occamgp import GPRegressor, compare, kernels, load
from occamgp.fitted.findings import Findings
from occamgp.likelihoods import Likelihood

generator = np.random.default_rng(0)
X = generator.uniform(0, 6, (120, 1))
RATE = np.exp(1.5 + np.sin(X[:, 0]))
COUNTS = generator.poisson(RATE).astype(float)


@pytest.fixture(scope="module")
def poisson():
    return GPRegressor(likelihood="poisson", kernel="se").fit(X, COUNTS)


def test_counts_give_the_rate_and_whole_numbers(poisson):
    mean, std = poisson.predict(X, return_std=True)
    rate, spread = poisson.predict(X, return_std=True, latent=True)
    assert np.mean(np.abs(mean / RATE - 1)) < 0.12
    np.testing.assert_allclose([rate, std**2], [mean, rate + spread**2])
    low, high = poisson.predict_interval(X)
    assert np.mean((low <= COUNTS) & (high >= COUNTS)) > 0.94
    draws = poisson.sample_y(X[:4], 20_000)
    assert np.all(np.append(draws, [low, high]) % 1 == 0)
    np.testing.assert_allclose(np.cov(draws), poisson.predict(X[:4], return_cov=True)[1], atol=0.4)
    np.testing.assert_allclose(
        poisson.sample_functions(500)(X[:9]).mean(axis=1), rate[:9], rtol=0.05
    )
    slope = (poisson.predict(X + 1e-5) - poisson.predict(X - 1e-5)) / 2e-5
    np.testing.assert_allclose(poisson.predict_gradient(X)[:, 0], slope, atol=1e-3)
    evidence = poisson.evidence_
    assert (evidence.measure, evidence.lower, evidence.upper) == (
        "probability",
        evidence.elbo,
        np.inf,
    )


def test_leaving_out_is_near_a_fit_without_the_row(poisson):
    found, row = poisson.leave_one_out(), int(np.argmax(COUNTS - RATE))
    fitted, others = poisson.kernel_, np.arange(len(X)) != row
    kernel = kernels.SquaredExponential(
        lengthscale=fitted.lengthscale, variance=fitted.variance, fixed=["lengthscale", "variance"]
    )
    truth = (
        GPRegressor(likelihood="poisson", kernel=kernel).fit(X[others], COUNTS[others]).predict(X)
    )
    assert abs(found.mean[row] - truth[row]) < 0.2 * abs(poisson.predict(X)[row] - truth[row])
    assert not found.exact
    assert 0.8 < found.residual.std() < 1.2


def test_a_likelihood_of_your_own_matches_the_one_built_in(poisson):
    own = GPRegressor(likelihood=OwnPoisson(), kernel="se").fit(X, COUNTS)
    assert own.evidence_.elbo == pytest.approx(poisson.evidence_.elbo, abs=0.1)
    assert own.evidence_.lower == -np.inf
    found, truth = (each.predict(X, return_std=True) for each in (own, poisson))
    np.testing.assert_allclose(found, truth, rtol=0.04)


def test_your_own_normal_noise_gives_the_exact_gp():
    X, y = wavy(60, 2)
    y = 1e6 + 100 * y
    own = GPRegressor(average=False, likelihood=OwnNormal(10.0), kernel="se").fit(X, y)
    exact = GPRegressor(average=False, kernel="se").fit(X, y, noise_variance=100.0)
    assert own.evidence_.elbo == pytest.approx(exact.evidence_.estimate, abs=0.5)
    np.testing.assert_allclose(
        own.predict_interval(X + 0.1), exact.predict_interval(X + 0.1), atol=3, rtol=0
    )


def test_your_own_is_trained_on_a_copy_and_needed_to_load(tmp_path):
    y, given = np.random.default_rng(1).gamma(20, RATE / 20), GammaNoise()
    gp = GPRegressor(likelihood=given, kernel="se").fit(X, y)
    assert float(gp.likelihood_.log_shape.detach().exp()) == pytest.approx(20, rel=0.35)
    assert float(given.log_shape.detach().exp()) == pytest.approx(3)
    gp.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m", likelihood=given).predict(X), gp.predict(X))
    with pytest.raises(ValueError, match="your own likelihood class 'GammaNoise'"):
        load(tmp_path / "m")
    changed = type("GammaNoise", (GammaNoise,), {"log_prob": lambda self, y, f: -((y - f) ** 2)})
    with pytest.raises(ValueError, match=r"likelihood given to load.* differs"):
        load(tmp_path / "m", likelihood=changed())
    assert "observation, 95%" in gp.report()


def own(log_prob):
    return type("Mine", (Likelihood,), {"log_prob": lambda self, y, f: log_prob(y, f)})()


def test_without_its_constants_only_the_function_is_predicted():
    gp = GPRegressor(likelihood=own(lambda y, f: y * f - f.exp()), kernel="se").fit(X, COUNTS)
    assert np.abs(gp.predict(X, latent=True) - np.log(RATE)).mean() < 0.12
    with pytest.raises(ValueError, match=r"does not sum to 1.*latent=True"):
        gp.predict(X)
    assert "components" in gp.report()


@pytest.mark.parametrize("size", [8.0, 1e8])
def test_outliers_lose_their_say(size):
    (X, y), (new, truth) = wavy(150, 2), wavy(200, 2, noise=0.0, seed=1)
    spoiled = y + size * (np.arange(150) % 15 == 0)
    robust, clean = (
        GPRegressor(likelihood="student_t", kernel="se").fit(X, spoiled),
        GPRegressor(kernel="se"),
    )
    errors = [np.std(gp.predict(new) - truth) for gp in (robust, clean.fit(X, y))]
    assert errors[0] < 1.3 * errors[1]
    assert robust.likelihood_.scale == pytest.approx(0.1, rel=0.35)
    assert set(np.argsort(-robust.leave_one_out().residual)[:10]) == set(range(0, 150, 15))
    found = compare({"robust": robust, "plain": clean.fit(X, spoiled)})
    assert (found.names[0], found.verdicts) == ("robust", ("likely",))


def test_a_season_is_found_in_counts():
    days = np.arange(160.0)[:, None]
    rate = np.exp(2 + np.sin(2 * np.pi * days[:, 0] / 7))
    gp = GPRegressor(likelihood="poisson").fit(
        days[:130], np.random.default_rng(0).poisson(rate[:130])
    )
    assert "periodic" in gp.summary(details=True)
    assert np.mean(np.abs(gp.predict(days[130:]) / rate[130:] - 1)) < 0.2


@pytest.mark.parametrize("likelihood", ["poisson", "student_t"])
@pytest.mark.parametrize("value", [0.0, 7e9])
def test_a_constant_target(likelihood, value):
    gp = GPRegressor(likelihood=likelihood).fit(X[:25], np.full(25, value))
    np.testing.assert_allclose(gp.predict(X[:25]), value, rtol=1e-3, atol=0.05)
    assert "constant" in gp.summary(details=True)


@pytest.mark.parametrize("refit", [False, True])
def test_updates(poisson, refit):
    gp = GPRegressor(likelihood="poisson", kernel="se").fit(X[:20], COUNTS[:20])
    before = gp.kernel_.lengthscale
    gp.update(X[20:], COUNTS[20:], refit=refit)
    assert np.allclose(gp.kernel_.lengthscale, before, rtol=1e-9) != refit
    assert gp.evidence_.elbo == pytest.approx(poisson.evidence_.elbo, abs=0.1 if refit else 3.0)
    with pytest.raises(ValueError, match="negative"):
        gp.update(X[:1], [-1])
    assert gp.evidence_.rows == 120


@pytest.mark.parametrize("likelihood", ["poisson", "student_t"])
def test_a_table_with_two_targets_is_saved_and_reported(likelihood, tmp_path):
    frame = mixed_table(60).drop(columns=["sample", "remark"])
    numbers = frame.pop("yield").to_numpy()
    counts = np.round(np.exp(2 + (numbers - numbers.mean()) / numbers.std()))
    gp = GPRegressor(likelihood=likelihood, kernel="se").fit(frame, np.c_[counts, counts // 2])
    gp.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    np.testing.assert_array_equal(loaded.predict_interval(frame), gp.predict_interval(frame))
    assert gp.score(frame, np.c_[counts, counts // 2]) > 0.6
    assert loaded.summary(details=True) == gp.summary(details=True)
    assert gp.evidence_.elbo == sum(each.elbo for each in gp.evidences_)
    assert f">{likelihood}" in loaded.report().partition("Method and numerics")[2]


@pytest.mark.parametrize(
    ("options", "y", "words"),
    [
        ({}, COUNTS - 2, r"'y': -\d is negative"),
        ({}, COUNTS + 0.5, "not a whole number .* use a warp"),
        ({"warp": True}, COUNTS, "A warp needs Gaussian noise"),
        ({"method": "exact"}, COUNTS, "Method 'exact' needs Gaussian noise"),
        ({"likelihood": "student"}, COUNTS, "Did you mean 'student_t'"),
        ({"likelihood": Likelihood()}, COUNTS, "must define log_prob"),
        ({"likelihood": OwnPoisson()}, COUNTS + 0.5, "no whole number"),
        ({"likelihood": GammaNoise()}, COUNTS - 2, "not finite for the target -2"),
        ({"likelihood": own(lambda y, f: (y * f).sum())}, COUNTS, "do not sum"),
        ({"likelihood": own(lambda y, f: -((y - f.detach()) ** 2))}, COUNTS, "no gradient"),
    ],
)
def test_bad_input_is_named(options, y, words):
    with pytest.raises(ValueError, match=words):
        GPRegressor(**{"likelihood": "poisson"} | options).fit(X, y)


def test_what_needs_gaussian_noise_says_so(poisson):
    values = poisson.hyperparameters()["value"].to_list()
    assert values == pytest.approx([*poisson.kernel_.lengthscale, poisson.kernel_.variance])
    for method in (poisson.evidence_chain, poisson.conditional_evidence):
        with pytest.raises(ValueError, match="needs Gaussian noise"):
            method()
    with pytest.raises(ValueError, match="needs Gaussian noise"):
        poisson.predict_certified(X)
    with pytest.raises(ValueError, match="Only Gaussian noise can be known"):
        poisson.predict(X, noise_variance=1.0)


def test_the_bound_holds_for_huge_counts():
    """So large a count is a Gaussian observation of the log rate."""
    gp = GPRegressor(likelihood="poisson", kernel="se").fit(X[:20], y := np.full(20, 7e11))
    truth = dense_evidence(gp.kernel_(X[:20]), np.log(y) - gp.mean_, 1 / y[0]) - np.log(y).sum()
    assert truth - 0.1 < gp.evidence_.lower < truth + 3e-4


def test_one_outlier_does_not_set_the_scale_of_a_constant():
    gp = GPRegressor(likelihood="student_t", kernel="se").fit(X[:40], [1e6, *[5.0] * 39])
    np.testing.assert_allclose(gp.predict_interval(X[50:55]), 5.0, atol=0.1)


@pytest.mark.parametrize("method", ["svgp", "inverse_free"])
def test_rare_inputs_among_repeated_ones_get_their_points(method):
    inputs = np.append(np.zeros(660), np.linspace(1, 30, 40))[:, None]
    rate = np.exp(3 + 1.5 * np.sin(inputs[:, 0]))
    gp = GPRegressor(likelihood="poisson", kernel="se", method=method)
    gp.fit(inputs, np.random.default_rng(0).poisson(rate))
    assert np.mean(np.abs(gp.predict(inputs[660:]) / rate[660:] - 1)) < 0.2


def test_counts_with_a_ceiling_that_none_reached():
    binomial = own(lambda y, f: torch.distributions.Binomial(10, logits=f).log_prob(y))
    binomial.discrete, y = True, np.random.default_rng(5).binomial(10, 0.7, 40).clip(max=8)
    gp = GPRegressor(likelihood=binomial, kernel="se").fit(X[:40], y)
    np.testing.assert_allclose(gp.predict(X[:40]), y.mean(), atol=0.5)
    assert np.all(gp.predict_quantiles(X[:5], 0.995) == 10)


def test_a_lone_spike_in_counts_is_warned_of():
    gp = GPRegressor(likelihood="poisson", kernel="se").fit(X[:40], [1000, *[0] * 39])
    assert "Predicted mean counts are far above" in gp.summary(details=True)


def test_relevance_is_a_share_for_a_skewed_target_too():
    gp = GPRegressor(likelihood="student_t", kernel="se").fit(
        np.c_[X, X[::-1]][:60], np.exp(X[:60, 0])
    )
    assert 0.7 < Findings(gp.model_, 0, gp.policy).relevance[0] < 1.3
