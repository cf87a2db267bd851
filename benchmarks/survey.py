"""Every table in the data folder as it comes, with every setting at its default."""

import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness import Bench, Result, print_table, scores, split_rows


def _frames(data: str, table: str) -> tuple[Any, Any, Any, Any]:
    from occamgp import read_table

    frame = read_table(Path(data) / "regression" / f"{table}.csv.gz")
    train, test = (frame[rows] for rows in split_rows(len(frame)))
    return train[:, :-1], train[:, -1].to_numpy(), test[:, :-1], test[:, -1].to_numpy()


def ours(data: str, table: str, **options: Any) -> Result:
    """Scores are in units of the training targets' standard deviation."""
    from occamgp import GPRegressor
    from occamgp.kernels.text import unparse
    from occamgp.selection.structure import StructureSearch

    X, y, new_X, new_y = _frames(data, table)
    GPRegressor(kernel="se", method="neighbours").fit(X[:210, :2], y[:210])  # loads the loops
    search, searching = StructureSearch.search, []

    def timed_search(*arguments: Any) -> Any:
        start, found = time.perf_counter(), search(*arguments)
        searching.append(time.perf_counter() - start)
        return found

    start = time.perf_counter()
    with mock.patch.object(StructureSearch, "search", timed_search):
        gp = GPRegressor(**options).fit(X, y)
    fitting = time.perf_counter() - start
    mean, std = gp.predict(new_X, return_std=True)
    seconds, diagnostics = time.perf_counter() - start, gp.model_.targets[0].diagnostics
    return scores(mean / y.std(), (std / y.std()) ** 2, new_y / y.std()) | {
        "seconds": seconds,
        "search": sum(searching) / (fitting - sum(searching)),
        "rows": len(y),
        "distinct": diagnostics.distinct_rows,
        "model": f"{unparse(gp.kernel_, X.columns)}, {gp.evidence_.method}",
        "stop_reason": gp.stop_reason_,
        "summary": gp.summary(details=True),
    }


def trees(data: str, table: str) -> Result:
    import polars as pl

    from benchmarks.contenders import boosted_trees

    X, y, new_X, new_y = _frames(data, table)
    X, new_X = (part.select(pl.all().cast(pl.Float64)).to_numpy() for part in (X, new_X))
    boosted_trees(X[:210], y[:210], new_X)
    start = time.perf_counter()
    mean = boosted_trees(X, y, new_X)[0]
    seconds = time.perf_counter() - start
    return scores(mean / y.std(), None, new_y / y.std()) | {"seconds": seconds}


def report(bench: Bench) -> None:
    def row(table: str) -> list[str]:
        found, peer = (
            bench.measure(f"survey.{who}", data=bench.data, table=table)
            for who in ("ours", "trees")
        )
        rows = f"{found['rows']:,}"
        if found["distinct"] < 0.9 * found["rows"]:
            rows += f" ({found['distinct']:,})"
        digits = max(3, 1 - int(np.floor(np.log10(found["rmse"]))))
        return [
            table,
            rows,
            found["model"] + ("" if found["stop_reason"] == "tolerance" else " *"),
            f"{found['rmse']:.{digits}f} / {peer['rmse']:.3f}",
            f"{found['nlpd']:.2f}",
            f"{found['coverage']:.1%}",
            f"{found['seconds']:.1f} / {peer['seconds']:.1f}",
            f"{found['search']:.0%}",
        ]

    files = sorted(
        (Path(bench.data) / "regression").glob("*.csv.gz"), key=lambda f: f.stat().st_size
    )
    header = ["table", "rows (distinct)", "chosen", "RMSE, ours / trees", "NLPD", "95% coverage"]
    print_table(
        [*header, "seconds, ours / trees", "search adds"],
        (row(f.name.split(".")[0]) for f in files),
    )
