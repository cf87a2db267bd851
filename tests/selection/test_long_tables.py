"""What serves long tables, with its thresholds lowered so that dense algebra can check it."""

from dataclasses import replace

import numpy as np
import pytest
from oracles import evidence_under, with_policy
from scipy.stats import Covariance, multivariate_normal

from occamgp import GPRegressor, kernels, load
from occamgp.policy import Policy

generator = np.random.default_rng(0)
X, NEW = generator.random((1200, 2)), generator.random((6, 2))
ROUGH = np.abs(np.sin(19 * X[:, 0])) * np.sign(np.sin(13 * X[:, 1])) + 0.02 * generator.normal(
    size=1200
)


LOWERED = Policy(
    train_exactly_up_to=100,
    infer_exactly_up_to=100,
    dense_up_to=100,
    long_table=500,
    long_subset=150,
    long_sample=400,
)
NO_PRODUCTS = replace(LOWERED, fewest_products=10**9)


@pytest.fixture(scope="module")
def local():
    return with_policy(GPRegressor(kernel="matern12"), NO_PRODUCTS).fit(X, ROUGH)


def dense_evidence(kernel, noise, y):
    covariance = kernel(X) + noise * np.eye(len(X))
    factor = np.linalg.cholesky(covariance)
    return multivariate_normal(cov=Covariance.from_cholesky(factor)).logpdf(y)


@pytest.mark.parametrize("seed", range(4))
def test_the_bounds_hold_without_any_product(seed, monkeypatch):
    monkeypatch.delattr("occamgp.algebra.finite.FiniteGP.multiply")
    length, noise = np.exp(np.random.default_rng(seed).uniform([-4, -7], [0, 0]))
    kernel = [kernels.Matern12, kernels.Matern32][seed % 2](lengthscale=length, variance=1.0)
    kernel = kernel + kernels.Periodic(period=0.3).on(0) if seed == 3 else kernel
    found = evidence_under(NO_PRODUCTS, X, ROUGH, kernel, noise)
    exact = dense_evidence(kernel, noise, ROUGH)
    assert -np.inf < found.lower <= exact <= found.upper
    assert np.isnan(found.stderr)


def test_a_rough_table_is_predicted_from_neighbours(local, tmp_path):
    kernel, noise, centred = local.kernel_, local.noise_variance_, ROUGH - local.mean_
    assert local.evidence_.method == "neighbours" and "error is unknown" in local.summary(
        details=True
    )
    assert local.evidence_.estimate == pytest.approx(dense_evidence(kernel, noise, centred), abs=5)
    solved = np.linalg.solve(kernel(X) + noise * np.eye(len(X)), kernel(X, NEW))
    exact = kernel(NEW) - kernel(NEW, X) @ solved
    mean, std = local.predict(NEW, return_std=True, latent=True)
    assert np.all(np.abs(mean - local.mean_ - centred @ solved) < 0.05 * std)
    assert (std**2 >= exact.diagonal() - 1e-12).all()
    np.testing.assert_allclose(
        local.predict(NEW, return_cov=True, latent=True)[1], exact, atol=1e-4
    )
    local.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict(NEW), mean)


def test_a_loose_bound_is_not_mistaken_for_a_model_of_noise():
    # In 150 rows, the first input shows only by chance.
    gp = with_policy(
        GPRegressor(kernel="matern12"), NO_PRODUCTS, local_inducing=16, long_subset=500
    ).fit(X, ROUGH)
    assert gp.evidence_.lower < -2 * len(X) and gp.noise_variance_ < 0.05 * ROUGH.var()
    assert "without a useful bound" in gp.summary(details=True) and "proven" not in gp.summary(
        details=True
    )


def test_a_long_table_has_one_posterior_and_a_close_bound():
    gp = with_policy(GPRegressor(kernel="matern12"), LOWERED).fit(X, ROUGH)
    exact, found = dense_evidence(gp.kernel_, gp.noise_variance_, ROUGH - gp.mean_), gp.evidence_
    assert exact - 0.01 * len(X) < found.lower <= exact
    assert abs(found.estimate - exact) < 4 * found.stderr and gp.stop_reason_ == "tolerance"
    mean, std = gp.predict(NEW, return_std=True, latent=True)
    assert np.all(np.abs(gp.sample_functions(100)(NEW).mean(axis=1) - mean) < 0.4 * std)


def test_what_follows_such_a_fit(local):
    step = np.array([1e-7, 0.0])
    ahead, behind = (np.array(local.predict(NEW + s, return_std=True)) for s in (step, -step))
    slopes = np.array(local.predict_gradient(NEW, return_std=True))[..., 0]
    np.testing.assert_allclose(slopes, (ahead - behind) / 2e-7, rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="no one function"):
        local.sample_functions()
    assert (local.hyperparameters()["stderr"] > 0).any()


def test_a_warp_from_some_rows_keeps_the_evidence_in_the_targets_units():
    y = np.exp(2 * X[:, 0] + 0.3 * np.random.default_rng(1).normal(size=len(X)))
    gp = with_policy(GPRegressor(kernel="se", warp=True), LOWERED, warp_rows=100).fit(X, y)
    slopes = (gp.warp_(y * (1 + 1e-6)) - gp.warp_(y * (1 - 1e-6))) / (2e-6 * y)
    exact = dense_evidence(gp.kernel_, gp.noise_variance_, gp.warp_(y) - gp.mean_)
    assert gp.evidence_.lower == pytest.approx(exact + np.log(slopes).sum(), abs=1)


def test_a_smooth_table_gets_inducing_points():
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.3 * np.random.default_rng(1).normal(size=len(X))
    gp = with_policy(GPRegressor(kernel="se"), LOWERED).fit(X, y)
    exact = dense_evidence(gp.kernel_, gp.noise_variance_, y - gp.mean_)
    assert gp.evidence_.method == "svgp" and exact - 1 < gp.evidence_.lower <= exact + 1e-3


def test_structure_between_the_subsets_rows_is_found():
    generator = np.random.default_rng(2)
    x = generator.random((3000, 1))
    f = np.interp(x[:, 0], np.linspace(0, 1, 400), generator.normal(size=400))
    gp = with_policy(GPRegressor(kernel="matern32"), LOWERED).fit(
        x, f + 0.1 * generator.normal(size=3000)
    )
    assert gp.noise_variance_**0.5 == pytest.approx(0.1, rel=0.3)


@pytest.mark.parametrize(
    ("options", "rows", "words"),
    [
        ({"method": "exact"}, 300_000, "needs 725 GB.*'auto' or 'svgp'"),
        ({"method": "exact", "memory_limit": "1.2GB"}, 9000, "memory limit leaves 0.55 GB"),
        ({"method": "cglb"}, 500_000, "takes too long.*'auto' or 'svgp'"),
        ({"memory_limit": 1e9}, 300_000, "memory limit is 1 GB; stream them"),
        ({"memory_limit": "4"}, 9, "such as '4GB'"),
        ({"memory_limit": "2GB", "method": "inverse_free"}, 9, "use 'svgp'"),
    ],
)
def test_what_cannot_fit_is_refused(options, rows, words):
    x = np.arange(rows, dtype=float)
    with pytest.raises(ValueError, match=words):
        GPRegressor(**options).fit(x[:, None], np.sin(x))
