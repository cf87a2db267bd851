"""The default against boosted trees and other GPs, on the five large tables and from the shell."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from benchmarks.harness import Array, Bench, Result, print_table, scores, split
from benchmarks.tables import gpboost

TABLES = "power", "pol", "elevators", "kin40k", "protein"
_TREES = 100, 1000, 5000
_CHECKPOINTS = [3, 10, 40]
_ERRORS = [0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1]
_SCRIPT = """
import pandas, catboost
X = pandas.read_csv("table.csv")
y = X.pop(X.columns[-1])
catboost.CatBoostRegressor(verbose=0, allow_writing_files=False).fit(X, y).save_model("model.cbm")
"""


def _timed(fit: Callable[[Array, Array], object], data: str, table: str) -> tuple[Result, object]:
    X, y, new_X, new_y = split(data, table)
    fit(X[:300], y[:300]).predict(new_X[:9])  # loads any compiled code
    start = time.perf_counter()
    model, fitted = fit(X, y), time.perf_counter()
    found = scores(model.predict(new_X), None, new_y)
    return found | {"seconds": time.perf_counter() - start, "fit": fitted - start}, model


def ours(data: str, table: str, time_limit: float | None = None) -> Result:
    from occamgp import GPRegressor

    toy = np.random.default_rng(0).normal(size=(300, 3))
    GPRegressor(kernel="se", method="neighbours").fit(toy[:, :2], toy.sum(axis=1))

    def fit(X: Array, y: Array) -> GPRegressor:
        return GPRegressor(time_limit=time_limit if len(y) > 300 else None).fit(X, y)

    found, gp = _timed(fit, data, table)
    gap = (gp.evidence_.estimate - gp.evidence_.lower) / gp.evidence_.rows
    return found | {"stop": gp.stop_reason_, "gap": gap}


def catboost(data: str, table: str, trees: int | None = None) -> Result:
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(iterations=trees, verbose=0, allow_writing_files=False)
    return _timed(model.fit, data, table)[0]


def lightgbm(data: str, table: str, trees: int) -> Result:
    from lightgbm import LGBMRegressor

    return _timed(LGBMRegressor(n_estimators=trees, verbose=-1).fit, data, table)[0]


def _curves(bench: Bench, table: str) -> dict[str, list[Result]]:
    """Of occamgp: CatBoost's time as the limit, and then no limit."""

    def measure(name: str, **options: object) -> Result:
        return bench.measure(f"default_speed.{name}", data=bench.data, table=table, **options)

    peer = measure("catboost")
    svgp = {"table": table, "method": "svgp", "checkpoints": _CHECKPOINTS}
    return {
        "occamgp": [measure("ours", time_limit=round(peer["seconds"], 2)), measure("ours")],
        "CatBoost": [
            measure("catboost", trees=_TREES[0]),
            peer,
            measure("catboost", trees=_TREES[2]),
        ],
        "LightGBM": [measure("lightgbm", trees=trees) for trees in _TREES],
        "GPBoost": [each for each in [gpboost(bench, table)] if "rmse" in each],
        "GPyTorch": bench.measure("gpytorch_models.curve", data=bench.data, **svgp)["points"],
    }


def _draw(curves: dict[str, dict[str, list[Result]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.2), layout="constrained")
    *panels, spare = figure.subplots(2, 3).flat
    for (table, each), axes in zip(curves.items(), panels, strict=True):
        for number, (name, points) in enumerate(each.items()):
            seconds, errors = ([point[key] for point in points] for key in ("seconds", "rmse"))
            look = (
                {"linewidth": 1.0, "markersize": 4} if number else {"linewidth": 2.5, "zorder": 9}
            )
            axes.loglog(seconds, errors, marker="os^Dv"[number], label=name, **look)
        axes.set(title=table, xlabel="seconds to fit and predict", ylabel="test RMSE")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(_ERRORS, map(str, _ERRORS))
        axes.set_ylim(0.85 * min(point["rmse"] for point in each["occamgp"]), 1.05)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    spare.set_axis_off()
    spare.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.savefig(path, dpi=110)


def report(bench: Bench) -> None:
    curves, lines, ratios = {table: _curves(bench, table) for table in TABLES}, [], []
    for table, each in curves.items():
        (limited, free), peer = each["occamgp"], each["CatBoost"][1]
        ratios.append([free[key] / peer[key] for key in ("rmse", "seconds")])
        cells = [f"{run['rmse']:.3f} in {run['seconds']:.1f} s" for run in (peer, free)]
        cells += [f"{ratios[-1][0]:.2f}", f"{ratios[-1][1]:.1f}", f"{free['gap']:.3f}"]
        lines.append([table, *cells, f"{limited['rmse']:.3f}, fitted in {limited['fit']:.1f} s"])
    error, seconds = map(geometric_mean, zip(*ratios, strict=True))
    header = ["table", "CatBoost", "occamgp", "error ratio", "time ratio", "gap"]
    last = ["geometric mean", "", "", f"{error:.2f}", f"{seconds:.1f}", "", ""]
    print_table([*header, "given CatBoost's time"], [*lines, last])
    _draw(curves, bench.figures / "error-against-time.png")


def commands(data: str) -> Result:
    """Whole processes on 500 rows of concrete. A new install has no compiled loops."""
    import pandas as pd

    table = pd.read_csv(Path(data) / "regression" / "concrete.csv.gz").sample(500, random_state=0)
    fit = ["-m", "occamgp", "fit", "table.csv", "--target", table.columns[-1]]
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder) / "table.csv", index=False)
        own = os.environ | {"NUMBA_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}

        def seconds(*arguments: str) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], cwd=folder, env=own, check=True)
            return time.perf_counter() - start

        first = seconds(*fit)
        later, peer = zip(*((seconds(*fit), seconds("-c", _SCRIPT)) for _ in range(3)), strict=True)
    return {"first": first, "later": median(later), "peer": median(peer)}


def report_commands(bench: Bench) -> None:
    found = bench.measure("default_speed.commands", data=str(Path(bench.data).resolve()))
    names = {
        "peer": "a CatBoost script",
        "later": "`occamgp fit`",
        "first": "the same, on a new install",
    }
    print_table(
        ["", "seconds", "over CatBoost's"],
        (
            [name, f"{found[key]:.1f}", f"{found[key] / found['peer']:.1f}"]
            for key, name in names.items()
        ),
    )
