"""The Kalman filter against dense algebra, for each kernel of time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_brackets, assert_gradient, dense_evidence, model_of
from scipy.integrate import dblquad

from occamgp import kernels, log_evidence
from occamgp.algebra import exact, leave_one_out, state_space
from occamgp.algebra import posterior as posteriors
from occamgp.inference.state_space import StateSpace
from occamgp.kernels import waves
from occamgp.kernels.calendar import YEAR
from occamgp.runtime.run import Run
from occamgp.tiles import tiles_for


def rows(count, seed=0, low=0, high=40):
    """A time with ties and gaps, a group, and a number."""
    generator = np.random.default_rng(seed)
    t = generator.uniform(low, high, count).round(1)
    X = np.column_stack([t, generator.integers(0, 3, count), generator.normal(size=count)])
    return X, np.sin(t) + t / 10 + generator.normal(size=count)


def each_group(kernel):
    return kernel.on(0) * kernels.Intercepts(variance=0.7).on(1)


WALK = kernels.RandomWalk(variance=0.3, origin=-5)
SLOPE = kernels.DampedSlope(lengthscale=4, variance=0.2, origin=3)
SEASON = kernels.Season(period=6.3, harmonics=3, smoothness=1.5, lengthscale=30, variance=2)
KERNELS = {
    "walk": WALK.on(0),
    "slope": SLOPE.on(0),
    "season": SEASON.on(0),
    "weekends": kernels.Season(period=1, harmonics=2, clock="Asia/Tokyo", weekends=True).on(0),
    "matern12": kernels.Matern12(lengthscale=2).on(0),
    "matern32": kernels.Matern32(lengthscale=3, variance=2).on(0),
    "matern52": kernels.Matern52(lengthscale=4, fixed="variance").on(0),
    "regression": SLOPE.on(0) + kernels.Linear(variance=[0.1, 2]).on([0, 2]) + SEASON.on(0),
    "shared and own": SEASON.on(0) + each_group(SLOPE) + kernels.Intercepts().on(1),
    "separate series": each_group(SLOPE) + each_group(SEASON) + kernels.Intercepts().on(1),
}


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    monkeypatch.setattr(posteriors, "_MOST_CROSSED", 0)
    monkeypatch.setattr(state_space, "_ROWS", 25)  # so that there are several stretches
    return KERNELS[request.param]


def test_the_evidence_and_its_gradient(kernel):
    X, y = rows(70)
    model = model_of(X, y, kernel, 0.4)
    found, dense = state_space.objective(model, model.system), exact.objective(model)
    assert found.value == pytest.approx(dense_evidence(kernel(X), y, 0.4), rel=1e-10)
    assert dense.value == pytest.approx(found.value, rel=1e-10)
    np.testing.assert_allclose(found.gradient, dense.gradient, rtol=1e-7, atol=1e-9)
    assert_gradient(lambda each: state_space.objective(each, model.system), model)
    assert np.linalg.eigvalsh(found.curvature()).min() > -1e-8


def test_predictions_before_among_and_after_the_rows(kernel):
    (X, y), new = rows(70), rows(30, 1, -20, 70)[0]
    new[:3], new[3, 1] = X[:3], 9
    model = model_of(X, y, kernel, 0.4)
    posterior, tiles = StateSpace(model.data, Run()).infer(model.gp).posterior, model.tiles
    gain = np.linalg.solve(kernel(X) + 0.4 * np.eye(70), kernel(X, new)).T
    covariance, points = kernel(new) - gain @ kernel(X, new), tiles.points(torch.from_numpy(new))
    truth = gain @ y, covariance.diagonal()
    np.testing.assert_allclose(posterior.marginal(tiles, points), truth, atol=1e-8)
    np.testing.assert_allclose(posterior.mean(tiles, points), truth[0], atol=1e-8)
    np.testing.assert_allclose(posterior.covariance(tiles, points), covariance, atol=1e-8)


def test_leaving_each_row_out(kernel):
    X, y = rows(60)
    model = model_of(X, y, kernel, 0.4)
    inverse = np.linalg.inv(kernel(model.data.inputs.numpy()) + np.diag(model.noise))
    deviations = inverse.diagonal() ** -0.5
    truth = inverse @ model.targets.numpy() * deviations, deviations
    np.testing.assert_allclose(leave_one_out.exactly(model), truth, atol=1e-9)


def test_random_waves_have_the_kernels_covariance(kernel):
    X = torch.from_numpy(rows(12)[0])
    drawn = (waves.features(kernel, X.mean(0), np.random.default_rng(s))(X) for s in range(8))
    found = sum(each @ each.T for each in drawn).detach() / (8 * waves.COUNT)
    assert np.abs(found.numpy() - kernel(X.numpy())).max() < 0.06 * kernel(X.numpy()).max()


def test_one_row_at_a_time(kernel):
    X, new = rows(20)[0], rows(1, 1)[0]
    tiles = tiles_for(kernel, torch.from_numpy(X[0]))
    found = (
        tiles.row(tiles.scaled(new), tiles.packed(X))[0],
        tiles.prior_variance(tiles.scaled(new)),
    )
    np.testing.assert_allclose(np.append(*found), kernel(new, np.vstack([X, new]))[0], atol=1e-10)


def test_a_damped_slope_is_the_integral_of_its_slope():
    truth = dblquad(lambda s, t: 0.2 * np.exp(-abs(s - t) / 4), 3, 9, 3, 14, epsabs=1e-6)[0]
    assert SLOPE([[9.0]], [[14.0]]).item() == pytest.approx(truth, rel=1e-4)


def test_the_clocks():
    days = np.array(["2023-03", "2024-03", "2100-03"], "datetime64[M]").astype("datetime64[D]")
    yearly = kernels.Season(period=YEAR, clock="months", lengthscale=1e30)
    np.testing.assert_allclose(yearly(days.astype(float)), 1, atol=1e-9)
    noons = np.array(["2024-03-30T11", "2024-03-31T10"], "datetime64[h]").astype(float) / 24
    daily = kernels.Season(period=1, clock="Europe/Paris", lengthscale=1e30, weekends=True)
    np.testing.assert_allclose(daily(noons), 1, atol=1e-9)
    assert not daily(noons + 2).any()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from(list(KERNELS)), st.floats(-9, 1))
def test_its_bracket_holds(seed, name, log_noise):
    (X, y), noise = rows(50, seed), np.exp(log_noise)
    found = log_evidence(X, y, kernel=KERNELS[name], noise_variance=noise, method="state_space")
    assert_brackets(found, dense_evidence(KERNELS[name](X), y, noise))
