"""Inference with inducing points: the collapsed bound (SGPR), and that with CG (CGLB)."""

import math
from dataclasses import replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from occamgp.algebra import bounds
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.errors import NumericalError
from occamgp.inference import costs, sizes
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.iterative import Iterative, corrected_weights
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.optimise import Evaluation, Optimum
from occamgp.runtime.run import Run


class Inducing(Iterative):
    """With `size` inducing points."""

    _cg: ClassVar[bool]
    _trained: Tensor | None = None  # the rows that training ended with
    _exhausted = False

    @classmethod
    def sized_for(
        cls, gp: GP, data: Dataset, run: Run, *, to_train: bool, least: int = 0
    ) -> Inference:
        """Points that are `to_train` start few, because training grows them."""
        model, count = FiniteGP(gp, data), least or 2 * run.policy.fewest_inducing
        if not to_train:
            count = sizes.inducing_count(model, run, whole=not cls._cg)
        elif cls._cg:
            count = max(count, sizes.free_inducing_count(model, run.policy))
        return cls(data, run, count)

    def _select(self, model: FiniteGP) -> Tensor:
        self.budget.spend(costs.nystrom(model, self.size))
        rows = select_points(model, self.size)
        self._exhausted = len(rows) < self.size or self.size >= sizes.most_inducing(
            model, self.policy
        )
        return rows

    def _objective(self, model: FiniteGP, rows: Tensor) -> Evaluation:
        if not self._cg:
            return bounds.sgpr_objective(model, rows)
        nystrom = Nystrom(model, rows)
        solve = self._quick_solve(model, nystrom)
        found = bounds.cglb_objective(nystrom, solve)
        moved, upper = model.distortion * solve.below, model.evidence(solve.below, nystrom.logdet)
        self.budget.record_bracket(found.value - moved, upper + moved)
        return found

    def _evaluation_cost(self, model: FiniteGP, size: int) -> float:
        return 2.5 * costs.nystrom(model, size) + (2 * costs.product(model) if self._cg else 0)

    def optimise(self, candidate: Candidate) -> None:
        """Train at doubling sizes, while doubling still raises the bound enough."""
        data, allowed, gains = self.data, self.allowed, sizes.DoublingGains()
        start = replace(candidate)
        while True:
            self._train_at_size(candidate)
            # Too few points can call everything noise, and leave nothing for more to gain.
            lagging = candidate.value < start.value - 2 * allowed
            left = gains.still_to_gain(candidate.value)
            cost = self._evaluation_cost(model := candidate.model(data), 2 * self.size)
            # With CG the mean needs no more points, so dear ones must repay more of the tolerance.
            share = min(1.0, cost / self.policy.cheap_solve) * self._cg
            enough = sizes.enough_inducing(self.size, left, allowed, self.policy)
            if self._exhausted or (not lagging and (enough or left <= share * allowed)):
                return
            if not self.budget.allows(6 * cost):
                self.cut_short = True
                return
            self.size *= 2
            if lagging and self._worth(model) < self._worth(start.model(data)):
                candidate.point, candidate.curvature = start.point, start.curvature

    def _worth(self, model: FiniteGP) -> float:
        self.budget.spend(costs.nystrom(model, self.size))
        try:
            nystrom = Nystrom(model, self._select(model))
        except NumericalError:
            return -math.inf
        if not self._cg:
            return model.evidence(nystrom.quadratic(model.targets), nystrom.logdet_above())
        solve = self._quick_solve(model, nystrom)
        return model.evidence(solve.below + solve.shortfall, nystrom.logdet_above())

    def _train_at_size(self, candidate: Candidate) -> None:
        """Optimise, choose the points again, and repeat while that raises the bound."""
        data = self.data
        gain, stage = self.run.gain(len(data)), f"optimising with {self.size} inducing points"
        best: Optimum | None = None
        for _ in range(self.policy.inducing_rounds):
            model = candidate.model(data)
            cost = self._evaluation_cost(model, self.size)
            if not self.budget.allows(1.5 * cost):
                self.cut_short = True
                break
            rows = self._select(model)
            objective = partial(self._objective, rows=rows)
            optimum = self._maximise(
                candidate, objective, stage=stage, cost=cost, gain=gain, most=25
            )
            if optimum is None or (best is not None and not optimum.value > best.value):
                break
            best, self._trained = optimum, rows
            if optimum.converged and optimum.value - optimum.start_value < self._stale(data):
                break
        if best is not None:
            candidate.point, candidate.value = best.point, best.value

    def _stale(self, data: Dataset) -> float:
        """The gain after which the points no longer suit the hyperparameters."""
        return (4 if self._exhausted else 100) * self.run.gain(len(data))

    def _nystrom(self, model: FiniteGP) -> Nystrom:
        """At the points that training ended with or, failing that, at new ones."""
        self.budget.spend(costs.nystrom(model, self.size))
        rows, self._trained = self._trained, None
        return Nystrom(model, self._select(model) if rows is None else rows)

    def infer(self, gp: GP) -> Inferred:
        nystrom = self._nystrom(model := self.model(gp))
        logdet = nystrom.logdet_below(), nystrom.logdet_above()
        solve = self._certified_solve(model, nystrom, nystrom, logdet)
        moments = 4 * len(model) ** 2 * len(nystrom.rows) + 2 * costs.product(model)
        if moments < 4e10 and self.budget.take(moments, final=True):
            logdet = nystrom.logdet_below(second_moment=True), logdet[1]
        use_cg = self._cg and solve.above < nystrom.quadratic(model.targets)

        weights = corrected_weights(solve, nystrom) if use_cg else nystrom.weights(model.targets)
        posterior = nystrom.posterior(weights, on_all_rows=use_cg)
        evidence = bounds.bracket(self.name, nystrom, solve, logdet, collapsed=not use_cg)
        return Inferred(
            gp=gp,
            evidence=evidence,
            posterior=posterior,
            inducing=len(nystrom.rows),
            cg_steps=solve.steps,
            jitter=nystrom.jitter,
        )

    def refinement_cost(self, gp: GP) -> float:
        model = self.model(gp)
        if self._exhausted:
            return math.inf
        return 4 * costs.nystrom(model, 2 * self.size) + 3 * costs.product(model)

    def refine(self, excess: float) -> None:
        self.size *= 2


class SGPR(Inducing):
    """Titsias (2009, 2025)."""

    name, _cg = "sgpr", False


class CGLB(Inducing):
    """Artemev, Burt and van der Wilk (2021)."""

    name, _cg = "cglb", True

    @classmethod
    def check(cls, gp: GP, data: Dataset, run: Run) -> None:
        if len(data) > run.policy.long_table and not costs.affords_products(
            FiniteGP(gp, data), run.policy, exactly=True
        ):
            cls._refuse_products(data)
