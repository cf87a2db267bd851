"""How tight the two-sided certificate is, and what it costs, after the default fit."""

import time

from benchmarks.harness import Bench, Result, print_table, scores, split

_TABLES = "power", "pol", "elevators", "protein", "kin40k"


def certified(data: str, table: str) -> Result:
    from occamgp import GPRegressor

    X, y, new_X, new_y = split(data, table)
    GPRegressor(kernel="se", method="neighbours").fit(X[:300], y[:300]).certify()  # loads the loops
    start = time.perf_counter()
    gp = GPRegressor().fit(X, y)
    fitted = time.perf_counter()
    found = gp.certify()
    return {
        "seconds": [fitted - start, time.perf_counter() - fitted],
        "rows": found.rows,
        "method": found.method,
        "widths": [found.upper - found.lower, found.probable_upper - found.probable_lower],
    } | scores(gp.predict(new_X), None, new_y)


def report(bench: Bench) -> None:
    def line(table: str) -> list[str]:
        run = bench.measure("certificates.certified", data=bench.data, table=table)
        widths = [f"{each / run['rows']:.2g}" for each in run["widths"]]
        fit, certify = run["seconds"]
        cells = run["method"], f"{run['rmse']:.4f}", *widths, f"{fit:.0f}", f"{certify / fit:.2f}"
        return [f"{table} ({run['rows']:,})", *cells]

    header = ["table (rows)", "method", "RMSE", "proven width", "certified width", "fit, seconds"]
    print_table([*header, "certificate over fit"], map(line, _TABLES))
