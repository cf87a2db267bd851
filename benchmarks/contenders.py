"""Each library's fit and prediction, with an ARD Matern 3/2 kernel in float64.

The clock runs over fitting and predicting with a standard deviation. Imports, and one warm-up on
a small generated table, come before it for all alike.
"""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Array, Result, scores, split, stop_after

Contender = Callable[[Array, Array, Array], tuple[Array, Array | None, Any]]


def _timed(
    contender: Contender, data: str, table: str, stop: float | None = None, warm_up: Any = None
) -> tuple[Result, Any]:
    toy = np.random.default_rng(0).normal(size=(210, 3))
    (warm_up or contender)(toy[:, :2], np.sin(toy[:, 0]) + 0.1 * toy[:, 2], toy[:, :2])
    X, y, new_X, new_y = split(data, table)
    stop_after(stop)
    start = time.perf_counter()
    mean, variance, model = contender(X, y, new_X)
    seconds = time.perf_counter() - start
    stop_after(None)
    return {"seconds": seconds, "rows": len(y), **scores(mean, variance, new_y)}, model


def ours(data: str, table: str, kernel: str = "matern32", **options: Any) -> Result:
    from occamgp import GPRegressor
    from occamgp.kernels.text import unparse

    def run(X: Array, y: Array, new_X: Array, **options: Any) -> tuple[Array, Array, Any]:
        gp = GPRegressor(kernel=kernel, **options).fit(X, y)
        mean, std = gp.predict(new_X, return_std=True)
        return mean, std**2, gp

    warm_up = partial(run, method="neighbours")  # loads every compiled loop
    result, gp = _timed(partial(run, **options), data, table, warm_up=warm_up)
    diagnostics = gp.model_.targets[0].diagnostics
    return result | {
        "evidence": dataclasses.asdict(gp.evidence_),
        "kernel": unparse(gp.kernel_, []),
        "size": diagnostics.neighbours or diagnostics.inducing,
        "stop_reason": gp.stop_reason_,
        "hyperparameters": [*gp.kernel_.lengthscale, gp.kernel_.variance, gp.noise_variance_],
        "mean": gp.mean_,
        "compressed": [dataclasses.astuple(each) for each in gp.kernel_.geometry.compressed],
        "distinct": diagnostics.distinct_rows,
        "copies": gp.model_.targets[0].copies[:, 0].tolist(),
        "warnings": diagnostics.warnings,
        "stds": gp.predict(split(data, table)[2][:1000], return_std=True)[1].tolist(),
    }


def defaults(data: str, table: str) -> Result:
    from occamgp import GPRegressor

    def run(X: Array, y: Array, new_X: Array, **options: Any) -> tuple[Array, Array, Any]:
        gp = GPRegressor(**options).fit(X, y)
        mean, std = gp.predict(new_X, return_std=True)
        return mean, std**2, gp

    result, gp = _timed(run, data, table, warm_up=partial(run, kernel="se", method="neighbours"))
    return result | {
        "evidence": dataclasses.asdict(gp.evidence_),
        "kernel": gp.model_.facts()["kernel"],
        "stop_reason": gp.stop_reason_,
    }


def gpboost(data: str, table: str, stop: float | None = None) -> Result:
    from gpboost import GPModel

    def run(X: Array, y: Array, new_X: Array) -> tuple[Array, Array, None]:
        model = GPModel(
            gp_coords=X, cov_function="matern_ard", cov_fct_shape=1.5, gp_approx="vecchia"
        )
        model.fit(y=y)
        found = model.predict(gp_coords_pred=new_X, predict_var=True, predict_response=True)
        return found["mu"], found["var"], None

    return _timed(run, data, table, stop)[0]


def scikit_learn(data: str, table: str) -> Result:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    def run(X: Array, y: Array, new_X: Array) -> tuple[Array, Array, float]:
        start = np.full(X.shape[1], np.sqrt(X.shape[1]))
        kernel = ConstantKernel() * Matern(start, nu=1.5) + WhiteKernel(0.135)
        gp = GaussianProcessRegressor(kernel).fit(X, y)
        mean, std = gp.predict(new_X, return_std=True)
        return mean, std**2, gp.log_marginal_likelihood_value_

    result, evidence = _timed(run, data, table)
    return result | {"evidence": evidence}


def boosted_trees(X: Array, y: Array, new_X: Array) -> tuple[Array, None, None]:
    from sklearn.ensemble import HistGradientBoostingRegressor

    model = HistGradientBoostingRegressor(max_iter=2000, early_stopping=True, random_state=0)
    return model.fit(X, y).predict(new_X), None, None


def trees(data: str, table: str) -> Result:
    return _timed(boosted_trees, data, table)[0]
