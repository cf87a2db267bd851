import numpy as np
import pytest
from oracles import METHODS, dense_posterior, wavy

from occamgp import GPRegressor

pytestmark = pytest.mark.usefixtures("two_threads")

X, y = wavy(700)
NEW = wavy(60, seed=1)[0]


@pytest.fixture(scope="module", params=METHODS)
def gp(request):
    return GPRegressor(average=False, kernel="matern52", method=request.param).fit(X, y)


def test_moments_match_the_dense_posterior(gp):
    mean, covariance = dense_posterior(gp, X, y, NEW)
    slack = {"exact": 1e-7, "neighbours": 1e-3, "cglb": 1e-3, "sgpr": 0.03}[gp.method]
    np.testing.assert_allclose(gp.predict(NEW), mean, atol=slack)
    found = gp.predict(NEW, return_cov=True, latent=True)[1]
    slack = {"exact": 1e-9, "neighbours": 1e-7}.get(gp.method, 2e-3)
    np.testing.assert_allclose(found, covariance, atol=slack)
    assert np.linalg.eigvalsh(found).min() > -1e-10
    exact_std = np.sqrt(covariance.diagonal() + gp.noise_variance_)
    ratio = gp.predict(NEW, return_std=True)[1] / exact_std
    assert ratio.min() > (1 - 1e-8 if gp.method in ("exact", "neighbours") else 0.97)
    assert ratio.mean() < 1.05


def test_observations_add_the_noise_to_the_function(gp):
    stds = [gp.predict(NEW, return_std=True, latent=latent)[1] for latent in (False, True)]
    np.testing.assert_allclose(stds[0] ** 2 - stds[1] ** 2, gp.noise_variance_)
    covs = [gp.predict(NEW[:4], return_cov=True, latent=latent)[1] for latent in (False, True)]
    np.testing.assert_allclose(covs[0] - covs[1], gp.noise_variance_ * np.eye(4), atol=1e-15)


def test_a_prediction_does_not_depend_on_its_batch(gp):
    crowd = np.vstack([NEW[::-1], 1e9 * NEW, X])
    together = np.array(gp.predict(crowd, return_std=True))[:, 59::-1]
    alone = np.hstack([gp.predict(row[None], return_std=True) for row in NEW])
    np.testing.assert_allclose(together, alone, rtol=1e-9, atol=1e-11)
    whole, part = (gp.predict(rows, return_cov=True)[1] for rows in (NEW, NEW[:3]))
    np.testing.assert_allclose(whole[:3, :3], part, atol=1e-9)


def test_far_from_the_data_is_the_prior(gp):
    mean, std = gp.predict([[1e99, 0, -1e50]], return_std=True, latent=True)
    assert mean == pytest.approx(gp.mean_)
    assert std**2 == pytest.approx(gp.kernel_.variance)


def test_intervals_cover(gp):
    new, observed = wavy(3000, seed=2)
    for level in (0.5, 0.95):
        low, high = gp.predict_interval(new, level=level)
        assert np.mean((low < observed) & (observed < high)) == pytest.approx(level, abs=0.04)


def test_samples_have_the_predicted_moments(gp):
    near = NEW[[0, 0, 1]] + [[0], [0.05], [0]]
    mean, covariance = gp.predict(near, return_cov=True, latent=True)
    samples = gp.sample_y(near, 40000, latent=True)
    assert samples.shape == (3, 40000)
    np.testing.assert_allclose(samples.mean(axis=1), mean, atol=0.03 * covariance.max() ** 0.5)
    np.testing.assert_allclose(np.cov(samples), covariance, atol=0.03 * covariance.max())
    np.testing.assert_array_equal(
        gp.sample_y(near, random_state=3), gp.sample_y(near, random_state=3)
    )
