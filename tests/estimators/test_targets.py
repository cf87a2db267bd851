"""Warps, noise that varies, and the summary's warnings."""

import numpy as np
import pytest
from oracles import METHODS, assert_brackets, dense_evidence, dense_posterior, model_of, wavy
from scipy.integrate import quad
from scipy.optimize import minimize
from scipy.stats import norm

from occamgp import GPRegressor, kernels, load
from occamgp.algebra import leave_one_out
from occamgp.likelihoods.warps import AsinhWarp, PositiveWarp, Unwarped

WARPS = [PositiveWarp(knee=3.0, power=0.6, gain=2.0), AsinhWarp(anchor=-1.0, width=0.5, gain=2.0)]


def log_slope(warp, y):
    step = 1e-6 * np.abs(y)
    return np.log((warp(y + step) - warp(y - step)) / (2 * step))


def lognormal(rows, seed=0):
    X, y = wavy(rows, 2, noise=0.3, seed=seed)
    return X, np.exp(1.5 * y)


@pytest.mark.parametrize("warp", WARPS, ids=lambda warp: type(warp).__name__)
def test_a_warps_inverse_slope_and_moments(warp):
    y = np.geomspace(1e-4, 1e4, 9)
    np.testing.assert_allclose(warp.inverse(warp(y)), y, rtol=1e-10)
    np.testing.assert_allclose(
        np.log(warp.gain) + warp._log_slope(y), log_slope(warp, y), atol=1e-5
    )
    found = Unwarped.of(warp, np.array([1.0, -0.5]), np.array([1.2, 0.7]), joint=True)
    first, second = (
        quad(lambda z, k=k: warp.inverse(z) ** k * norm.pdf(z, 1, 1.2), -15, 15)[0] for k in (1, 2)
    )
    np.testing.assert_allclose([found.mean[0], found.variance[0]], [first, second - first**2])
    correlation = np.array([[1, -0.8], [-0.8, 1]])
    z = np.random.default_rng(0).multivariate_normal([0, 0], correlation, 400_000)
    sampled = np.cov(warp.inverse([1.0, -0.5] + z * [1.2, 0.7]).T)
    np.testing.assert_allclose(found.covariance(correlation), sampled, rtol=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_the_evidence_of_a_warp_includes_its_jacobian(method):
    X, y = lognormal(250)
    gp = GPRegressor(kernel="matern32", method=method, warp=True).fit(X, y)
    warped = dense_evidence(gp.kernel_(X), gp.warp_(y) - gp.mean_, gp.noise_variance_)
    assert_brackets(gp.evidence_, warped + log_slope(gp.warp_, y).sum())
    plain = GPRegressor(kernel="matern32").fit(X, y).evidence_
    assert gp.evidence_.lower > plain.upper + 100
    assert gp.evidence_.targets == plain.targets


def test_the_warp_reaches_the_joint_optimum():
    X, root = wavy(150, 1, noise=0.3)
    y = (root + 3) ** 2

    def cost(point):
        length, variance, noise, knee, power = np.exp(point)
        warp, K = (
            PositiveWarp(knee=knee, power=power),
            kernels.Matern52(lengthscale=length, variance=variance)(X),
        )
        return -dense_evidence(K, warp(y) - warp(y).mean(), noise) - log_slope(warp, y).sum()

    best = -minimize(
        cost, [0, 2, 0, 0, -0.5], method="L-BFGS-B", bounds=[(-6, 9)] * 4 + [(-1.6, 0.7)]
    ).fun
    assert GPRegressor(kernel="matern52", warp=True).fit(X, y).evidence_.lower > best - 0.5


@pytest.mark.parametrize(("rows", "side"), [(400, 1), (400, -1), (2500, -1)])
def test_quantiles_respect_the_warp(rows, side, tmp_path):
    (X, y), (new, new_y) = lognormal(rows), lognormal(3000, seed=1)
    GPRegressor(kernel="matern52", warp=True).fit(X, side * y).save(tmp_path / "m")
    gp = load(tmp_path / "m")
    found = gp.predict_quantiles(new, [0.025, 0.5, 0.975])
    np.testing.assert_allclose(
        np.mean(side * new_y[:, None] < found, axis=0), [0.025, 0.5, 0.975], atol=0.03
    )
    np.testing.assert_allclose(gp.predict_interval(new), found.T[[0, 2]])
    np.testing.assert_allclose(gp.predict_quantiles(new, 0.5), found[:, 1])
    assert side < 0 or found.min() > 0
    draws, (mean, std) = gp.sample_y(new[:3], 100_000), gp.predict(new[:3], return_std=True)
    np.testing.assert_allclose([draws.mean(axis=1), draws.std(axis=1)], [mean, std], rtol=0.03)
    np.testing.assert_allclose(gp.predict(new[:3]), mean)


def test_a_mean_that_the_tail_has_taken_over_is_flagged():
    X, y = lognormal(150)[0], np.exp(7 * np.random.default_rng(0).normal(size=150))
    with pytest.warns(UserWarning, match="In 1 row the mean is driven by a long tail"):
        GPRegressor(kernel="se", warp=True).fit(X, y).predict([[0, 0]])


def test_a_target_that_needs_no_warp_loses_nothing():
    X, y = wavy(200)
    plain, warped = (GPRegressor(kernel="se", warp=warp).fit(X, y) for warp in (False, True))
    assert warped.evidence_.lower > plain.evidence_.lower - 0.5


@pytest.mark.parametrize("tie", [np.round, lambda y: np.maximum(y, 0.3)])
def test_a_warp_does_not_steepen_at_tied_targets(tie):
    X, y = lognormal(200)
    warp, values = GPRegressor(kernel="se", warp=True).fit(X, tie(y)).warp_, np.unique(tie(y))
    least, gap = values[0], np.median(values[:20]) - values[0]
    assert warp(least + gap / 100) - warp(least) < 0.2 * (warp(least + gap) - warp(least))


def test_a_warp_of_two_values_is_refused():
    X, y = lognormal(200)
    with pytest.raises(ValueError, match="under 3 distinct values"):
        GPRegressor(warp=True).fit(X, 1.0 * (y > 1))


def fanning(rows, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, size=(rows, 3))
    deviation = 0.15 * np.exp(X[:, 1])
    return X, np.sin(2 * X[:, 0]) + deviation * generator.normal(size=rows), deviation


@pytest.mark.parametrize("method", METHODS)
def test_noise_that_varies_is_learned(method, tmp_path):
    (X, y, _), (new, _, deviation) = fanning(500), fanning(400, seed=1)
    GPRegressor(average=False, kernel="se", method=method, heteroscedastic=True).fit(X, y).save(
        tmp_path / "m"
    )
    gp = load(tmp_path / "m")
    assert_brackets(gp.evidence_, dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_))
    mean, std = gp.predict(new, return_std=True)
    np.testing.assert_allclose(mean, dense_posterior(gp, X, y, new)[0], atol=5e-3)
    assert np.abs(np.log(std / deviation)).mean() < 0.15


def test_copied_rows_do_not_pull_the_noise_curve_down():
    X, y = wavy(200, 2, noise=0.3)
    copied = np.append(np.arange(200), np.flatnonzero(X[:, 1] > 0.5))
    gp = GPRegressor(kernel="matern32", heteroscedastic=True).fit(X[copied], y[copied])
    assert gp.noise_variance_.min() > 0.03


def test_even_noise_is_not_made_uneven():
    gp = GPRegressor(kernel="se", heteroscedastic=True).fit(*wavy(150, 5))
    assert gp.noise_variance_.max() < 2 * gp.noise_variance_.min()


@pytest.mark.parametrize(
    ("options", "noise", "words"),
    [
        ({"warp": True}, 0.1, "choose one"),
        ({"heteroscedastic": True}, 0.1, "choose one"),
        ({}, [0.1, 0.2], "one for each of the 30 rows"),
        ({}, -np.ones(30), "holds -1 at row 0"),
        ({}, np.nan, "holds nan"),
        ({"warp": "log"}, None, "True, False or 'auto'"),
    ],
)
def test_bad_noise_and_warp_options(options, noise, words):
    with pytest.raises(ValueError, match=words):
        GPRegressor(**options).fit(*wavy(30), noise_variance=noise)


def test_leave_one_out_residuals_match_refitting():
    model = model_of(*wavy(40), kernels.Matern32(), 0.05)
    X, y = model.data.inputs.numpy(), model.targets.numpy()
    K, expected = kernels.Matern32()(X) + 0.05 * np.eye(40), []
    for row in range(40):
        rest = np.arange(40) != row
        gain = np.linalg.solve(K[rest][:, rest], K[rest, row])
        expected.append((y[row] - gain @ y[rest]) / np.sqrt(K[row, row] - gain @ K[rest, row]))
    np.testing.assert_allclose(leave_one_out.exactly(model).residuals, expected)
    np.testing.assert_allclose(leave_one_out.locally(model, 25, 39).residuals, expected[:25])


def test_a_sound_fit_has_no_warnings():
    assert "Warning" not in GPRegressor().fit(*wavy(300, 2)).summary(details=True)


@pytest.mark.parametrize("rows", [400, 2200])
def test_poor_calibration_is_reported(rows):
    X, y = wavy(rows)
    summary = GPRegressor(kernel="se").fit(X, y, noise_variance=0.1).summary(details=True)
    assert (
        "calibration is poor: 100.0% of rows lie in their 95% interval, so it is too wide"
        in summary
    )
    stiff = kernels.Matern52(lengthscale=3.0, variance=1.0, fixed=["lengthscale", "variance"])
    assert "too narrow" in GPRegressor(kernel=stiff).fit(X, y, noise_variance=0.002).summary(
        details=True
    )


def test_copied_rows_are_blamed_for_the_noise_floor():
    X, y = wavy(100, noise=0.3)
    summary = (
        GPRegressor(average=False).fit(np.vstack([X, X]), np.append(y, y)).summary(details=True)
    )
    assert "at its floor" in summary
    assert "in 100 cases a row repeats another" in summary


def test_a_parameter_at_its_limit_is_named():
    X, _ = wavy(100)
    summary = GPRegressor(kernel="matern32").fit(X, X @ [1.0, 2.0, 3.0]).summary(details=True)
    assert "The kernel variance is at its upper limit" in summary
