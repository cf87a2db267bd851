"""Outliers under the Student-t likelihood, and counts under the Poisson."""

import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Result, print_table, split

_SHARE, _SIZES, _SEEDS = 0.05, (5, 20), range(3)
_PERIODS = ((1851, 1885), (1895, 1962))


def with_outliers(data: str, likelihood: str, seed: int | None) -> Result:
    """Some training targets move up or down by many standard deviations; with no seed, none."""
    from occamgp import GPRegressor

    X, y, new_X, new_y = split(data, "concrete")
    GPRegressor(likelihood=likelihood).fit(X[:30], y[:30])
    if seed is not None:
        generator = np.random.default_rng(seed)
        spoiled = generator.choice(len(y), round(_SHARE * len(y)), replace=False)
        y[spoiled] += generator.choice([-1, 1], len(spoiled)) * generator.uniform(
            *_SIZES, len(spoiled)
        )
    start = time.perf_counter()
    gp = GPRegressor(likelihood=likelihood).fit(X, y)
    mean, (low, high) = gp.predict(new_X), gp.predict_interval(new_X)
    return {
        "seconds": time.perf_counter() - start,
        "rmse": float(np.sqrt(np.mean((mean - new_y) ** 2))),
        "coverage": float(np.mean((low <= new_y) & (new_y <= high))),
    }


def coal(data: str, figures: str) -> Result:
    import polars as pl
    from matplotlib.figure import Figure

    from occamgp import GPRegressor, plots

    table = pl.read_csv(Path(data) / "classification" / "coal_counts.csv.gz")
    X, y = table.drop("count"), table["count"]
    gp = GPRegressor(likelihood="poisson").fit(X, y)
    years, rates, slopes = X.to_numpy()[:, 0], gp.predict(X), gp.predict_gradient(X)[:, 0]
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    plots.effect(gp, ax=figure.add_subplot())
    figure.savefig(Path(figures) / "coal.png", dpi=110)
    before, after = (float(rates[(a <= years) & (years <= b)].mean()) for a, b in _PERIODS)
    halfway = int(years[np.argmax(rates < (before + after) / 2)])
    return {
        "before": before,
        "after": after,
        "halfway": halfway,
        "steepest": int(years[slopes.argmin()]),
    }


def report(bench: Bench) -> None:
    runs = [("gaussian", None), ("student_t", None), ("gaussian", 0)]
    runs += [("student_t", seed) for seed in _SEEDS]
    found = [
        bench.measure("likelihoods.with_outliers", data=bench.data, likelihood=name, seed=seed)
        for name, seed in runs
    ]
    print_table(
        ["likelihood", "outliers", "RMSE", "over the clean fit", "95% coverage", "seconds"],
        (
            [
                name,
                "none" if seed is None else f"draw {seed}",
                f"{run['rmse']:.3f}",
                f"{run['rmse'] / found[0]['rmse'] - 1:+.0%}",
                f"{run['coverage']:.1%}",
                f"{run['seconds']:.1f}",
            ]
            for (name, seed), run in zip(runs, found, strict=True)
        ),
    )
    print(bench.measure("likelihoods.coal", data=bench.data, figures=str(bench.figures)))
