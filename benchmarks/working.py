"""What is done with a fitted model: single predictions, updates, certificates and scores."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Array, Bench, Result, print_table, split

_CALLS, _ADDED, _CERTIFIED = 300, 100, 64
CASES = [(table, rows) for rows in (1000, 10000) for table in ("pol", "elevators")]


def _median_seconds(predict: Callable[[Array], object], rows: Array) -> float:
    timings = []
    for row in rows[:_CALLS]:
        start = time.perf_counter()
        predict(row[None])
        timings.append(time.perf_counter() - start)
    return float(np.median(timings))


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    found = work()
    return time.perf_counter() - start, found


def single_row(data: str, table: str, rows: int) -> Result:
    """Both libraries get the same hyperparameters, and take turns in one process."""
    import gpytorch
    import torch

    from benchmarks.gpytorch_models import build
    from occamgp import GPRegressor

    X, y, new_X, _ = split(data, table)
    gp = GPRegressor(kernel="matern32").fit(X[:rows], y[:rows])
    model, _ = build("cg", torch.from_numpy(X[:rows]), torch.from_numpy(y[:rows]))
    model.kernel.base_kernel.lengthscale = torch.from_numpy(gp.kernel_.lengthscale.clip(max=1e6))
    model.kernel.outputscale, model.likelihood.noise = gp.kernel_.variance, gp.noise_variance_
    model.eval()

    def peer(row: Array) -> object:
        found = model.likelihood(model(torch.from_numpy(row)))
        return found.mean, found.stddev

    ours, theirs = [], []
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        for _ in range(3):
            ours.append(_median_seconds(lambda row: gp.predict(row, return_std=True), new_X))
            theirs.append(_median_seconds(peer, new_X))
    return {"ours": min(ours), "peer": min(theirs), "method": gp.evidence_.method}


def afterwards(data: str, table: str, rows: int) -> Result:
    """Against SciPy's dense algebra at the same hyperparameters."""
    from scipy import linalg

    from occamgp import GPRegressor

    X, y, new_X, _ = split(data, table)
    X, y, new_X, first = X[:rows], y[:rows], new_X[:_CERTIFIED], rows - _ADDED
    GPRegressor(kernel="matern32", method="neighbours").fit(X[:210, :2], y[:210])
    fit, gp = _timed(lambda: GPRegressor(kernel="matern32").fit(X[:first], y[:first]))
    gp.predict(new_X, return_std=True)
    update, _ = _timed(lambda: gp.update(X[first:], y[first:]))
    certify, found = _timed(lambda: gp.predict_certified(new_X))
    sample, functions = _timed(lambda: gp.sample_functions(64))
    left_out, chain = gp.leave_one_out(), gp.evidence_chain()

    K = np.vstack([gp.kernel_(part, X) for part in np.array_split(X, 20)])
    K[np.diag_indices(rows)] += gp.noise_variance_
    factor = linalg.cholesky(K, lower=True, overwrite_a=True)
    whiten = linalg.lapack.dtrtri(factor, lower=1, overwrite_c=1)[0]
    z, cross = whiten @ (y - gp.mean_), whiten @ gp.kernel_(X, new_X)
    mean, variance = gp.mean_ + z @ cross, gp.kernel_.variance - np.sum(cross**2, axis=0)
    precisions = np.einsum("ij,ij->j", whiten, whiten)
    exact_left_out = 0.5 * np.log(precisions / (2 * np.pi)) - 0.5 * (z @ whiten) ** 2 / precisions
    exact_chain = np.log(whiten.diagonal()) - 0.5 * (z**2 + np.log(2 * np.pi))
    missed = np.abs(found.mean - mean) > found.mean_error
    missed |= np.abs(found.variance - variance) > found.variance_error
    return {
        "method": gp.evidence_.method,
        "fit": fit,
        "update": update,
        "certify": certify,
        "missed": int(missed.sum()),
        "sample": sample,
        "spread": float(np.sqrt(np.mean(functions(new_X).var(axis=1, ddof=1) / variance))),
        "left_out": float(np.mean(left_out.log_density - exact_left_out)),
        "chain": float(np.mean(chain.log_density - exact_chain)),
    }


def _draw_forecast(gp: Any, held_out: Any, path: str) -> None:
    from matplotlib.figure import Figure

    from occamgp import plots

    figure, terms = (
        Figure((9, 5), layout="constrained"),
        ["0", "2", "4"],
    )  # trend, year and short term
    axes = figure.subplot_mosaic([["fit"] * len(terms), terms], height_ratios=[2, 1])
    ax = plots.effect(gp, ax=axes["fit"])
    dates, levels = held_out["date"].to_numpy(), held_out["co2_ppm"].to_numpy()
    ax.scatter(dates, levels, 6, "#d9730d", linewidths=0, label="held out", zorder=3)
    ax.set_xlim(dates[0] - 4 * np.ptp(dates), dates[-1] + np.ptp(dates) / 2)
    ax.set_ylim(levels.min() - 50, levels.max() + 15)
    ax.legend(frameon=False, fontsize="small")
    for term in terms:
        plots.components(gp, int(term), ax=axes[term])
    figure.savefig(path, dpi=110)


def forecast(data: str, figures: str) -> Result:
    """Given only the date, with the last five years held out."""
    from occamgp import GPRegressor, kernels, read_table
    from occamgp.kernels.text import unparse

    frame = read_table(f"{data}/regression/mauna_loa_co2.csv.gz")
    dates, levels = frame.select("date"), frame["co2_ppm"]
    GPRegressor().fit(dates[:48], levels[:48])
    seconds, gp = _timed(lambda: GPRegressor().fit(dates[:-60], levels[:-60]))
    mean, std = gp.predict(dates[-60:], return_std=True)
    _draw_forecast(gp, frame[-60:], f"{figures}/forecast.png")
    seasons = [part for part in gp.kernel_.modules() if isinstance(part, kernels.Season)]
    return {
        "kernel": unparse(gp.kernel_, ["date"]),
        "periods": ", ".join(f"{season.period:.1f}" for season in seasons),
        "rmse": float(np.sqrt(np.mean((mean - levels[-60:].to_numpy()) ** 2))),
        "coverage": float(np.mean(np.abs(mean - levels[-60:].to_numpy()) < 1.959964 * std)),
        "seconds": seconds,
    }


def report_forecast(bench: Bench) -> None:
    found = bench.measure("working.forecast", data=bench.data, figures=str(bench.figures))
    row = [found["kernel"], found["periods"], f"{found['rmse']:.2f}", f"{found['coverage']:.0%}"]
    header = ["chosen", "period, days", "RMSE, ppm", "95% coverage", "seconds"]
    print_table(header, [[*row, f"{found['seconds']:.1f}"]])


def report(bench: Bench) -> None:
    def single(table: str, rows: int) -> list[str]:
        found = bench.measure("working.single_row", data=bench.data, table=table, rows=rows)
        times = (f"{1e3 * found[who]:.2f}" for who in ("ours", "peer"))
        return [
            f"{table} ({rows:,})",
            found["method"],
            *times,
            f"{found['peer'] / found['ours']:.1f}x",
        ]

    def later(table: str, rows: int) -> list[str]:
        found = bench.measure("working.afterwards", data=bench.data, table=table, rows=rows)
        return [
            f"{table} ({rows:,})",
            f"{found['fit']:.1f} / {found['update']:.2f}",
            f"{found['certify']:.1f} / {found['missed']}",
            f"{found['sample']:.1f} / {found['spread']:.2f}",
            f"{found['left_out']:.3f} / {found['chain']:.3f}",
        ]

    print_table(
        ["table (rows)", "method", "ms", "GPyTorch's ms", "speed"], (single(*c) for c in CASES)
    )
    header = ["table (rows)", "seconds: fit / update", "certified: seconds / limits missed"]
    header += ["functions: seconds / std over exact", "error per row: leave-one-out / chain"]
    print_table(header, (later(*case) for case in CASES))
