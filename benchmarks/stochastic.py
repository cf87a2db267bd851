"""The SVGP bound against wall time: on batches, on all rows, and in GPyTorch."""

import math
import time
from typing import Any

import numpy as np

from benchmarks.harness import Array, Bench, Result, print_table, split

TABLES, COUNT, NEAR = ("elevators", "kin40k", "protein"), 512, 0.01
_RATES, _NATURAL_RATE = (0.1, 0.03, 0.01), 0.03
_SECONDS = {"held": 75, "learned": 100}  # of GPyTorch's runs, by what becomes of their points
_SIZES, _GENERATED_COUNT = (3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000), 256


def task_of(X: Array, y: Array, *, classes: bool = False) -> Any:
    """With a Matern 3/2 kernel, as the estimators make it."""
    from occamgp.kernels import Matern32
    from occamgp.likelihoods.classes import Bernoulli
    from occamgp.likelihoods.gaussian import Gaussian
    from occamgp.model.gp import GP
    from occamgp.model.means import Mean
    from occamgp.runtime.run import Run
    from occamgp.selection.tasks import TargetRows, task_for

    gp = GP(Mean(), Matern32(), Bernoulli() if classes else Gaussian())
    rows = TargetRows(inputs=X, targets=y, categorical=np.zeros(X.shape[1], bool), classes=classes)
    return task_for(gp, rows, Run())


def _train(X: Array, y: Array, count: int, batches: bool, polish: bool) -> Result:
    """What method="svgp" does, held to `count` inducing points, for which there is no option."""
    from occamgp.inference.batches import Batch
    from occamgp.inference.schedule import Schedule
    from occamgp.inference.svgp import SVGP
    from occamgp.runtime import threads
    from occamgp.runtime.budget import Budget
    from occamgp.runtime.run import Run
    from occamgp.selection.initialisation import initialise

    points, start = [], time.perf_counter()

    class Timed(Budget):
        def allows(self, work: float, *, final: bool = False) -> bool:
            return True

        def record_bracket(self, lower: float, upper: float) -> None:
            points.append((time.perf_counter() - start, lower / len(y)))

        def report(self, stage: str, value: float | None = None) -> None:
            if value is not None and not batches:  # every step's value is then of all the rows
                self.record_bracket(value, value)

    with threads.team():
        task, run = task_of(X, y), Run(budget=Timed())
        starts = task.starts(task.gp.kernel)
        if batches:
            (proposal,), _ = initialise(task, [starts], SVGP.name, run, lambda _: None, adapt=False)
            schedule = proposal.inference.schedule
        else:
            elbo = SVGP(task.data, run).elbo_for(task.gp)
            schedule = Schedule(elbo, starts.first, revived=starts.revived, rows=len(task.data))
        bound, data = schedule.bound, schedule.bound.data
        schedule.grow_points(most=count)
        schedule.grow_batch()
        found = {"points": list(points), "seconds": time.perf_counter() - start}
        found |= {"batch": schedule.rows, "optimum": schedule.best.value / len(y)}
        if polish:  # off the clock: the optimum on all rows at these points, and at fresh ones
            candidate, inducing = schedule.candidate, schedule._inducing
            for _ in range(2):
                best = bound.optimise(
                    candidate, Batch(data, inducing), stage="", gain=1e-4 * len(y)
                )
                if best.value / len(y) > found["optimum"] or "inducing" not in found:
                    found["optimum"] = best.value / len(y)
                    found["inducing"] = data.inputs[inducing].tolist()
                inducing = bound.select(candidate, count, len(data))
    return found


def _timed(X: Array, y: Array, count: int, batches: bool, polish: bool) -> Result:
    _train(X[:400], y[:400], 128, batches, polish=False)
    return _train(X, y, count, batches, polish)


def on_table(data: str, table: str, batches: bool) -> Result:
    return _timed(*split(data, table)[:2], COUNT, batches, polish=True)


def on_generated(rows: int, batches: bool) -> Result:
    """Friedman's (1991) function of five among eight inputs, with unit noise."""
    generator = np.random.default_rng(0)
    X = generator.random((rows, 8))
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + X[:, 3:5] @ [10, 5]
    return _timed(X, y + generator.standard_normal(rows), _GENERATED_COUNT, batches, polish=False)


def _reached(run: Result, optimum: float) -> float:
    """The first time near the optimum. A curve that is seen only now and then is interpolated."""
    for before, (seconds, value) in zip([None, *run["points"]], run["points"], strict=False):
        if value >= optimum - NEAR:
            if before is None or "optimum" in run:
                return seconds
            return float(np.interp(optimum - NEAR, [before[1], value], [before[0], seconds]))
    return math.inf


def _cell(run: Result, optimum: float) -> str:
    if math.isfinite(seconds := _reached(run, optimum)):
        return f"{seconds:.1f}"
    return f"never ({optimum - max(value for _, value in run['points']):.3f} short)"


def _ours(bench: Bench, table: str) -> dict[str, Result]:
    return {
        name: bench.measure("stochastic.on_table", data=bench.data, table=table, batches=batches)
        for name, batches in (("occamgp, batches", True), ("occamgp, all rows", False))
    }


def _peers(bench: Bench, table: str, points: str, best: Result) -> dict[str, Result]:
    """With points that are "held" at those of the `best` optimum, or "learned" as by default."""
    options = {"seconds": _SECONDS[points]}
    if points == "held":
        np.save(path := bench.results / f"{table}-inducing.npy", best["inducing"])
        options |= {"held": True, "fitted": str(path)}

    def peer(rate: float, natural: bool) -> Result:
        given = {"table": table, "count": COUNT, "rate": rate, "natural": natural} | options
        return bench.measure("gpytorch_models.bound_curve", data=bench.data, **given)

    runs = {f"GPyTorch, Adam {rate}": peer(rate, False) for rate in _RATES}
    return runs | {"GPyTorch, natural": peer(_NATURAL_RATE, True)}


def _draw(axis: Any, title: str, runs: dict[str, Result], optimum: float) -> None:
    for name, run in runs.items():
        seconds, values = np.array(run["points"]).T
        style = "o-" if name.startswith("occamgp") else "s--"
        axis.semilogx(seconds, values - optimum, style, markersize=3, label=name)
    axis.axhspan(-NEAR, 0, color="grey", alpha=0.25, linewidth=0)
    axis.set_yscale("symlog", linthresh=NEAR, linscale=0.4)
    axis.set(xlabel="seconds", xlim=(0.5, 120), ylim=(-2, 0.3))
    axis.set_title(title, fontsize="medium")
    axis.grid(alpha=0.3)


def report(bench: Bench) -> None:
    from matplotlib.figure import Figure

    figure, lines = Figure(figsize=(11, 7), layout="constrained"), []
    for points, axes in zip(_SECONDS, figure.subplots(2, len(TABLES), sharey=True), strict=True):
        for table, axis in zip(TABLES, axes, strict=True):
            runs = _ours(bench, table)
            best = max(runs.values(), key=lambda run: run["optimum"])
            runs, optimum = runs | _peers(bench, table, points, best), best["optimum"]
            adam = min(_reached(run, optimum) for name, run in runs.items() if "Adam" in name)
            ratio = min(adam, _SECONDS[points]) / _reached(runs["occamgp, batches"], optimum)
            cells = [_cell(run, optimum) for run in runs.values()]
            sooner = "over " * math.isinf(adam) + f"{ratio:.1f}x"
            lines.append([f"{table}, {points}", f"{optimum:.3f}", *cells, sooner])
            _draw(axis, f"{table}, GPyTorch's points {points}", runs, optimum)
        axes[0].set_ylabel("bound less the optimum, nats per row")
    print_table(["table, points", "optimum", *runs, "sooner than Adam"], lines)
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=6, frameon=False, fontsize="small")
    figure.savefig(bench.figures / "svgp-curves.png", dpi=100)


def report_crossover(bench: Bench) -> None:
    lines = []
    for rows in _SIZES:
        runs = [
            bench.measure("stochastic.on_generated", rows=rows, batches=b) for b in (True, False)
        ]
        optimum = max(run["optimum"] for run in runs)
        cells = [f"{_cell(run, optimum)} / {run['seconds']:.1f}" for run in runs]
        gap = runs[0]["optimum"] - runs[1]["optimum"]
        lines.append([f"{rows:,}", f"{runs[0]['batch']:,}", *cells, f"{gap:+.4f}"])
    print_table(
        ["rows", "last batch", "batches", "all rows", "final bound per row, difference"], lines
    )
