"""The inverse-free bound beside SVGP with the same form of q(u), and the same optimiser."""

import math
import time
from typing import Any

import numpy as np

from benchmarks.classifiers import split_classes
from benchmarks.harness import Bench, Result, fastest, print_table, split
from benchmarks.stochastic import task_of

_TABLES, _COUNT = ("concrete", "kin8nm", "elevators", "banana"), 128


def _task(data: str, table: str) -> Any:
    if table != "banana":
        return task_of(*split(data, table)[:2])
    X, _, y, _ = split_classes(data, table, 0)
    return task_of(X, y.astype(float), classes=True)


def _exact_root(matrix: Any) -> Any:
    import torch

    from occamgp.algebra.inverse_free import Root
    from occamgp.numerics import dense

    inverse = dense.inverse_factor(dense.cholesky(matrix.flip(0, 1)))
    return Root(inverse.T.flip(0, 1).contiguous(), torch.eye(len(matrix)).double(), 0)


def train(data: str, table: str, factorise: bool) -> Result:

    from occamgp.algebra.inverse_free import Root
    from occamgp.inference.batches import Batch
    from occamgp.inference.inverse_free import RelaxedElbo
    from occamgp.runtime import threads
    from occamgp.runtime.run import Run

    inner_steps = []

    class Measured(RelaxedElbo):
        def _root(self, matrix: Any, start: Any, tolerance: float) -> Root:
            if factorise:  # the exact root, with which the bound is SVGP's
                return _exact_root(matrix)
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


def steps(data: str, count: int) -> Result:
    """Seconds for one gradient on a minibatch of kin40k: by probes, and by a factorisation."""
    import torch

    from occamgp.algebra import inverse_free, probed
    from occamgp.algebra.observed import observed_by
    from occamgp.policy import Policy
    from occamgp.runtime import threads

    task, rows = _task(data, "kin40k"), Policy().probed_rows
    gp, values = task.starts(task.gp.kernel).first.gp, task.data.targets[:count, None]
    batch, noises = observed_by(gp, task.data.sample(rows)), torch.full_like(values, 0.01)
    inducing = batch.tiles.points(task.data.inputs[:count])
    probes = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], (16, count)))

    def noisy() -> Any:
        return batch.tiles.block(inducing, inducing) + torch.diag(noises[:, 0])

    with threads.team():
        lower = _exact_root(noisy()).lower

        def step(root: Any) -> None:
            probed.gradient(batch, inducing, values, noises, [root], probes)

        def renewed() -> Any:
            """One iteration, as training needs."""
            return probed.HeldRoot.of(inverse_free.refine(noisy(), 1.05 * lower, 0.05).lower)

        held = renewed()
        each, renewal = fastest(lambda: step(held), 2), fastest(renewed, 1)
        factorising = fastest(lambda: step(probed.HeldRoot.of(_exact_root(noisy()).lower)), 1)
    return {"probed": each + renewal / math.ceil(2 * count / rows), "factorising": factorising}


def report_steps(bench: Bench) -> None:
    def row(count: int) -> list[str]:
        found = bench.measure("inverse_free.steps", data=bench.data, count=count)
        seconds = found["probed"], found["factorising"]
        return [
            f"{count:,}",
            *(f"{each:.3f}" for each in seconds),
            f"{seconds[1] / seconds[0]:.2f}",
        ]

    header = ["inducing points", "seconds with R held", "with a factorisation", "times quicker"]
    print_table(header, map(row, (256, 512, 1024, 2048, 4096, 8192)))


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
