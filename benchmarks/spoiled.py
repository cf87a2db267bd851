"""Real tables made awkward: useless inputs, gaps, skew and wild values."""

import numpy as np

from benchmarks.contenders import boosted_trees
from benchmarks.harness import Array, Bench, Result, print_table, scores, split

TABLES = ("concrete", "energy", "kin8nm")
_ROWS = 300
KINDS = ("as it is", "200 useless inputs", "15% gaps", "skewed", "wild values")


def _spoil(kind: str, X: Array) -> Array:
    generator = np.random.default_rng(0)
    chance = generator.random(X.shape)
    return {
        "200 useless inputs": np.hstack([X, generator.normal(size=(len(X), 200))]),
        "15% gaps": np.where(chance < 0.15, np.nan, X),
        "skewed": np.exp(2 * X),
        "wild values": np.where(chance < 0.005, 1e9, X),
    }.get(kind, X)


def measure(data: str, table: str) -> Result:
    from occamgp import GPRegressor

    X, y, new_X, new_y = split(data, table)
    found = {}
    for kind in KINDS:
        train, test = np.split(_spoil(kind, np.vstack([X[:_ROWS], new_X])), [_ROWS])
        mean, std = GPRegressor().fit(train, y[:_ROWS]).predict(test, return_std=True)
        trees = scores(boosted_trees(train, y[:_ROWS], test)[0], None, new_y)
        found[kind] = scores(mean, std**2, new_y) | {"trees": trees["rmse"]}
    return found


def report(bench: Bench) -> None:
    found = [bench.measure("spoiled.measure", data=bench.data, table=table) for table in TABLES]
    cell = "{rmse:.3f} / {trees:.3f} / {coverage:.0%}"
    rows = ([kind, *(cell.format(**each[kind]) for each in found)] for kind in KINDS)
    print_table(["RMSE / trees' RMSE / coverage", *TABLES], rows)
