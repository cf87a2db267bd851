"""The inverse-free bound beside SVGP with the same form of q(u), and the same optimiser."""

import time
from typing import Any

import numpy as np

from benchmarks.classifiers import split_classes
from benchmarks.harness import Bench, Result, print_table, split
from benchmarks.stochastic import gaussian_problem

_TABLES, _COUNT = ("concrete", "kin8nm", "elevators", "banana"), 128


def _problem(data: str, table: str) -> tuple[Any, Any, dict[str, Any]]:
    """The rows, the start, and a bound's further arguments."""
    import torch

    from occamgp.auto.variational.latent import LatentFit, in_random_order
    from occamgp.kernels import Matern32
    from occamgp.likelihoods.classes import Bernoulli

    if table != "banana":
        rows, _, starts = gaussian_problem(*split(data, table)[:2])
        return rows, starts.first, {}
    X, _, y, _ = split_classes(data, table, 0)
    rows = in_random_order(X, y.astype(float), 0, torch.device("cpu"), classes=True)
    fit = LatentFit(
        rows, np.zeros(2, bool), [Matern32()], Bernoulli(), "", adapt=False, classes=True
    )
    return rows, fit._starts[0].first, {"observe": fit._observe, "classes": True}


def train(data: str, table: str, factorise: bool) -> Result:
    import torch

    from occamgp import rows
    from occamgp.auto.budget import Budget
    from occamgp.auto.methods import Settings
    from occamgp.auto.variational.batches import Batch
    from occamgp.auto.variational.relaxed import InverseFree
    from occamgp.gp.inverse_free import Root
    from occamgp.linalg import dense

    inner_steps = []

    class Measured(InverseFree):
        def _root(self, matrix: Any, start: Any, tolerance: float) -> Root:
            if factorise:  # the exact root, with which the bound is SVGP's
                inverse = dense.inverse_factor(dense.cholesky(matrix.flip(0, 1)))
                return Root(inverse.T.flip(0, 1).contiguous(), torch.eye(len(matrix)).double(), 0)
            found = super()._root(matrix, start, tolerance)
            inner_steps.append(found.steps)
            return found

    with rows.team():
        for most in (1, 100):  # the first is to warm up
            table_rows, candidate, arguments = _problem(data, table)
            bound = Measured(table_rows, Settings(0.05, 0, Budget()), **arguments)
            start, inner_steps[:] = time.perf_counter(), []
            inducing = bound.select(candidate, _COUNT, len(table_rows))
            batch = Batch(bound.data, inducing)
            found = bound.climb(candidate, batch, stage="", gain=bound.gain, most=most)
            value = bound.conclude(candidate, inducing).value / table_rows.rows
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
