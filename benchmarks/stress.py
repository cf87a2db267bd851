"""Default fits to a thousand awkward problems, and the peers' defaults on a sample of them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from benchmarks.harness import Array, Bench, Result, print_table
from benchmarks.problems import Problem, generate

PROBLEMS, _BATCH = 1000, 50
DENSE_UP_TO = 3000
_SAMPLED_EVERY, _PEER_ROWS = 5, 1500
_BOUNDED = ("sgpr", "cglb", "neighbours")
FAULTS = ("exception", "not finite", "negative variance", "bracket missed")


def _dense_evidence(covariance: Array, y: Array) -> float:
    """Of every row, unmerged, by SciPy."""
    factor = cholesky(covariance, lower=True)
    whitened = solve_triangular(factor, y, lower=True)
    terms = whitened @ whitened + 2 * np.log(factor.diagonal()).sum()
    return -0.5 * float(len(whitened) * np.log(2 * np.pi) + terms)


def _brackets_hold(gp: Any, problem: Problem, seed: int) -> bool:
    """The fit's own bracket, which is mostly exact at these sizes, and a bounding method's."""
    from occamgp import log_evidence

    (target,), noise = gp.model_.targets, np.full(len(problem.y), gp.noise_variance_)
    noise = noise if target.row_noises is None else target.row_noises.copy()
    noise[list(target.outliers)] *= list(target.outliers.values())
    copies = target.copies[:, 0]  # which the evidence leaves out
    X, y, noise = (np.delete(each, copies, axis=0) for each in (problem.X, problem.y, noise))
    jacobian = 0.0 if gp.warp_ is None else gp.warp_.log_slope(y).sum()
    z, K = (y if gp.warp_ is None else gp.warp_(y)) - gp.mean_, gp.kernel_(X)
    usual, method = float(np.median(noise)), _BOUNDED[seed % 3]
    other = log_evidence(X, z, kernel=gp.kernel_, noise_variance=usual, method=method)
    own = _dense_evidence(K + np.diag(noise), z) + jacobian
    pairs = (gp.evidence_, own), (other, _dense_evidence(K + usual * np.eye(len(y)), z))
    return all(max(e.lower - x, x - e.upper) <= 1e-6 * (abs(x) + len(y)) for e, x in pairs)


def _ours(problem: Problem) -> tuple[Array, Array, Any]:
    from occamgp import GPRegressor

    gp = GPRegressor().fit(problem.X, problem.y)
    mean, std = gp.predict(problem.new_X, return_std=True)
    return mean, std * np.abs(std), gp


def _scikit_learn(problem: Problem) -> tuple[Array, Array, None]:
    from sklearn.gaussian_process import GaussianProcessRegressor

    gp = GaussianProcessRegressor().fit(problem.X, problem.y)
    mean, std = gp.predict(problem.new_X, return_std=True)
    return mean, std**2, None


def _gpytorch(problem: Problem) -> tuple[Array, Array, None]:
    from benchmarks.gpytorch_models import tutorial

    return *tutorial(problem.X, problem.y, problem.new_X), None


LIBRARIES: dict[str, Callable[[Problem], tuple[Array, Array, Any]]] = {
    "occamgp": _ours,
    "scikit-learn": _scikit_learn,
    "GPyTorch": _gpytorch,
}


def trial(library: str, seed: int) -> Result:
    """`fault` is one of FAULTS or None, and `error` the RMSE over that of the training mean."""
    problem = generate(seed)
    result: Result = {"seed": seed, "problem": problem.description, "rows": len(problem.y)}
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mean, variance, gp = LIBRARIES[library](problem)
            checked = gp is not None and len(problem.y) <= DENSE_UP_TO
            missed = checked and not _brackets_hold(gp, problem, seed)
    except Exception as error:
        return result | {"fault": "exception", "detail": repr(error)[:300]}
    # The peers round a negative variance up, and warn that they have.
    said = " ".join(str(each.message) for each in caught)
    clamped = "Negative variance" in said or "variances smaller than 0" in said
    bounds = [] if gp is None else [gp.evidence_.lower, gp.evidence_.upper]
    faults = (
        not np.isfinite([*mean, *variance, *bounds]).all(),
        clamped or (variance < 0).any(),
        missed,
    )
    result["fault"] = next((n for n, found in zip(FAULTS[1:], faults, strict=True) if found), None)
    errors = [np.sqrt(np.mean((guess - problem.new_y) ** 2)) for guess in (mean, problem.y.mean())]
    if np.ptp(problem.new_y) > 0:
        result["error"] = float(errors[0] / errors[1])
    return result | {
        "checked": checked,
        "warned": said[:300],
    }


def batch(library: str, first: int, step: int, most_rows: int) -> Result:
    seeds = range(first, first + _BATCH * step, step)
    return {"trials": [trial(library, s) for s in seeds if len(generate(s).y) <= most_rows]}


def _trials(bench: Bench, library: str, step: int, most_rows: int) -> list[Result]:
    options = {"library": library, "step": step, "most_rows": most_rows}
    firsts = range(0, PROBLEMS, _BATCH * step)
    return [t for f in firsts for t in bench.measure("stress.batch", first=f, **options)["trials"]]


def _row(name: str, trials: list[Result]) -> list[object]:
    # With only a few rows, nothing can be learned and any error is luck.
    errors = np.array(
        [t["error"] for t in trials if t["rows"] >= 30 and np.isfinite(t.get("error", np.nan))]
    )
    counts = [sum(t["fault"] == fault for t in trials) for fault in FAULTS]
    if not any(t.get("checked") for t in trials):
        counts[-1] = "none given"
    return [
        name,
        len(trials),
        *counts,
        f"{np.median(errors):.2f}",
        f"{np.mean(errors > 2):.1%}",
    ]


def report(bench: Bench) -> None:
    ours = _trials(bench, "occamgp", 1, 10**9)
    sample = [t for t in ours if t["seed"] % _SAMPLED_EVERY == 0 and t["rows"] <= _PEER_ROWS]
    table = [_row("occamgp, all", ours), _row("occamgp, sample", sample)]
    for library in ("GPyTorch", "scikit-learn"):
        table.append(
            _row(f"{library}, sample", _trials(bench, library, _SAMPLED_EVERY, _PEER_ROWS))
        )
    print_table(["library", "problems", *FAULTS, "median error", "error over 2"], table)
    for failed in (t for t in ours if t["fault"]):
        print(f"- Problem {failed['seed']} ({failed['problem']}): {failed['fault']}.")
