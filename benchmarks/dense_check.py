"""What a dense Cholesky factorisation says of a fitted Matern 3/2 model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from benchmarks.harness import Array, Result, split

_PANEL = 2048
_LIMIT = 11.5  # on each log hyperparameter


def _matern32(a: Array, b: Array, hyperparameters: list[float]) -> Array:
    *lengthscale, variance, _ = hyperparameters
    scaled = np.sqrt(3) * cdist(a / lengthscale, b / lengthscale)
    return variance * (1 + scaled) * np.exp(-scaled)


def _compressed(X: Array, fitted: Result) -> Array:
    X = X.copy()
    for column, anchor, width, typical in fitted["compressed"]:
        gain = np.hypot(width, typical - anchor)
        X[:, column] = gain * np.arcsinh((X[:, column] - anchor) / width)
    return X


def _counted(data: str, table: str, fitted: Result) -> tuple[Array, Array, Array]:
    """The training rows without those that the fit took for copies, and the test inputs."""
    X, y, new_X, _ = split(data, table)
    return np.delete(X, fitted["copies"], axis=0), np.delete(y, fitted["copies"]), new_X


def evidence(data: str, table: str, fitted: Result) -> Result:
    """The exact evidence and test stds, by SciPy alone. The factor is held as row panels."""
    values, (X, y, new_X) = fitted["hyperparameters"], _counted(data, table, fitted)
    X, new_X = _compressed(X, fitted), _compressed(new_X[: len(fitted["stds"])], fitted)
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


def _objective(X: Array, y: Array) -> Callable[[Array], Any]:
    """The package's dense evidence and gradient, as a function of the log hyperparameters."""
    from benchmarks.finite import finite_gp, merged
    from occamgp import kernels
    from occamgp.algebra import exact
    from occamgp.runtime import threads

    rows = merged(X, y - y.mean())

    def objective(point: Array) -> Any:
        *lengthscale, variance, noise = np.exp(point)
        kernel = kernels.Matern32(lengthscale=lengthscale, variance=variance)
        with threads.team():
            return exact.objective(finite_gp(rows, kernel, noise))

    return objective


def _usual_start(X: Array) -> Array:
    return np.log([*[np.sqrt(X.shape[1])] * X.shape[1], 1.0, 0.135])


def _lbfgs(X: Array, y: Array, start: Array) -> list[float]:
    """The evidence at each evaluation that SciPy's L-BFGS-B makes."""
    objective, values = _objective(X, y), []

    def cost(point: Array) -> tuple[float, Array]:
        found = objective(point)
        values.append(found.value)
        return -found.value / len(y), -found.gradient / len(y)

    bounds = [(-_LIMIT, _LIMIT)] * len(start)
    minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6})
    return values


def optimum(data: str, table: str, fitted: Result) -> Result:
    """The best dense evidence from the fitted values, and from the usual start."""
    X, y, _ = _counted(data, table, fitted)
    X = _compressed(X, fitted)
    starts = {"from_fitted": np.log(fitted["hyperparameters"]), "from_usual": _usual_start(X)}
    return {name: max(_lbfgs(X, y, start)) for name, start in starts.items()}


def optimisers(data: str, table: str) -> Result:
    """Evaluations until within 0.1 nat of the lower of the two optimisers' final values."""
    from occamgp.numerics.optimise import maximise

    X, y, _, _ = split(data, table)
    objective, start, ours = _objective(X, y), _usual_start(X), []

    def recorded(point: Array) -> Any:
        found = objective(point)
        ours.append(found.value)
        return found

    limits = np.full_like(start, _LIMIT)
    maximise(recorded, start, (-limits, limits), gain=0.01, most=200)
    runs = {"ours": ours, "lbfgs": _lbfgs(X, y, start)}
    goal = min(map(max, runs.values())) - 0.1
    return {name: int(np.argmax(np.array(run) > goal)) + 1 for name, run in runs.items()}
