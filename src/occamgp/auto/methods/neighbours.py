"""Inference with the nearest-neighbour bound on the log-determinant."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torch import Tensor

from occamgp.auto import costs, memory, sizes
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Conclusion, Settings
from occamgp.auto.methods.iterative import Iterative, corrected_weights
from occamgp.errors import NumericalError
from occamgp.gp import bounds, neighbours
from occamgp.gp.data import Data
from occamgp.gp.inducing import LowRank, select_points
from occamgp.gp.joint import JointGuide
from occamgp.gp.model import Model
from occamgp.gp.posterior import NeighbourPosterior
from occamgp.gp.projection import Projection, kept_entries
from occamgp.gp.singles import in_singles
from occamgp.optimise import Evaluation

_SAMPLE, _MOST_GUIDING = 4096, 256  # rows; inducing points
_FAR_REACHING = 0.03  # nats per row, of `sizes.last_doubling`


class Neighbours(Iterative):
    """CG for the quadratic term and `size` nearest earlier rows for the log-determinant."""

    def __init__(self, settings: Settings, size: int, weights: Tensor | None = None) -> None:
        super().__init__(settings, size, weights)
        self._found: tuple[Tensor, int, Tensor] | None = None

    def index(self, model: Model) -> Tensor:
        """The neighbours, which are found again only if the metric or the size has changed."""
        metric = model.tiles.block(model.points[:16], model.points[:16])
        if self._found is None or self._found[1] != self.size or not self._found[0].equal(metric):
            self.budget.spend(costs.search(model, len(model), self.size))
            found = neighbours.find_neighbours(model.tiles, model.points, self.size)
            self._found = metric, self.size, found
        return self._found[2]

    def factor(
        self, model: Model, index: Tensor, *, gradient: bool = False
    ) -> neighbours.NeighbourFactor:
        self.budget.spend(costs.conditionals(model, len(model), self.size))
        slopes = model.noise_slopes if gradient else None
        return neighbours.NeighbourFactor(model.tiles, model.points, model.noise, index, slopes)

    def _joint_guide(
        self, model: Model, factor: Callable[[], neighbours.NeighbourFactor]
    ) -> JointGuide | None:
        """Where far rows still matter, and products are dear enough to repay one."""
        count, budget = min(sizes.free_inducing_count(model), _MOST_GUIDING), self.budget
        if len(model) < 2 * _SAMPLE or 2 * count * len(model) > kept_entries(model.data.room):
            return None
        with suppress(NumericalError):
            reach = sizes.last_doubling(model, min(self.size, sizes.CHEAP_NEIGHBOURS), budget)
            if reach > _FAR_REACHING and budget.take(3 * costs.low_rank(model, count), final=True):
                rows = select_points(model.of(model.data.sample(8 * count)), count)
                return JointGuide(factor(), Projection(model.tiles, model.points, rows, room=0))
        return None

    def train(self, candidate: Candidate, data: Data) -> None:
        model, gain = candidate.model(data), self.settings.gain(data)
        blocks, product = costs.conditionals(model, len(data), self.size), costs.product(model)
        self.cut_short = True
        if not self.budget.allows(product + blocks):
            return
        index, stage = self.index(model), f"optimising with {self.size} neighbours"
        # Where the bound itself is to follow, a sample of the rows will do to get near.
        follows = self.budget.allows(12 * product + 8 * blocks)
        stride = max(1, len(data) // (2 * _SAMPLE)) if follows else 1
        likelihood = partial(neighbours.likelihood, index=index[::stride])
        candidate.climb(data, likelihood, self.budget, stage=stage, cost=blocks / stride, gain=gain)
        if not self.budget.allows(12 * product + 2 * blocks):
            return
        model = candidate.model(data)
        guide = self._joint_guide(model, partial(self.factor, model, index))

        def bound(model: Model) -> Evaluation:
            factor = self.factor(model, index, gradient=True)
            rough = in_singles(model, guide or factor, gain)[0]
            solve = self._quick_solve(rough, guide or factor)
            if solve.shortfall > 20 * gain:
                raise NumericalError("CG is too far from converged to trust the gradient")
            return bounds.neighbours_objective(rough, factor, solve)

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
        logdet = low_rank.logdet_below(), factor.logdet
        guide = self._joint_guide(model, lambda: factor) or factor
        solve = self._certified_solve(model, guide, low_rank, logdet)
        weights, residual = corrected_weights(solve, low_rank), None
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
            neighbours=min(max(self.size, sizes.CHEAP_NEIGHBOURS), sizes.MOST_FOR_PREDICTION),
            residual=residual,
        )
        evidence = bounds.bracket("neighbours", low_rank, solve, logdet)
        return Conclusion(evidence, posterior, 0, min(self.size, len(model) - 1), solve.steps)

    def growth_cost(self, model: Model) -> float:
        too_large = 2 * self.size + 1 > memory.most_neighbours(model.data)
        if too_large or self.size >= min(sizes.MOST_NEIGHBOURS, len(model) - 1):
            return math.inf
        return costs.conditionals(model, len(model), 2 * self.size + 1) + 3 * costs.product(model)

    def grow(self, excess: float) -> None:
        self.size = sizes.more_neighbours(self.size, excess)
