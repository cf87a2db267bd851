"""Dense NumPy algebra that shares no code with the package, and problems to try it on."""

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv
from scipy.stats import Covariance, multivariate_normal
from sklearn.base import clone

from occamgp import parameters
from occamgp.gp.data import Groups
from occamgp.gp.model import Model
from occamgp.kernels.stationary import BY_NAME

KERNELS = list(BY_NAME)
METHODS = ["exact", "sgpr", "cglb", "neighbours"]
_SMOOTHNESS = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5}


def covariance(name, a, b, lengthscale, variance):
    """Matern kernels from their Bessel-function definition."""
    r = cdist(a / lengthscale, b / lengthscale)
    if name == "se":
        return variance * np.exp(-0.5 * r**2)
    nu = _SMOOTHNESS[name]
    s = np.sqrt(2 * nu) * np.maximum(r, 1e-30)
    return variance * 2 ** (1 - nu) / gamma(nu) * s**nu * kv(nu, s)


def dense_evidence(K, y, noise):
    factor = np.linalg.cholesky(K + noise * np.eye(len(y)))
    return float(multivariate_normal(cov=Covariance.from_cholesky(factor)).logpdf(y))


def dense_posterior(gp, X, y, new):
    """The exact mean and latent covariance at a fitted model's hyperparameters."""
    noisy = gp.kernel_(X, X) + gp.noise_variance_ * np.eye(len(X))
    gain = np.linalg.solve(noisy, gp.kernel_(X, new)).T
    return gp.mean_ + gain @ (y - gp.mean_), gp.kernel_(new, new) - gain @ gp.kernel_(X, new)


def assert_brackets(evidence, truth):
    rounding = 1e-6 * (abs(truth) + evidence.rows)
    assert evidence.lower - rounding <= truth <= evidence.upper + rounding


def wavy(rows, columns=3, noise=0.1, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(rows, columns))
    signal = np.sin(2 * X[:, 0]) + 0.5 * X[:, -1] * np.cos(X[:, 0])
    return X, signal + noise * generator.normal(size=rows)


def model_of(X, y, kernel, noise):
    return Model(Groups(X, 0, torch.device("cpu")).merge(y), kernel, noise)


def assert_gradient(objective, model):
    """Compare an objective's gradient with central differences of its value."""
    kernel, data = model.tiles.kernel, model.data
    own = parameters.flatten(parameters.trainable(kernel))
    point = np.concatenate([own, model.noise_shape, [np.log(model.noise_variance)]])

    def at(point):
        parameters.assign(kernel, point)
        return objective(Model(data, kernel, np.exp(point[-1]), point[len(own) : -1]))

    steps = 1e-5 * np.eye(len(point))
    slopes = [(at(point + step).value - at(point - step).value) / 2e-5 for step in steps]
    np.testing.assert_allclose(at(point).gradient, slopes, rtol=1e-5, atol=1e-5)


def mixed_table(rows, seed=0):
    """A field trial, with a column of each kind."""
    generator = np.random.default_rng(seed)
    days = generator.integers(0, 300, rows)
    frame = pd.DataFrame(
        {
            "sample": [f"S-{i:04d}" for i in range(rows)],
            "sown": pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D"),
            "soil": generator.choice(["clay", "loess", "sablé"], rows),
            "watered": generator.random(rows) < 0.5,
            "dose": generator.uniform(0, 3, rows).round(2),
            "seeds": generator.integers(800, 9000, rows),
            "remark": [f"plot {i} was checked, and looked fine" for i in range(rows)],
        }
    )
    effect = frame["soil"].map({"clay": 0, "loess": 2, "sablé": -1}) + frame["watered"]
    signal = effect + np.sin(2 * frame["dose"]) + np.sin(days / 60) + frame["seeds"] / 9000
    frame["yield"] = (1000 * (5 + signal + 0.1 * generator.normal(size=rows))).round(1)
    frame.loc[3::11, "dose"] = np.nan
    return frame


def quickened(estimator, check):
    """With a named kernel for those of scikit-learn's checks that repeat a long fit."""
    name, repeats = check.func.__name__, ("not_an_array", "_int", "positive_only", "idempotent")
    again = (name.endswith("_train") and check.keywords) or any(word in name for word in repeats)
    return clone(estimator).set_params(kernel="matern52") if again else estimator
