"""The inverse-free bound beside SVGP with the same form of q(u), and the same optimiser."""

import time
from typing import Any

import numpy as np

from benchmarks.classifiers import split_classes
from benchmarks.harness import Bench, Result, print_table, split
from benchmarks.stochastic import task_of

_TABLES, _COUNT = ("concrete", "kin8nm", "elevators", "banana"), 128


def _task(data: str, table: str) -> Any:
    if table != "banana":
        return task_of(*split(data, table)[:2])
    X, _, y, _ = split_classes(data, table, 0)
    return task_of(X, y.astype(float), classes=True)


def train(data: str, table: str, factorise: bool) -> Result:
    import torch

    from occamgp.algebra.inverse_free import Root
    from occamgp.inference.batches import Batch
    from occamgp.inference.inverse_free import RelaxedElbo
    from occamgp.numerics import dense
    from occamgp.runtime import threads
    from occamgp.runtime.run import Run

    inner_steps = []

    class Measured(RelaxedElbo):
        def _root(self, matrix: Any, start: Any, tolerance: float) -> Root:
            if factorise:  # the exact root, with which the bound is SVGP's
                inverse = dense.inverse_factor(dense.cholesky(matrix.flip(0, 1)))
                return Root(inverse.T.flip(0, 1).contiguous(), torch.eye(len(matrix)).double(), 0)
            found = super()._root(matrix, start, tolerance)
            inner_steps.append(found.steps)
            return found

    with threads.team():
        for most in (1, 100):  # the first is to warm up
            task = _task(data, table)
            table_rows, candidate = task.data, task.starts(task.gp.kernel).first
            bound = Measured(table_rows, Run(), 1)
            start, inner_steps[:] = time.perf_counter(), []
            inducing = bound.select(candidate, _COUNT, len(table_rows))
            batch = Batch(bound.data, inducing)
            found = bound.optimise(candidate, batch, stage="", gain=bound.gain, most=most)
            value = bound.evaluate(candidate, inducing).value / table_rows.rows
    seconds, inner = time.perf_counter() - start, float(np.mean(inner_steps or [0]))
    return {"bound": value, "steps": found.evaluations, "seconds": seconds, "inner": inner}


def report(bench: Bench) -> None:
    lines = []
    for table in _TABLES:
        ours, svgp = (
            bench.measure("inverse_free.train", data=bench.data, table=table, factorise=factorise)
            for factorise in (False, True)
        )
        pairs = (("bound", ".4f"), ("steps", "d"), ("seconds", ".1f"))
        cells = [f"{ours[name]:{form}} / {svgp[name]:{form}}" for name, form in pairs]
        lines.append([table, *cells, f"{ours['inner']:.1f}"])
    print_table(["table", "bound per row", "steps", "seconds", "iterations of R per step"], lines)
