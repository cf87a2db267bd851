"""Dense NumPy algebra that shares no code with the package, and problems to try it on."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv
from scipy.stats import Covariance, multivariate_normal
from sklearn.base import clone

from occamgp import checks
from occamgp.algebra.finite import FiniteGP
from occamgp.kernels.stationary import BY_NAME
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.dataset import Groups
from occamgp.model.gp import GP
from occamgp.model.means import ZeroMean
from occamgp.runtime import threads
from occamgp.runtime.run import Run
from occamgp.selection.fixed import evidence_at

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


def gp_of(kernel, likelihood):
    """With a zero mean. A number stands for Gaussian noise of that variance."""
    given = isinstance(likelihood, Likelihood)
    return GP(ZeroMean(), kernel, likelihood if given else Gaussian(likelihood))


def model_of(X, y, kernel, noise):
    return FiniteGP(gp_of(kernel, noise), Groups(X, 0, torch.device("cpu")).merge(y))


def with_policy(estimator, policy=None, **changes):
    """A copy that makes its choices by another policy."""
    found = copy.copy(estimator)
    found.policy = replace(policy or estimator.policy, **changes)
    return found


def evidence_under(policy, X, y, kernel, noise, method="auto", tolerance=0.05):
    """`log_evidence`, by another policy."""
    run = Run(policy=policy, tolerance=tolerance, seed=checks.seed_from(0))
    data = Groups(X, run.seed, run.device).merge(y)
    with threads.team():
        return replace(evidence_at(gp_of(kernel, noise), data, method, run), rows=len(y))


def assert_gradient(objective, model):
    """Compare an objective's gradient with central differences of its value."""
    point = model.gp.theta

    def at(point):
        return objective(FiniteGP(model.gp.at(point), model.data))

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
