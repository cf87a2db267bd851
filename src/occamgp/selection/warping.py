"""Learn a warp of the target by the evidence, Jacobian included.

Turns alternate. With the GP's correlations fixed and its overall scale free, the evidence of a
warp of unit Jacobian is -(N / 2) log(z'Kh^-1 z) plus a constant, which needs no new factorisation.
Then the GP is optimised on the newly warped targets.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.optimize import minimize
from torch import Tensor

from occamgp.algebra import exact, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.errors import InputError, NumericalError
from occamgp.inference import costs
from occamgp.inference.candidate import Candidate
from occamgp.likelihoods.warps import AsinhWarp, PositiveWarp, Warp, with_unit_jacobian
from occamgp.model.dataset import Dataset
from occamgp.model.scales import robust_deviation
from occamgp.numerics import dense
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.runtime.run import Run
from occamgp.selection import multistart
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.tasks import Task

_COMMONEST_SHARE, _TIED_PAIRS = 0.1, 0.05
_CLEAR_OF_ZERO = 6.0  # standard deviations of the warped targets


def check_ties(targets: Vector, name: str) -> None:
    """A warp could steepen without limit at a much-repeated value, and its evidence with it."""
    values, counts = np.unique(targets, return_counts=True)
    rows, commonest = len(targets), int(counts.max())
    tied_pairs = float(counts @ (counts - 1)) / max(1, rows * (rows - 1))
    if len(values) < 3 or tied_pairs > _TIED_PAIRS or commonest > max(4, _COMMONEST_SHARE * rows):
        raise InputError(
            f"Target {name!r} is too heavily tied for a warp: its {rows:,} rows have "
            f"{len(values):,} distinct values, and {commonest:,} of them equal "
            f"{values[counts.argmax()]:g}. The evidence of a warp means nothing there; fit without."
        )


class WarpSearch:
    """`best` is the best warp so far, at any moment."""

    def __init__(self, task: Task, run: Run) -> None:
        assert task.merged is not None
        self._all = self._rows = task.merged
        if len(task.data) > run.policy.long_table:
            self._rows = task.merged.by_rank(run.policy.warp_rows)
        self._policy, targets = run.policy, self._rows.targets
        self._middle, self._spread = float(np.median(targets)), robust_deviation(targets)
        ends = np.array([targets.min(), targets.max()])
        reach = np.arcsinh((ends - self._middle) / self._spread) + np.array([-1.0, 1.0])
        widest = math.log(1e3 * np.ptp(targets) / self._spread)
        # Each family, and the box that holds its two parameters.
        self._families = [(self._asinh, np.array([reach, (math.log(3e-3), widest)]))]
        if ends[0] > 0:
            knees = np.log(ends * [1e-3, 1e2])
            self._families.append((self._positive, np.array([knees, np.log([0.2, 2.0])])))
        self._points: dict[int, Vector] = {}
        self.best = self._improve(lambda warp: float(np.var(warp(targets))))

    def _asinh(self, point: Vector) -> Warp:
        anchor = self._middle + self._spread * math.sinh(point[0])
        warp = AsinhWarp(anchor=anchor, width=self._spread * math.exp(point[1]))
        return with_unit_jacobian(warp, self._rows.targets)

    def _positive(self, point: Vector) -> Warp:
        warp = PositiveWarp(knee=math.exp(point[0]), power=math.exp(point[1]))
        return with_unit_jacobian(warp, self._rows.targets)

    def _keeps_sign(self, warp: Warp) -> bool:
        """Whether a positive target would get only positive intervals."""
        if isinstance(warp, PositiveWarp) or len(self._families) == 1:
            return True
        warped = warp(self._rows.targets)
        return bool(warp(0.0) < warped.min() - _CLEAR_OF_ZERO * warped.std())

    def _improve(self, quadratic: Callable[[Warp], float]) -> Warp:
        rows, found = len(self._rows.targets), []
        for number, (family, box) in enumerate(self._families):

            def cost(point: Vector, family: Callable[[Vector], Warp] = family) -> float:
                value = quadratic(family(point))
                return 0.5 * rows * math.log(value) if 0 < value < math.inf else 1e300

            # Much of each box is flat, so a local search needs a coarse one first.
            grid = itertools.product(*map(np.linspace, box[:, 0], box[:, 1], (7, 5)))
            start = min([*map(np.array, grid), self._points.get(number, box.mean(1))], key=cost)
            inwards = np.diag(np.where(start < box.mean(1), 0.4, -0.4))
            options = {"initial_simplex": [start, *(start + inwards)], "xatol": 0.1, "fatol": 0.01}
            result = minimize(cost, start, method="Nelder-Mead", bounds=box, options=options)
            self._points[number] = result.x
            found.append((result.fun, family(result.x)))
        return min((pair for pair in found if self._keeps_sign(pair[1])), key=lambda p: p[0])[1]

    def task(self) -> Task:
        """Of all the rows, under the best warp."""
        return self._all.task(with_unit_jacobian(self.best, self._all.targets))

    def search(self, space: SearchSpace, run: Run) -> None:
        budget, warp, reached, kernel = run.budget, self.best, -math.inf, space.kernels[0]
        task = self._rows.task(warp)
        data, starts = task.data, [task.starts(kernel)]
        ranked = multistart.search(
            data, task.scales, starts, run, lambda _: None, adapt=space.adapt
        )
        candidate = ranked[0][1]
        gain = max(0.02, 2e-5 * len(data))
        for _ in range(self._policy.warp_turns):
            objective, cost, whitener = self._likelihood(candidate, data)
            budget.spend(2 * cost)
            candidate.value = -math.inf
            candidate.optimise(
                data, objective, budget, stage="learning the warp", cost=cost, gain=gain
            )
            if candidate.value > reached:
                self.best = warp
            if not candidate.value > reached + gain:
                return
            reached, model = candidate.value, candidate.model(data)
            try:
                warp = self._improve(partial(self._quadratic, whitener(model), model.levels))
            except NumericalError:
                return
            task = self._rows.task(warp)
            data, template = task.data, replace(task.gp, kernel=candidate.template.kernel)
            bounds = task.starts(kernel).first.bounds
            candidate = replace(candidate, template=template, bounds=bounds)

    def _quadratic(self, whiten: Callable[[Tensor], Tensor], levels: Tensor, warp: Warp) -> float:
        data = self._rows.data(warp)
        return float(whiten(data.targets).square().sum() + (data.scatter / levels).sum())

    def _likelihood(
        self, candidate: Candidate, data: Dataset
    ) -> tuple[
        Callable[[FiniteGP], Evaluation], float, Callable[[FiniteGP], Callable[[Tensor], Tensor]]
    ]:
        """What to maximise, its cost, and a way to whiten targets: exact, or else Vecchia's."""
        model = candidate.model(data)
        if len(data) <= self._policy.train_exactly_up_to:
            return exact.objective, 3 * costs.cholesky(model), _exact_whitener
        count = self._policy.search_neighbours
        index = vecchia.find_neighbours(model.tiles, model.points, count)
        cost = costs.conditionals(model, len(data), count)
        return partial(vecchia.likelihood, index=index), cost, partial(_local_whitener, index)


def _exact_whitener(model: FiniteGP) -> Callable[[Tensor], Tensor]:
    factor = exact.factorise(model.tiles, model.points, model.noise)
    return lambda targets: dense.solve_rows(factor, targets[None].clone())


def _local_whitener(index: Tensor, model: FiniteGP) -> Callable[[Tensor], Tensor]:
    rows = model.tiles.condition(model.points, model.noise, model.targets, index).rows
    return lambda targets: (rows * targets[index]).sum(dim=1)
