"""Each inference method as one object that can train, conclude and grow."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from occamgp.auto import costs, sizes
from occamgp.auto.budget import Budget
from occamgp.auto.candidate import Candidate
from occamgp.errors import NumericalError
from occamgp.evidence import Evidence
from occamgp.gp import bounds, exact, neighbours
from occamgp.gp.inducing import LowRank, select_points
from occamgp.gp.model import Data, Model
from occamgp.gp.posterior import ExactPosterior, InducingPosterior, NeighbourPosterior, Posterior
from occamgp.gp.solve import Permit, Preconditioner, Solve, certified_solve, quick_solve
from occamgp.optimise import Evaluation, Optimum

_TRAINING_STEPS, _FINAL_STEPS = 60, 600  # of CG
_CHEAP_SOLVE = 3e11
_MOST_FOR_PREDICTION = 255  # neighbours; a new row costs their cube
_ROUNDS = 5  # of choosing inducing points again


@dataclass(frozen=True)
class Settings:
    """`tolerance` is in nats per row."""

    tolerance: float
    seed: int
    budget: Budget

    def allowed(self, data: Data) -> float:
        """The nats by which the lower bound may sit below the estimate."""
        return self.tolerance * data.rows

    def gain(self, data: Data) -> float:
        """The nats that a step on a bound must promise to be worth taking."""
        return max(0.02, min(self.tolerance, 0.5) * len(data) / 100)


@dataclass(frozen=True)
class Conclusion:
    """`jitter` is relative to the diagonal of the inducing points' covariance."""

    evidence: Evidence
    posterior: Posterior
    inducing: int = 0
    neighbours: int = 0
    cg_steps: int = 0
    jitter: float = 0.0

    @property
    def gap(self) -> float:
        """How far the lower bound may be below the evidence, going by the estimate if any."""
        evidence = self.evidence
        top = evidence.estimate + evidence.stderr
        top = evidence.upper if math.isnan(top) else min(top, evidence.upper)
        return top - evidence.lower


class Method(ABC):
    """`cut_short` says that the budget, and not convergence, ended the training."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.budget = settings, settings.budget
        self.cut_short = False

    def _climb(
        self,
        candidate: Candidate,
        data: Data,
        objective: Callable[[Model], Evaluation],
        **options: Any,
    ) -> Optimum | None:
        optimum = candidate.climb(data, objective, self.budget, **options)
        self.cut_short = optimum is None or not optimum.converged
        return optimum

    @abstractmethod
    def train(self, candidate: Candidate, data: Data) -> None:
        """Move the candidate to the optimum of this method's bound, at its present size."""

    @abstractmethod
    def conclude(self, model: Model) -> Conclusion:
        """The evidence and posterior. With no budget left, still valid but looser."""

    def growth_cost(self, model: Model) -> float:
        """The work of concluding at the next size; infinite if there is none."""
        return math.inf

    def grow(self, excess: float) -> None:
        """Move to the next size, for a bound that is `excess` times too far from the estimate."""
        raise NotImplementedError


class Exact(Method):
    def train(self, candidate: Candidate, data: Data) -> None:
        cost = 3 * costs.cholesky(candidate.model(data))
        stage, gain = "optimising the exact evidence", max(1e-3, 2e-5 * len(data))
        self._climb(candidate, data, exact.objective, stage=stage, cost=cost, gain=gain)

    def conclude(self, model: Model) -> Conclusion:
        self.budget.spend(costs.cholesky(model))
        evidence, weights = exact.evidence(model)
        data = model.data
        posterior = ExactPosterior(
            centre=data.centre, inputs=data.inputs, weights=weights, noise=model.noise
        )
        return Conclusion(evidence, posterior)


class _Iterative(Method):
    """A method with a size, which solves by CG and starts each solve from the last."""

    def __init__(self, settings: Settings, size: int) -> None:
        super().__init__(settings)
        self.size = size
        self._weights: Tensor | None = None
        self._last: tuple[Model, Solve] | None = None

    def _permit(self, model: Model, steps: int, stage: str | None = None) -> Permit:
        taken = iter(range(1, steps + 1))

        def permit(columns: int) -> bool:
            step = next(taken, None)
            if stage is not None and step is not None:
                self.budget.report(f"{stage}, step {step}")
            cost = costs.product(model, columns)
            return step is not None and self.budget.take(cost, final=stage is not None)

        return permit

    def _quick_solve(self, model: Model, guide: Preconditioner) -> Solve:
        nats = self.settings.gain(model.data) / 2
        solve = quick_solve(model, guide, self._weights, nats, self._permit(model, _TRAINING_STEPS))
        self._weights = solve.weights
        return solve

    def _allowance(self, model: Model, steps: float) -> float:
        """The nats that the final solve may leave unsettled: fewer while steps come cheap."""
        effort = steps * costs.product(model) / _CHEAP_SOLVE
        share = min(0.03, 1e-5 + 1e-3 * min(1.0, len(model) / 20000) ** 2 + 0.01 * effort**2)
        return share * min(self.settings.tolerance, 1.0) * len(model)

    def _certified_solve(self, model: Model, guide: Preconditioner, low_rank: LowRank) -> Solve:
        nats = partial(self._allowance, model)
        # A larger size changes the bound, but not what is being estimated.
        known = self._last[1] if self._last and self._last[0] is model else None
        if known is not None and not known.logdet_stderr < 0.005 * len(model):
            known = None
        permit = self._permit(model, _FINAL_STEPS, "solving for the bound")
        seed = self.settings.seed if known is None else None
        solve = certified_solve(model, guide, low_rank, self._weights, nats, permit, seed)
        if known is not None:
            solve = replace(solve, logdet=known.logdet, logdet_stderr=known.logdet_stderr)
        self._weights, self._last = solve.weights, (model, solve)
        return solve


def _corrected(solve: Solve, low_rank: LowRank) -> Tensor:
    """CG's weights, plus the inducing points' fit to what CG has left over."""
    return solve.weights.index_add(0, low_rank.rows, low_rank.weights(solve.residual))


class Neighbours(_Iterative):
    """CG for the quadratic term and `size` nearest earlier rows for the log-determinant."""

    def __init__(self, settings: Settings, size: int) -> None:
        super().__init__(settings, size)
        self._found: tuple[Tensor, int, Tensor] | None = None

    def index(self, model: Model) -> Tensor:
        """The neighbours, which are found again only if the metric or the size has changed."""
        metric = model.tiles.block(model.points[:16], model.points[:16])
        if self._found is None or self._found[1] != self.size or not self._found[0].equal(metric):
            self.budget.spend(costs.product(model))
            found = neighbours.find_neighbours(model.tiles, model.points, self.size)
            self._found = metric, self.size, found
        return self._found[2]

    def factor(
        self, model: Model, index: Tensor, *, gradient: bool = False
    ) -> neighbours.NeighbourFactor:
        self.budget.spend(costs.conditionals(model, len(model), self.size))
        tiles, points = model.tiles, model.points
        return neighbours.NeighbourFactor(tiles, points, model.noise, index, gradient=gradient)

    def train(self, candidate: Candidate, data: Data) -> None:
        model, gain = candidate.model(data), self.settings.gain(data)
        blocks, product = costs.conditionals(model, len(data), self.size), costs.product(model)
        self.cut_short = True
        if not self.budget.allows(product + blocks):
            return
        index = self.index(model)

        def bound(model: Model) -> Evaluation:
            factor = self.factor(model, index, gradient=True)
            solve = self._quick_solve(model, factor)
            if solve.shortfall > 20 * gain:
                raise NumericalError("CG is too far from converged to trust the gradient")
            return bounds.neighbours_objective(model, factor, solve)

        likelihood = partial(neighbours.likelihood, index=index)
        stage = f"optimising with {self.size} neighbours"
        candidate.climb(data, likelihood, self.budget, stage=stage, cost=blocks, gain=gain)
        if self.budget.allows(12 * product + 2 * blocks):
            stage = "optimising the bound"
            self._climb(candidate, data, bound, stage=stage, cost=2 * product, gain=gain, most=25)

    def conclude(self, model: Model) -> Conclusion:
        if self.size == sizes.CHEAP_NEIGHBOURS and self._last is None:
            # More neighbours than training could afford also save CG steps, so choose them now.
            allowed, most = self.settings.allowed(model.data), sizes.MOST_NEIGHBOURS
            self.size = max(self.size, sizes.neighbour_count(model, allowed, self.budget, most))
        factor = self.factor(model, self.index(model))
        count = sizes.free_inducing_count(model)
        self.budget.spend(2 * costs.low_rank(model, count))
        low_rank = LowRank(model, select_points(model, count))
        solve = self._certified_solve(model, factor, low_rank)
        logdet = low_rank.logdet_below(), factor.logdet
        weights, residual = _corrected(solve, low_rank), None
        if not solve.converged:
            # Early CG iterates overshoot, and then neighbours alone predict better.
            useful = solve.shortfall < 0.01 * len(model)
            weights = solve.weights if useful else 0 * solve.weights
            residual = solve.residual if useful else model.targets
        posterior = NeighbourPosterior(
            centre=model.data.centre,
            inputs=model.data.inputs,
            weights=weights,
            noise=model.noise,
            neighbours=min(max(self.size, sizes.CHEAP_NEIGHBOURS), _MOST_FOR_PREDICTION),
            residual=residual,
        )
        evidence = bounds.bracket("neighbours", low_rank, solve, logdet)
        return Conclusion(evidence, posterior, 0, min(self.size, len(model) - 1), solve.steps)

    def growth_cost(self, model: Model) -> float:
        if self.size >= min(sizes.MOST_NEIGHBOURS, len(model) - 1):
            return math.inf
        return costs.conditionals(model, len(model), 2 * self.size + 1) + 3 * costs.product(model)

    def grow(self, excess: float) -> None:
        self.size = sizes.more_neighbours(self.size, excess)


class Inducing(_Iterative):
    """`size` inducing points: the collapsed bound (SGPR), or with `cg` that of CGLB."""

    def __init__(self, settings: Settings, size: int, *, cg: bool) -> None:
        super().__init__(settings, size)
        self._cg = cg
        self._trained: Tensor | None = None  # the rows that training ended with
        self._exhausted = False

    def _select(self, model: Model) -> Tensor:
        self.budget.spend(costs.low_rank(model, self.size))
        rows = select_points(model, self.size)
        self._exhausted = len(rows) < self.size or self.size >= min(sizes.MOST_INDUCING, len(model))
        return rows

    def _objective(self, model: Model, rows: Tensor) -> Evaluation:
        if not self._cg:
            return bounds.sgpr_objective(model, rows)
        low_rank = LowRank(model, rows)
        return bounds.cglb_objective(low_rank, self._quick_solve(model, low_rank))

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
        low_rank, data = self._low_rank(model), model.data
        solve = self._certified_solve(model, low_rank, low_rank)
        moments = 4 * len(model) ** 2 * len(low_rank.rows) + 2 * costs.product(model)
        refine = moments < 4e10 and self.budget.take(moments, final=True)
        logdet = low_rank.logdet_below(second_moment=refine), low_rank.logdet_above()
        use_cg = self._cg and solve.above < low_rank.quadratic(model.targets)

        inputs = data.inputs[low_rank.rows]
        posterior = InducingPosterior(
            centre=data.centre,
            inputs=data.inputs if use_cg else inputs,
            weights=_corrected(solve, low_rank) if use_cg else low_rank.weights(model.targets),
            inducing=inputs,
            factor=low_rank.factor,
            inner_factor=low_rank.inner_factor,
        )
        evidence = bounds.bracket(
            "cglb" if self._cg else "sgpr", low_rank, solve, logdet, collapsed=not use_cg
        )
        return Conclusion(evidence, posterior, len(inputs), 0, solve.steps, low_rank.jitter)

    def growth_cost(self, model: Model) -> float:
        if self._exhausted:
            return math.inf
        return 4 * costs.low_rank(model, 2 * self.size) + 3 * costs.product(model)

    def grow(self, excess: float) -> None:
        self.size *= 2
