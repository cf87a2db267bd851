"""Targets that share latent functions, against dense algebra on their stacked rows."""

import numpy as np
import pytest
from oracles import assert_gradient, dense_evidence, model_of, with_policy

from occamgp import GPRegressor, compare, kernels, load
from occamgp.algebra import exact
from occamgp.kernels.loadings import Loadings

generator = np.random.default_rng(0)
X, NEW = generator.uniform(0, 6, (70, 2)), generator.uniform(0, 6, (200, 2))
X[1] = X[0]


def truth(x):
    shared = np.sin(1.5 * x[:, 0]) * np.cos(x[:, 1])
    return np.column_stack([shared + 0.05 * x[:, 0], 5000 - 300 * shared])


Y = truth(X) + generator.normal(size=(70, 2)) * [0.03, 20]
Y[12:, 0], Y[3:6, 1] = np.nan, np.nan
ROWS, CODES = np.nonzero(~np.isnan(Y))


@pytest.fixture(scope="module")
def gp():
    return GPRegressor().fit(X, Y)


@pytest.fixture(scope="module")
def mode():
    """With no mixture, so that the fitted values alone give its predictions."""
    return with_policy(GPRegressor(warp=False), averaging_fades=(1, 2)).fit(X, Y)


def dense(gp):
    stacked = np.column_stack([X[ROWS], CODES])
    noisy = gp.kernel_[0](stacked) + np.diag(gp.noise_variance_[CODES])
    return stacked, noisy, Y[ROWS, CODES] - gp.mean_[CODES]


def test_a_scarce_target_borrows_from_a_plentiful_one(gp):
    alone = GPRegressor().fit(X[:12], Y[:12, 0]).predict(NEW)
    mean, std = gp.predict(NEW, return_std=True, latent=True)
    errors = mean - truth(NEW)
    assert errors[:, 0].std() < 0.4 * np.std(alone - truth(NEW)[:, 0])
    assert np.mean(np.abs(errors) < 1.96 * std) > 0.88
    assert float(gp.summary(details=True).split("a correlation of")[1].split()[0]) < -0.85
    assert compare({"shared": gp, "apart": GPRegressor(kernel="se").fit(X, Y)}).names[0] == "shared"


def test_unrelated_targets_stay_apart():
    own = np.column_stack([np.sin(2 * X[:, 0]), np.cos(3 * X[:, 1])])
    found = GPRegressor().fit(X, own + 0.1 * generator.normal(size=own.shape))
    covariance = found.predict_joint(NEW[:3])[1]
    assert (
        "a correlation of" not in found.summary(details=True) and not covariance[:, 0, :, 1].any()
    )
    np.testing.assert_allclose(
        covariance[:, 1, :, 1], found.predict(NEW[:3], return_cov=True)[1][..., 1]
    )


def test_sharing_gives_noise_free_targets_no_lower_floor():
    x = np.linspace(0, 1, 40)[:, None]
    both = np.column_stack([np.sin(5 * x[:, 0]), 2 * np.sin(5 * x[:, 0]) + x[:, 0]])
    found = GPRegressor().fit(x, both)
    assert "a correlation of" in found.summary(details=True)
    assert np.all(found.noise_variance_ > 0.99e-6 * both.var(axis=0))


def test_it_is_the_dense_gp_of_the_stacked_rows(mode):
    stacked, noisy, y = dense(mode)
    assert mode.evidence_.estimate == pytest.approx(dense_evidence(noisy, y, 0.0), abs=1e-5)
    new = np.column_stack([NEW[:4].repeat(2, axis=0), np.tile([0, 1], 4)])
    gain = np.linalg.solve(noisy, mode.kernel_[0](stacked, new)).T
    expected = mode.kernel_[0](new) - gain @ mode.kernel_[0](stacked, new)
    mean, covariance = mode.predict_joint(NEW[:4], latent=True)
    np.testing.assert_allclose(mean, (gain @ y).reshape(4, 2) + mode.mean_, rtol=1e-7)
    np.testing.assert_allclose(covariance.reshape(8, 8), expected, rtol=1e-5, atol=1e-7)


def test_its_scores_are_those_of_the_stacked_rows(mode):
    _, noisy, y = dense(mode)
    inverse = np.linalg.inv(noisy)
    expected = inverse @ y / np.sqrt(inverse.diagonal())
    np.testing.assert_allclose(mode.leave_one_out().residual[ROWS, CODES], expected, atol=1e-5)
    by_rows = mode.leave_one_out(groups=np.arange(70)).residual
    np.testing.assert_allclose(by_rows[ROWS, CODES], expected, atol=1e-5)
    assert np.nansum(mode.evidence_chain().log_density) == pytest.approx(mode.evidence_.estimate)
    assert mode.conditional_evidence(0.5).rows == 6 + 33
    assert mode.certify().probable_lower == pytest.approx(mode.evidence_.lower)


def test_draws_span_the_targets(gp):
    far = np.array([[9.0, 9.0]])
    covariance = gp.predict_joint(far, latent=True)[1][0, :, 0]
    expected = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    for draws in (gp.sample_y(far, 2000, latent=True), gp.sample_functions(2000)(far)):
        assert expected < -0.7 and np.corrcoef(draws[0])[0, 1] == pytest.approx(expected, abs=0.06)


def test_all_else_works_on_it(gp, tmp_path):
    gp.save(tmp_path / "m")
    again, step = load(tmp_path / "m"), np.array([1e-5, 0])
    np.testing.assert_array_equal(again.predict(NEW), gp.predict(NEW))
    np.testing.assert_allclose(gp.predict(NEW[:1]), gp.predict(NEW[:2])[:1])
    slopes = (gp.predict(NEW[:3] + step) - gp.predict(NEW[:3] - step)) / 2e-5
    np.testing.assert_allclose(gp.predict_gradient(NEW[:3])[:, 0], slopes, rtol=1e-4)
    assert "loadings" in gp.report() and len(gp.effects()) == 4
    assert "loading[1]" in gp.hyperparameters()["name"].to_list()
    assert again.update(NEW[:2], truth(NEW[:2])).evidence_.rows == len(ROWS) + 4


def test_many_targets_share_a_few_functions():
    shared = np.sin(X[:40, :1]) * np.arange(1, 6)
    many = shared + 0.1 * np.random.default_rng(1).normal(size=shared.shape)
    many[8:, 4] = np.nan
    found = GPRegressor().fit(X[:40, :1], many).predict(X[:40, :1])
    alone = GPRegressor().fit(X[:8, :1], many[:8, 4]).predict(X[:40, :1])
    assert np.abs(found - shared)[:, 4].mean() < 0.5 * np.abs(alone - shared[:, 4]).mean()


def test_the_loadings_gradient():
    kernel = Loadings(loading=[0.7, -1.2]).on(2) * kernels.Matern32(fixed="variance").on([0, 1])
    kernel[0].kernel.scales[1] = 3.0
    stacked = np.column_stack([X[ROWS], CODES])
    assert_gradient(exact.objective, model_of(stacked, np.sin(stacked.sum(axis=1)), kernel, 0.1))
