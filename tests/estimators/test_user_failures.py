"""Cases that other GP libraries' users have reported. More are beside the features they test."""

import tracemalloc

import numpy as np
import pytest
import sklearn
from oracles import (
    METHODS,
    assert_brackets,
    covariance,
    dense_evidence,
    dense_posterior,
    wavy,
    with_policy,
)
from scipy.stats import norm
from sklearn.model_selection import KFold, cross_validate

from occamgp import GPRegressor, kernels, log_evidence
from occamgp.policy import Policy


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kernel", ["matern12", "matern52"])
@pytest.mark.parametrize("apart", [0.0, 1e-12])
def test_a_handful_of_repeated_rows(method, kernel, apart):
    X = np.array([[0.0], [apart], [2 * apart], [1.0], [1.0 + apart], [2.0]])
    y = np.array([1.0, 1.1, 0.9, 3.0, 3.1, 5.0])
    gp = GPRegressor(kernel=kernel, method=method).fit(X, y)
    mean, std = gp.predict([[0.0], [1.0], [1.5]], return_std=True)
    np.testing.assert_allclose(mean, [1.0, 3.05, 4.0], atol=0.35)
    assert 0.05 < std[0] < 0.3
    assert_brackets(gp.evidence_, dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_))


def test_fifty_thousand_rows_at_a_hundred_inputs():
    generator = np.random.default_rng(0)
    sites, which = generator.normal(size=(100, 2)), generator.integers(100, size=50_000)
    y = np.sin(sites[which, 0]) + sites[which, 1] + 0.3 * generator.normal(size=50_000)
    gp = GPRegressor(average=False).fit(sites[which], y)
    assert "50,000 rows (100 distinct)" in gp.summary(details=True)
    # By Bayes' rule, p(y) = p(y | f) p(f) / p(f | y) at any f; here at the group means.
    counts, noise = np.bincount(which), gp.noise_variance_
    means = np.bincount(which, y) / counts
    within = (
        norm.logpdf(y, means[which], noise**0.5).sum()
        - norm.logpdf(0, 0, (noise / counts) ** 0.5).sum()
    )
    between = dense_evidence(gp.kernel_(sites), means - gp.mean_, noise / counts)
    assert gp.evidence_.lower == pytest.approx(within + between, rel=1e-9)
    weights = np.linalg.solve(gp.kernel_(sites) + np.diag(noise / counts), means - gp.mean_)
    np.testing.assert_allclose(
        gp.predict(sites + 0.1), gp.mean_ + gp.kernel_(sites + 0.1, sites) @ weights, atol=1e-7
    )


def test_float32_inputs_packed_far_from_zero():
    X = np.random.default_rng(0).uniform(500, 501, size=(300, 2)).astype(np.float32)
    y = np.sin(6 * X[:, 0].astype(float))
    gp = GPRegressor().fit(X[:200], y[:200].astype(np.float32))
    mean, covariance = gp.predict(X[200:], return_cov=True)
    np.testing.assert_allclose(mean, y[200:], atol=0.01)
    assert np.linalg.eigvalsh(covariance).min() > 0


@pytest.mark.parametrize("threshold", [Policy.train_exactly_up_to, Policy.infer_exactly_up_to])
def test_one_more_row_across_a_threshold(threshold):
    X, y = wavy(threshold + 1)
    fewer, more, again = (
        GPRegressor(kernel="matern32").fit(X[:rows], y[:rows]) for rows in (threshold, None, None)
    )
    assert more.evidence_ == again.evidence_
    added = norm.logpdf(y[-1:], *fewer.predict(X[-1:], return_std=True))[0]
    assert more.evidence_.estimate == pytest.approx(fewer.evidence_.estimate + added, abs=3)
    assert more.evidence_.lower > fewer.evidence_.lower - more.tolerance * threshold


def test_a_million_and_a_half_new_rows_are_streamed():
    X, y = wavy(150, 1)
    gp, new = (
        GPRegressor(average=False, kernel="se").fit(X, y),
        np.linspace(-2, 2, 1_500_000)[:, None],
    )
    tracemalloc.start()  # sees NumPy's arrays, which is where kernel blocks are held
    mean, std = gp.predict(new, return_std=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * new.nbytes
    expected, spread = dense_posterior(gp, X, y, new[::50_000])
    np.testing.assert_allclose(mean[::50_000], expected, atol=1e-8)
    np.testing.assert_allclose(std[::50_000] ** 2, spread.diagonal() + gp.noise_variance_)


def test_several_targets_keep_their_own_scales_and_rows():
    X, y = wavy(200)
    Y = np.column_stack([1e-6 * y, 1e6 * wavy(200, noise=0.5)[1]])
    Y[:60, 0] = Y[50:90, 1] = np.nan
    with pytest.warns(UserWarning, match="is missing in [46]0 rows"):
        gp = with_policy(GPRegressor(), most_related=1).fit(X, Y)
        shared = GPRegressor().fit(X, Y).predict(X)
    mean, std = gp.predict(X, return_std=True)
    assert np.all(np.nanmean(np.abs(shared - Y), 0) < 1.1 * np.nanmean(np.abs(mean - Y), 0))
    for i, present in enumerate(~np.isnan(Y.T)):
        alone = GPRegressor().fit(X[present], Y[present, i])
        np.testing.assert_array_equal([mean[:, i], std[:, i]], alone.predict(X, return_std=True))
        assert gp.evidences_[i] == alone.evidence_
        assert (gp.noise_variance_[i], gp.mean_[i]) == (alone.noise_variance_, alone.mean_)
    assert gp.evidence_.lower == sum(each.lower for each in gp.evidences_)
    assert gp.evidence_.rows == 140 + 160
    assert gp.predict(X[:5], return_cov=True)[1].shape == (5, 5, 2)
    assert gp.sample_y(X[:5], 3).shape == (5, 2, 3)
    assert gp.predict_quantiles(X[:5], [0.1, 0.5, 0.9]).shape == (5, 3, 2)
    np.testing.assert_allclose((gp.predict_interval(X)[1] - mean) / std, 1.96, rtol=0.05)
    assert 0.7 < gp.score(X, Y) < 1


def test_a_column_of_targets_is_one_target():
    X, y = wavy(50)
    flat, column = (GPRegressor().fit(X, shaped) for shaped in (y, y[:, None]))
    assert flat.evidence_ == column.evidence_
    np.testing.assert_array_equal(*(m.predict(X, return_std=True) for m in (flat, column)))


@pytest.mark.parametrize("routed", [False, True])
def test_known_noise_under_cross_validation(routed):
    X, y = wavy(90)
    known = np.linspace(0.005, 0.02, 90)
    with sklearn.config_context(enable_metadata_routing=routed):
        found = cross_validate(
            GPRegressor(kernel="se"),
            X,
            y,
            cv=3,
            params={"noise_variance": known},
            return_estimator=True,
            error_score="raise",
        )
    for gp, (train, _) in zip(found["estimator"], KFold(3).split(X), strict=True):
        np.testing.assert_array_equal(gp.noise_variance_, known[train])


@pytest.mark.parametrize("method", METHODS)
def test_known_noise_is_used_as_given_also_where_inputs_repeat(method):
    generator = np.random.default_rng(0)
    X, known = wavy(300, 2)[0].round(1), 10 ** generator.uniform(-4, 0, 300)
    X[200:] = X[:100]
    y = np.sin(2 * X[:, 0]) + X[:, 1] + known**0.5 * generator.normal(size=300)
    gp = GPRegressor(kernel="matern52", method=method).fit(X, y, noise_variance=known)
    truth = dense_evidence(gp.kernel_(X), y - gp.mean_, known)
    assert_brackets(gp.evidence_, truth)
    assert gp.evidence_.lower > truth - 0.05 * 300
    assert_brackets(
        log_evidence(X, y - gp.mean_, kernel=gp.kernel_, noise_variance=known, method=method), truth
    )
    new = wavy(9, 2, seed=1)[0]
    mean, latent = gp.predict(new, return_std=True, latent=True)
    np.testing.assert_allclose(mean, dense_posterior(gp, X, y, new)[0], atol=5e-3)
    observed = gp.predict(new, return_std=True, noise_variance=known[:9])[1]
    np.testing.assert_allclose(observed**2, latent**2 + known[:9])
    with pytest.warns(UserWarning, match="their mean is used"):
        np.testing.assert_allclose(
            gp.predict(new, return_std=True)[1] ** 2, latent**2 + known.mean()
        )


def test_two_ways_to_state_one_noise_give_the_same_intervals():
    X, y = wavy(80)
    one, each = (GPRegressor().fit(X, y, noise_variance=v) for v in (0.04, np.full(80, 0.04)))
    assert one.noise_variance_ == each.noise_variance_ == 0.04
    for latent in (False, True):
        np.testing.assert_array_equal(*(m.predict_interval(X, latent=latent) for m in (one, each)))
    assert (one.predict_interval(X)[1] > one.predict_interval(X, latent=True)[1]).all()


def test_rows_known_to_be_worthless_change_nothing():
    (X, y), known = wavy(150), np.append([1e10] * 3, [0.01] * 147)
    y[:3] = [1e5, -2e4, 3e5]
    whole, rest = (GPRegressor().fit(X[i:], y[i:], noise_variance=known[i:]) for i in (0, 3))
    np.testing.assert_allclose(whole.predict(X), rest.predict(X), atol=0.05)


def test_known_noise_of_zero_is_floored_and_reported():
    X, y = wavy(40)
    gp = GPRegressor().fit(X, y, noise_variance=0.0)
    assert gp.noise_variance_ == pytest.approx(1e-6 * y.var())
    assert "In 40 rows the known noise was too small" in gp.summary(details=True)


def test_log_evidence_takes_noise_per_row():
    (X, y), noise = wavy(30), np.linspace(0.1, 1, 30)
    found = log_evidence(X, y, kernel=kernels.Matern32(), noise_variance=noise)
    assert found.lower == pytest.approx(
        dense_evidence(covariance("matern32", X, X, 1, 1), y, noise)
    )
