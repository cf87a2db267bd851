"""The default against CatBoost's, on the five large tables, with and without a time limit."""

import time
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.harness import Array, Bench, Result, print_table, scores, split

TABLES = "power", "pol", "elevators", "kin40k", "protein"


def _timed(run: Any, data: str, table: str) -> Result:
    X, y, new_X, new_y = split(data, table)
    run(X[:300], y[:300], new_X[:9])  # loads any compiled code
    start = time.perf_counter()
    mean, more = run(X, y, new_X)
    return {"seconds": time.perf_counter() - start} | scores(mean, None, new_y) | more


def ours(data: str, table: str, time_limit: float | None = None) -> Result:
    from occamgp import GPRegressor

    toy = np.random.default_rng(0).normal(size=(300, 3))
    GPRegressor(kernel="se", method="neighbours").fit(toy[:, :2], toy.sum(axis=1))

    def run(X: Array, y: Array, new_X: Array) -> tuple[Array, Result]:
        gp = GPRegressor(time_limit=time_limit if len(y) > 300 else None).fit(X, y)
        gap = (gp.evidence_.estimate - gp.evidence_.lower) / gp.evidence_.rows
        return gp.predict(new_X), {"stop": gp.stop_reason_, "gap": gap, "summary": gp.summary()}

    return _timed(run, data, table)


def catboost(data: str, table: str) -> Result:
    from catboost import CatBoostRegressor

    def run(X: Array, y: Array, new_X: Array) -> tuple[Array, Result]:
        return CatBoostRegressor(verbose=0, allow_writing_files=False).fit(X, y).predict(new_X), {}

    return _timed(run, data, table)


def report(bench: Bench) -> None:
    lines, ratios = [], []
    for table in TABLES:
        given = {"data": bench.data, "table": table}
        peer = bench.measure("default_speed.catboost", **given)
        free = bench.measure("default_speed.ours", **given)
        limited = bench.measure("default_speed.ours", **given, time_limit=round(peer["seconds"], 2))
        ratios.append(free["seconds"] / peer["seconds"])
        each = (f"{run['rmse']:.4f} in {run['seconds']:.1f} s" for run in (peer, free, limited))
        lines.append([table, *each, f"{ratios[-1]:.1f}"])
    print_table(
        ["RMSE", "CatBoost", "the default", "given CatBoost's time", "time over CatBoost's"], lines
    )
    print(f"The geometric mean of the ratios is {geometric_mean(ratios):.1f}.")
