"""Binary and count observations of a rough field, against GPBoost's Vecchia-Laplace."""

import time
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, ndtr
from scipy.stats import nbinom, poisson

from benchmarks.harness import Array, Bench, Result, print_table

_ROWS, _TESTED, _GRID, _RANGE = 50_000, 10_000, 1024, 0.03


def _observed(kind: str, rows: int) -> tuple[Array, Array, Array, Array]:
    """On the unit square, a field of unit variance whose covariance is exponential."""
    generator = np.random.default_rng(0)
    steps = np.minimum(np.arange(2 * _GRID), np.arange(2 * _GRID, 0, -1)) / _GRID
    spectrum = np.fft.rfft2(np.exp(-np.hypot(steps[:, None], steps) / _RANGE)).real
    white = np.fft.rfft2(generator.standard_normal((2 * _GRID, 2 * _GRID)))
    field = np.fft.irfft2(white * np.sqrt(spectrum.clip(min=0)))
    places = np.divmod(generator.choice(_GRID**2, rows + _TESTED, replace=False), _GRID)
    x, f = np.column_stack(places) / _GRID, field[places]
    y = generator.binomial(1, expit(2 * f)) if kind == "binary" else generator.poisson(np.exp(f))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def _log_loss(y: Array, mean: Array, variance: Array, probability: Any) -> float:
    """From the function's moments, and the `probability` of y given its value."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    each = probability(y[:, None], mean[:, None] + np.sqrt(variance)[:, None] * nodes)
    return -float(np.log(each @ weights / weights.sum()).mean())


def _of_labels(y: Array, f: Array) -> Array:
    return expit((2 * y - 1) * f)


def _of_counts(y: Array, f: Array, dispersion: float = 0.0) -> Array:
    if not dispersion:
        return poisson.pmf(y, np.exp(f))
    return nbinom.pmf(y, 1 / dispersion, 1 / (1 + dispersion * np.exp(f)))


def _timed(contender: Any, kind: str, rows: int) -> Result:
    x, y, new, truth = _observed(kind, rows)
    contender(x[:3000], y[:3000], new[:9], truth[:9])  # loads any compiled code
    start = time.perf_counter()
    result = contender(x, y, new, truth)
    return dict(result, seconds=time.perf_counter() - start)


def ours(kind: str, rows: int = _ROWS) -> Result:
    from occamgp import GPClassifier, GPRegressor

    def run(x: Array, y: Array, new: Array, truth: Array) -> Result:
        gp = (GPClassifier() if kind == "binary" else GPRegressor()).fit(x, y)
        if kind == "binary":
            loss = -np.log(gp.predict_proba(new)[np.arange(len(new)), truth]).mean()
        else:
            low, high = np.log(gp.predict_interval(new, latent=True, level=2 * ndtr(1) - 1))
            own = partial(_of_counts, dispersion=getattr(gp.likelihood_, "dispersion", 0.0))
            loss = _log_loss(truth, (low + high) / 2, ((high - low) / 2) ** 2, own)
        return {"log loss": float(loss), "summary": gp.summary(details=True)}

    return _timed(run, kind, rows)


def gpboost(kind: str, rows: int = _ROWS) -> Result:
    """It is told the likelihood and the covariance's family, and keeps its other defaults."""
    from gpboost import GPModel

    def run(x: Array, y: Array, new: Array, truth: Array) -> Result:
        model = GPModel(
            gp_coords=x,
            cov_function="matern",
            cov_fct_shape=0.5,
            gp_approx="vecchia",
            likelihood="bernoulli_logit" if kind == "binary" else "poisson",
        )
        model.fit(y=y, X=np.ones((len(x), 1)))
        found = model.predict(
            gp_coords_pred=new,
            X_pred=np.ones((len(new), 1)),
            predict_var=True,
            predict_response=False,
        )
        probability = _of_labels if kind == "binary" else _of_counts
        return {"log loss": _log_loss(truth, found["mu"], found["var"], probability)}

    return _timed(run, kind, rows)


def report(bench: Bench) -> None:
    def row(kind: str) -> list[str]:
        both = [bench.measure(f"rough_fields.{name}", kind=kind) for name in ("ours", "gpboost")]
        return [
            kind,
            " / ".join(f"{each['log loss']:.4f}" for each in both),
            " / ".join(f"{each['seconds']:.0f}" for each in both),
            f"{both[0]['seconds'] / both[1]['seconds']:.2f}",
        ]

    header = ["occamgp / GPBoost", "log loss", "seconds", "share of its time"]
    print_table(header, map(row, ("binary", "counts")))
