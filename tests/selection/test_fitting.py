"""What a fit chooses, when it stops, and how it survives trouble."""

import copy

import numpy as np
import pytest
import torch
from custom_kernels import Cauchy, Polynomial, TorchMatern32
from oracles import METHODS, assert_brackets, covariance, dense_evidence, wavy, with_policy
from scipy.optimize import minimize

from occamgp import GPRegressor, kernels, log_evidence
from occamgp.algebra import exact
from occamgp.errors import NumericalError
from occamgp.kernels.stationary import BY_NAME
from occamgp.numerics import dense
from occamgp.runtime import budget


def truth_of(gp, X, y):
    return dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_)


def rmse(gp, X, y):
    return np.sqrt(np.mean((gp.predict(X) - y) ** 2))


@pytest.fixture(scope="module")
def dense_optimum():
    X, y = wavy(500, 2)

    def cost(point):
        a, b, variance, noise = np.exp(point)
        K = kernels.Matern32(lengthscale=[a, b], variance=variance)(X)
        return -dense_evidence(K, y - y.mean(), noise)

    return X, y, -minimize(cost, [0, 0, 0, -3], method="L-BFGS-B", bounds=[(-8, 8)] * 4).fun


@pytest.mark.parametrize("method", METHODS)
def test_training_reaches_the_dense_optimum(method, dense_optimum):
    X, y, optimum = dense_optimum
    gp = GPRegressor(kernel="matern32", method=method).fit(X, y)
    assert gp.stop_reason_ == "tolerance"
    assert_brackets(gp.evidence_, truth_of(gp, X, y))
    assert truth_of(gp, X, y) > optimum - 0.01 * len(y)
    again = log_evidence(
        X, y - gp.mean_, kernel=gp.kernel_, noise_variance=gp.noise_variance_, method=method
    )
    spread = 3 * (again.stderr + gp.evidence_.stderr) + 1e-8
    assert again.estimate == pytest.approx(gp.evidence_.estimate, abs=spread)


@pytest.mark.parametrize(
    ("name", "size"), [("matern12", 400), ("matern32", 400), ("se", 400), ("matern12", 4200)]
)
def test_auto_finds_the_kernel_that_made_the_data(name, size):
    generator = np.random.default_rng(1)
    X = generator.uniform(0, 6, size=(size, 2))
    K = BY_NAME[name](lengthscale=[1.0, 2.0])(X) + 1e-4 * np.eye(size)
    y = np.linalg.cholesky(K) @ generator.normal(size=size)
    gp = GPRegressor().fit(X, y)
    assert type(gp.kernel_) is BY_NAME[name]
    assert 1.5 < gp.kernel_.lengthscale[1] / gp.kernel_.lengthscale[0] < 2.6
    assert gp.evidence_.lower > dense_evidence(K, y - y.mean(), 0.0) - 0.05 * size
    assert_brackets(gp.evidence_, truth_of(gp, X, y))


@pytest.mark.parametrize("method", ["auto", "sgpr"])
def test_a_fast_signal_is_not_mistaken_for_noise(method):
    generator = np.random.default_rng(0)
    X = generator.uniform(size=(700, 1))
    y = np.sin(300 * X[:, 0]) + 0.1 * generator.normal(size=700)
    assert GPRegressor(method=method).fit(X, y).noise_variance_ < 0.02


def test_a_given_kernel_is_a_start_that_stays_unchanged():
    X, y = wavy(150)
    kernel = Cauchy(lengthscale=2.0, variance=3.0, fixed="variance") + Polynomial().on(1)
    before = copy.deepcopy(kernel.state_dict())
    gp = GPRegressor(kernel=kernel).fit(X, y)
    torch.testing.assert_close(kernel.state_dict(), before)
    assert gp.kernel_[0].variance == pytest.approx(3.0)
    assert gp.kernel_[0].lengthscale.shape == ()
    assert gp.evidence_.lower > dense_evidence(kernel.double()(X), y - y.mean(), 0.01) + 5
    assert gp.evidence_.lower == pytest.approx(truth_of(gp, X, y))
    assert "ran on torch" in gp.summary(details=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_composite_kernel_trains_with_every_method(method):
    X, y = wavy(260)
    kernel = kernels.Matern52().on([0, 2]) * kernels.SquaredExponential().on(1)
    gp = GPRegressor(kernel=kernel, method=method).fit(X * 1e3, y * 1e-3)
    assert_brackets(gp.evidence_, truth_of(gp, X * 1e3, y * 1e-3))
    assert gp.noise_variance_ == pytest.approx(1e-8, rel=0.4)


@pytest.mark.parametrize("method", METHODS)
def test_the_same_seed_repeats_without_reading_the_clock(method, monkeypatch):
    X, y = wavy(600)
    monkeypatch.setattr(budget, "time", None)
    first, second = (GPRegressor(kernel="matern52", method=method).fit(X, y) for _ in range(2))
    assert first.evidence_ == second.evidence_
    np.testing.assert_array_equal(first.predict(X), second.predict(X))


def test_units_and_offsets_change_nothing():
    X, y = wavy(250)
    plain = GPRegressor().fit(X, y)
    moved = X * [1e-9, 1.0, 1e12] + [0, 1e6, -1e14]
    scaled = GPRegressor().fit(moved, 1e7 * y + 1e9)
    np.testing.assert_allclose((scaled.predict(moved) - 1e9) / 1e7, plain.predict(X), atol=1e-4)
    expected = plain.evidence_.lower - 250 * np.log(1e7)
    assert scaled.evidence_.lower == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_a_noise_free_line_is_interpolated_and_the_floor_reported(method):
    X, _ = wavy(300)
    y = X @ [1.0, 2.0, 3.0]
    gp = GPRegressor(method=method).fit(X, y)
    assert rmse(gp, X, y) < 1e-3
    assert gp.noise_variance_ == pytest.approx(1e-6 * y.var())
    assert "at its floor" in gp.summary(details=True)
    assert_brackets(gp.evidence_, truth_of(gp, X, y))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1, 2, 40])
def test_a_constant_target(method, size):
    gp = GPRegressor(method=method).fit(wavy(size)[0], np.full(size, 0.1))
    mean, std = gp.predict(wavy(5, seed=1)[0], return_std=True)
    np.testing.assert_array_equal(mean, 0.1)
    assert np.all(np.isfinite(std) & (std > 0))
    assert "constant" in gp.summary(details=True)


def test_repeated_inputs_are_merged_exactly():
    X, y = wavy(900, 2)
    X = X.round()
    gp = GPRegressor(heteroscedastic=False).fit(X, y)
    assert gp.evidence_.estimate == pytest.approx(truth_of(gp, X, y))
    assert f"({len(np.unique(X, axis=0))} distinct)" in gp.summary(details=True)


def test_pure_noise_is_called_noise():
    X, _ = wavy(300, 1)
    assert "as noise" not in GPRegressor().fit(*wavy(300, noise=2.0)).summary(details=True)
    assert "as noise" in GPRegressor().fit(X, wavy(300, seed=5)[0][:, 0]).summary(details=True)


@pytest.mark.parametrize("seed", range(3, 7))
def test_pure_noise_is_reported_and_predicted_as_noise(seed):
    table = np.random.default_rng(seed).normal(size=(200, 5))
    gp = GPRegressor().fit(table[:, 1:], table[:, 0])
    reported = gp.noise_variance_ + gp.model_.targets[0].diagnostics.unresolved
    assert reported > 0.5 * table[:, 0].var() and "may say nothing" in gp.summary(details=True)
    mean, std = gp.predict(np.random.default_rng(9).normal(size=(200, 4)), return_std=True)
    assert mean.std() < 0.3 and std.mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", ["auto", "sgpr", "cglb"])
def test_a_time_limit_leaves_a_usable_model(method):
    X, y = wavy(4100)
    gp = GPRegressor(method=method, time_limit=1e-6).fit(X, y)
    assert gp.stop_reason_ == "time_limit"
    assert_brackets(gp.evidence_, truth_of(gp, X, y))
    assert rmse(gp, *wavy(200, seed=1)) < 0.3


def test_effort_is_bounded():
    X, y = wavy(1500)
    gp = with_policy(GPRegressor(kernel="matern12", method="sgpr", tolerance=1e-4), effort=2e9)
    gp.fit(X, y)
    assert gp.stop_reason_ == "effort"
    assert "was not reached" in gp.summary(details=True)
    assert_brackets(gp.evidence_, truth_of(gp, X, y))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stage", ["trying starts", "optimising"])
def test_an_interrupt_keeps_the_best_state_and_is_raised_again(method, stage, monkeypatch):
    X, y = wavy(600)
    reports = []

    def report(self, doing, value=None):
        if doing.startswith(stage):
            reports.append(value)
            if len(reports) == (6 if stage == "trying starts" else 1):
                raise KeyboardInterrupt

    monkeypatch.setattr(budget.Budget, "report", report)
    gp = GPRegressor(kernel="matern32", method=method)
    with pytest.raises(KeyboardInterrupt):
        gp.fit(X, y)
    assert gp.stop_reason_ == "interrupted"
    assert_brackets(gp.evidence_, truth_of(gp, X, y))
    first_guess = covariance("matern32", X, X, 3**0.5 * X.std(0), y.var())
    assert gp.evidence_.estimate > dense_evidence(first_guess, y - y.mean(), 0.1 * y.var()) + 50


def test_a_failed_factorisation_raises_the_noise_and_says_so(monkeypatch):
    factorise = exact.factorise

    def fragile(tiles, points, noise):
        if noise.min() < 0.05:
            raise NumericalError
        return factorise(tiles, points, noise)

    monkeypatch.setattr(exact, "factorise", fragile)
    X, y = wavy(2100)
    gp = GPRegressor(kernel="se").fit(X, y)
    assert "could not be factorised" in gp.summary(details=True)
    assert gp.evidence_.lower == pytest.approx(truth_of(gp, X, y))


@pytest.mark.parametrize("method", METHODS)
def test_a_kernel_that_is_no_covariance_is_named(method):
    class Broken(kernels.Kernel):
        def forward(self, a, b):
            return (a @ b.T).log()

    with pytest.raises(ValueError, match="positive semi-definite"):
        GPRegressor(kernel=Broken(), method=method).fit(*wavy(50))


@pytest.mark.parametrize("method", METHODS)
def test_the_algebra_that_a_gpu_would_run_gives_the_same_fit(method, monkeypatch):
    X, y = wavy(250)
    expected = GPRegressor(kernel="matern32", method=method).fit(X, y)
    monkeypatch.setattr(dense, "_on_cpu", lambda tensor: False)
    gp = GPRegressor(kernel=TorchMatern32(), method=method).fit(X, y)
    assert_brackets(gp.evidence_, truth_of(gp, X, y))
    assert gp.evidence_.estimate == pytest.approx(expected.evidence_.estimate, abs=1.5)
    np.testing.assert_allclose(*(m.predict(X, return_std=True) for m in (gp, expected)), atol=0.03)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_callers_autograd_mode_changes_nothing(mode):
    X, y = wavy(150)
    expected = GPRegressor(kernel=Cauchy()).fit(X, y)
    with mode():
        gp = GPRegressor(kernel=Cauchy()).fit(X, y)
        np.testing.assert_array_equal(gp.predict(X), expected.predict(X))


def test_with_the_whole_kernel_fixed_only_the_noise_is_learned():
    kernel = kernels.Matern52(lengthscale=1.5, variance=2.0, fixed=["lengthscale", "variance"])
    gp = GPRegressor(kernel=kernel).fit(*wavy(300))
    assert repr(gp.kernel_) == repr(kernel)
    assert gp.noise_variance_ < 0.02


def test_a_race_ends_near_the_exact_optimum_when_the_metric_moves_far():
    """One input has an effect at each of its many levels, so its lengthscale must shrink."""
    generator, size = np.random.default_rng(2), 5000
    X, levels = generator.normal(size=(size, 4)), np.sort(generator.normal(size=600))
    level = generator.integers(600, size=size)
    X[:, 1] = levels[level]
    X[:, 0] = 0.5 * X[:, 0] + X[:, 1]
    y = np.sin(0.5 * X[:, 0]) + 0.05 * (X[:, 2] + X[:, 3]) + 0.1 * np.sin(9 * X[:, 1])
    y += 0.1 * generator.normal(size=600)[level] + 0.12 * generator.normal(size=size)
    raced = GPRegressor(kernel="matern32").fit(X, y)
    best = GPRegressor(kernel=raced.kernel_, method="exact").fit(X, y)
    assert raced.evidence_.estimate > best.evidence_.estimate - 0.002 * size
