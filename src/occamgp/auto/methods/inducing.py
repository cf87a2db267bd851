"""Inference with inducing points."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from occamgp.auto import costs, sizes
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Conclusion, Settings
from occamgp.auto.methods.iterative import Iterative, corrected_weights
from occamgp.errors import NumericalError
from occamgp.gp import bounds
from occamgp.gp.data import Data
from occamgp.gp.inducing import LowRank, select_points
from occamgp.gp.model import Model
from occamgp.optimise import Evaluation, Optimum

_ROUNDS = 5  # of choosing the points again at one size


class Inducing(Iterative):
    """`size` inducing points: the collapsed bound (SGPR), or with `cg` that of CGLB."""

    def __init__(
        self, settings: Settings, size: int, weights: Tensor | None = None, *, cg: bool
    ) -> None:
        super().__init__(settings, size, weights)
        self._cg = cg
        self._trained: Tensor | None = None  # the rows that training ended with
        self._exhausted = False

    def _select(self, model: Model) -> Tensor:
        self.budget.spend(costs.low_rank(model, self.size))
        rows = select_points(model, self.size)
        self._exhausted = len(rows) < self.size or self.size >= sizes.most_inducing(model)
        return rows

    def _objective(self, model: Model, rows: Tensor) -> Evaluation:
        if not self._cg:
            return bounds.sgpr_objective(model, rows)
        low_rank = LowRank(model, rows)
        solve = self._quick_solve(model, low_rank)
        found = bounds.cglb_objective(low_rank, solve)
        self.budget.record_bracket(found.value, model.evidence(solve.below, low_rank.logdet))
        return found

    def _evaluation_cost(self, model: Model, size: int) -> float:
        return 2.5 * costs.low_rank(model, size) + (2 * costs.product(model) if self._cg else 0)

    def train(self, candidate: Candidate, data: Data) -> None:
        """Train at doubling sizes, while doubling still raises the bound enough."""
        allowed, gains = self.settings.allowed(data), sizes.Gains()
        pilot = replace(candidate)
        while True:
            self._train_at_size(candidate, data)
            # Too few points can call everything noise, and leave nothing for more to gain.
            lagging = candidate.value < pilot.value - 2 * allowed
            left = gains.still_to_gain(candidate.value)
            if self._exhausted or (not lagging and sizes.enough_inducing(self.size, left, allowed)):
                return
            model = candidate.model(data)
            if not self.budget.allows(6 * self._evaluation_cost(model, 2 * self.size)):
                self.cut_short = True
                return
            self.size *= 2
            if lagging and self._worth(model) < self._worth(candidate.model(data, pilot.point)):
                candidate.point, candidate.curvature = pilot.point, pilot.curvature

    def _worth(self, model: Model) -> float:
        self.budget.spend(costs.low_rank(model, self.size))
        try:
            low_rank = LowRank(model, self._select(model))
        except NumericalError:
            return -math.inf
        if not self._cg:
            return model.evidence(low_rank.quadratic(model.targets), low_rank.logdet_above())
        solve = self._quick_solve(model, low_rank)
        return model.evidence(solve.below + solve.shortfall, low_rank.logdet_above())

    def _train_at_size(self, candidate: Candidate, data: Data) -> None:
        """Optimise, choose the points again, and repeat while that raises the bound."""
        gain, stage = self.settings.gain(data), f"optimising with {self.size} inducing points"
        best: Optimum | None = None
        for _ in range(_ROUNDS):
            model = candidate.model(data)
            cost = self._evaluation_cost(model, self.size)
            if not self.budget.allows(1.5 * cost):
                self.cut_short = True
                break
            rows = self._select(model)
            objective = partial(self._objective, rows=rows)
            optimum = self._climb(
                candidate, data, objective, stage=stage, cost=cost, gain=gain, most=25
            )
            if optimum is None or (best is not None and not optimum.value > best.value):
                break
            best, self._trained = optimum, rows
            if optimum.converged and optimum.value - optimum.start_value < self._stale(data):
                break
        if best is not None:
            candidate.point, candidate.value = best.point, best.value

    def _stale(self, data: Data) -> float:
        """The gain after which the points no longer suit the hyperparameters."""
        return (4 if self._exhausted else 100) * self.settings.gain(data)

    def _low_rank(self, model: Model) -> LowRank:
        """At the points that training ended with or, failing that, at new ones."""
        self.budget.spend(costs.low_rank(model, self.size))
        rows, self._trained = self._trained, None
        return LowRank(model, self._select(model) if rows is None else rows)

    def conclude(self, model: Model) -> Conclusion:
        low_rank = self._low_rank(model)
        logdet = low_rank.logdet_below(), low_rank.logdet_above()
        solve = self._certified_solve(model, low_rank, low_rank, logdet)
        moments = 4 * len(model) ** 2 * len(low_rank.rows) + 2 * costs.product(model)
        if moments < 4e10 and self.budget.take(moments, final=True):
            logdet = low_rank.logdet_below(second_moment=True), logdet[1]
        use_cg = self._cg and solve.above < low_rank.quadratic(model.targets)

        weights = corrected_weights(solve, low_rank) if use_cg else low_rank.weights(model.targets)
        posterior = low_rank.posterior(weights, on_all_rows=use_cg)
        evidence = bounds.bracket(
            "cglb" if self._cg else "sgpr", low_rank, solve, logdet, collapsed=not use_cg
        )
        return Conclusion(evidence, posterior, len(low_rank.rows), 0, solve.steps, low_rank.jitter)

    def growth_cost(self, model: Model) -> float:
        if self._exhausted:
            return math.inf
        return 4 * costs.low_rank(model, 2 * self.size) + 3 * costs.product(model)

    def grow(self, excess: float) -> None:
        self.size *= 2
