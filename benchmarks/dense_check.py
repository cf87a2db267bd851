"""What a dense Cholesky factorisation says of a fitted Matern 3/2 model."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from benchmarks.harness import Array, Result, split

_PANEL = 2048


def _matern32(a: Array, b: Array, hyperparameters: list[float]) -> Array:
    *lengthscale, variance, _ = hyperparameters
    scaled = np.sqrt(3) * cdist(a / lengthscale, b / lengthscale)
    return variance * (1 + scaled) * np.exp(-scaled)


def evidence(data: str, table: str, fitted: Result) -> Result:
    """The exact evidence and test stds, by SciPy alone. The factor is held as row panels."""
    values, (X, y, new_X, _) = fitted["hyperparameters"], split(data, table)
    new_X = new_X[: len(fitted["stds"])]
    panels: list[Array] = []

    def substitute(rows: Array) -> None:
        """rows <- rows L^-T, as far as L has been built."""
        for panel in panels:
            stop, start = panel.shape[1], panel.shape[1] - len(panel)
            rest = rows[:, start:stop] - rows[:, :start] @ panel[:, :start].T
            rows[:, start:stop] = solve_triangular(panel[:, start:], rest.T, lower=True).T

    for start in range(0, len(X), _PANEL):
        panel = _matern32(X[start : start + _PANEL], X[: start + _PANEL], values)
        substitute(panel)
        corner = panel[:, start:] - panel[:, :start] @ panel[:, :start].T
        panel[:, start:] = cholesky(corner + values[-1] * np.eye(len(panel)), lower=True)
        panels.append(panel)
    whitened = np.vstack([y - fitted["mean"], _matern32(new_X, X, values)])
    substitute(whitened)
    logdet = 2 * sum(np.log(panel[:, -len(panel) :].diagonal()).sum() for panel in panels)
    exact_stds = np.sqrt(values[-2] + values[-1] - np.sum(whitened[1:] ** 2, axis=1))
    ratios = np.array(fitted["stds"]) / exact_stds
    return {
        "evidence": -0.5 * (len(y) * np.log(2 * np.pi) + whitened[0] @ whitened[0] + logdet),
        "std_ratio": [ratios.min(), ratios.mean(), ratios.max()],
    }


def optimum(data: str, table: str, fitted: Result) -> Result:
    """SciPy's L-BFGS-B on the dense evidence, from the fitted values and from the usual start."""
    import torch

    from occamgp import kernels, rows
    from occamgp.gp import exact
    from occamgp.gp.model import Model, merge_rows

    X, y, _, _ = split(data, table)
    merged = merge_rows(X, y - fitted["mean"], 0, torch.device("cpu"))

    def cost(point: Array) -> tuple[float, Array]:
        *lengthscale, variance, noise = np.exp(point)
        kernel = kernels.Matern32(lengthscale=lengthscale, variance=variance)
        with rows.team():
            found = exact.objective(Model(merged, kernel, noise))
        return -found.value / len(y), -found.gradient / len(y)

    usual = [*[np.sqrt(X.shape[1])] * X.shape[1], 1.0, 0.135]
    bounds, options = [(-11.5, 11.5)] * len(usual), {"ftol": 1e-6}
    return {
        name: -len(y)
        * minimize(
            cost, np.log(start), jac=True, method="L-BFGS-B", bounds=bounds, options=options
        ).fun
        for name, start in (("from_fitted", fitted["hyperparameters"]), ("from_usual", usual))
    }
