"""Inference with the nearest-neighbour bound on the log-determinant."""

import math
from functools import partial

from torch import Tensor

from occamgp.algebra import bounds, supernodes, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.float32 import in_float32
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.algebra.posterior import NeighbourPosterior
from occamgp.algebra.solve import Rescaled, Solve
from occamgp.errors import NumericalError
from occamgp.inference import costs, memory, sizes
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.iterative import Iterative, corrected_weights
from occamgp.inference.local import LocalVecchia
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.optimise import Evaluation
from occamgp.runtime import ranks
from occamgp.runtime.run import Run

Neighbours = Tensor | list[supernodes.Supernode]
Factor = vecchia.VecchiaFactor | supernodes.SupernodalFactor
_FORCING = 0.005  # of its first error, which a solve may leave: a long step needs no fine gradient
_SAME_METRIC = 0.1  # the scatter of the logarithms by which distances may have changed


class Vecchia(Iterative):
    """CG for the quadratic term, and earlier rows nearby for the log-determinant.

    Each row has its `size` nearest. From some size on, that many rows share about thrice as many.
    """

    name = "neighbours"
    _found: tuple[Tensor, int, Neighbours] | None = None
    _solved: tuple[Nystrom, Solve] | None = None

    @classmethod
    def supports(cls, gp: GP) -> bool:
        return super().supports(gp) or StandInVecchia.supports(gp)

    @classmethod
    def check(cls, gp: GP, data: Dataset, run: Run) -> None:
        if len(data) > run.policy.long_table and gp.likelihood.is_conjugate:
            model = FiniteGP(gp, data)
            if not (costs.affords_products(model, run.policy) or model.tiles.has_trees):
                cls._refuse_products(data)

    @classmethod
    def sized_for(cls, gp: GP, data: Dataset, run: Run, *, to_train: bool) -> Inference:
        if StandInVecchia.supports(gp):
            return StandInVecchia(data, run)
        model, policy = FiniteGP(gp, data), run.policy
        held = memory.most_neighbours(data) >= policy.fewest_neighbours
        run.allow_for(len(data))
        if len(data) > policy.long_table and not (
            held
            and costs.affords_products(model, policy)
            and run.budget.allows(4 * costs.multiplication(model), final=True)
        ):
            return LocalVecchia(data, run)
        return cls(data, run, sizes.neighbour_count(model, run, policy.cheap_neighbours))

    def _is_supernodal(self, model: FiniteGP, size: int) -> bool:
        return sizes.suits_supernodes(model, size, self.policy)

    def _neighbours(self, model: FiniteGP, size: int) -> Neighbours:
        """They are found again only for another size, or a metric that has changed much."""
        metric = model.tiles.block(model.points[:16], model.points[:16]).abs().clamp(min=1e-300)
        metric = (metric.diagonal().max() / metric).log()
        if self._found is not None and self._found[1] == size:
            ratios = ((metric + 1e-9) / (self._found[0] + 1e-9)).log()[metric > 1e-9]
            if not ranks.agreed_number(bool(len(ratios) > 1 and ratios.std() > _SAME_METRIC)):
                return self._found[2]
        self.budget.spend(costs.search(model, len(model), size))
        found: Neighbours
        if self._is_supernodal(model, size):
            found = supernodes.find_supernodes(model.tiles, model.points, size + 1)
        else:
            found = vecchia.find_neighbours(model.tiles, model.points, size)
        self._found = metric, size, found
        return found

    def factor(self, model: FiniteGP, size: int) -> Factor:
        found = self._neighbours(model, size)
        self.budget.spend(sizes.factor_cost(model, size, self.policy))
        if isinstance(found, Tensor):
            return vecchia.VecchiaFactor(model.tiles, model.points, model.noise, found)
        return supernodes.SupernodalFactor(model, found)

    def _held_size(self, model: FiniteGP) -> int:
        """Of the factor that steers CG. Larger supernodes only tighten the bound."""
        held = int(
            min(self.size, self.policy.steering_neighbours, sizes.most_held(model, self.policy))
        )
        return held if self._is_supernodal(model, self.size) else self.size

    def _reach(self, model: FiniteGP) -> float:
        return sizes.last_doubling(model, min(self.size, self.policy.cheap_neighbours), self.run)

    def _grow(self, model: FiniteGP) -> None:
        """More neighbours than a sample's likelihood could afford also save CG steps."""
        policy = self.policy
        if self.size == policy.cheap_neighbours and self._last is None:
            supernodal = self._is_supernodal(model, self.size + 1)
            most = policy.steering_neighbours if supernodal else policy.most_neighbours
            self.size = max(self.size, sizes.neighbour_count(model, self.run, most))

    def _sample(self, model: FiniteGP) -> tuple[Tensor, float]:
        """Some rows' own neighbours, and the work of their conditionals."""
        rows = min(len(model), self.policy.vecchia_sample)
        count = min(self.size, self.policy.cheap_neighbours)
        self.budget.spend(costs.search(model, rows, count))
        index = vecchia.find_neighbours(model.tiles, model.points, count, rows)
        return index, costs.conditionals(model, rows, count)

    def optimise(self, candidate: Candidate) -> None:
        data = self.data
        model, gain = candidate.model(data), self.run.gain(len(data))
        if len(data) > self.policy.long_table or not model.products.is_exact:
            # The bound's gradient takes all of K, and is worth that only if far rows matter.
            (local := LocalVecchia(data, self.run)).optimise(candidate)
            model, self.cut_short = candidate.model(data), local.cut_short
            if self._reach(model) < self.policy.screened:
                return
        blocks = sizes.factor_cost(model, self.size, self.policy)
        product, self.cut_short = costs.product(model), True
        if not self.budget.allows(blocks):
            return
        (index, cost), stage = self._sample(model), f"optimising with {self.size} neighbours"
        likelihood = partial(vecchia.likelihood, index=index)
        found = candidate.optimise(data, likelihood, self.budget, stage=stage, cost=cost, gain=gain)
        model = candidate.model(data)
        if len(data) > self.policy.dense_up_to and self._reach(model) < self.policy.nearly_screened:
            self.cut_short = found is None or not found.converged
            return
        if self._is_supernodal(model, self.size + 1):
            self._grow(model)
            blocks = sizes.factor_cost(model, self.size, self.policy)
        if self.budget.allows(12 * product + 2 * blocks):
            self._on_the_bound(candidate, index, 2 * product + cost)

    def _on_the_bound(self, candidate: Candidate, index: Tensor, cost: float) -> None:
        """With CG for the quadratic term, and the log-determinant of the rows in `index`."""
        start, gain = candidate.model(self.data), self.run.gain(len(self.data))
        first = self.factor(start, self._held_size(start))
        at_first = vecchia.log_determinant(start, index).value

        def bound(model: FiniteGP) -> Evaluation:
            logdet = vecchia.log_determinant(model, index)
            steering = Rescaled(first, math.exp((logdet.value - at_first) / len(model)))
            rough = in_float32(model, steering, gain, self.policy)[0]
            solve = self._quick_solve(rough, steering, _FORCING)
            if not solve.converged and solve.shortfall > 20 * gain:
                raise NumericalError("CG is too far from converged to trust the gradient")
            return bounds.vecchia_objective(rough, logdet, solve, steering.precondition)

        stage = "optimising the bound"
        self._maximise(candidate, bound, stage=stage, cost=cost, gain=gain, most=25)

    def _bounded(self, model: FiniteGP) -> tuple[Nystrom, Solve, tuple[float, float]]:
        """The solve, and bounds on logdet Kh. A converged solve serves larger sizes too."""
        held, upper = self._held_size(model), math.inf
        if self._solved is None or self._solved[0].model is not model:
            factor = self.factor(model, held)
            count = sizes.free_inducing_count(model, self.policy)
            self.budget.spend(2 * costs.nystrom(model, count))
            nystrom, upper = Nystrom(model, select_points(model, count)), factor.logdet
            logdet = nystrom.logdet_below(), upper
            solve = self._certified_solve(model, factor, nystrom, logdet)
            del factor  # before any larger blocks are made
            again = solve.converged and solve.logdet_stderr < 0.005 * len(model)
            supernodal = self._is_supernodal(model, self.size)
            self._solved = (nystrom, solve) if again and supernodal else None
        else:
            (nystrom, solve), held = self._solved, 0
        if held < self.size:
            nodes = self._neighbours(model, self.size)
            assert not isinstance(nodes, Tensor)
            self.budget.spend(sizes.factor_cost(model, self.size, self.policy))
            upper = min(upper, supernodes.logdet(model, nodes))
        return nystrom, solve, (nystrom.logdet_below(), upper)

    def infer(self, gp: GP) -> Inferred:
        model, policy = self.model(gp), self.policy
        self._grow(model)
        nystrom, solve, logdet = self._bounded(model)
        weights, residual = corrected_weights(solve, nystrom), None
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
            neighbours=sizes.prediction_neighbours(self.size, policy),
            residual=residual,
            strata=sizes.strata(model, policy),
        )
        evidence = bounds.bracket(self.name, nystrom, solve, logdet)
        return Inferred(
            gp=gp,
            evidence=evidence,
            posterior=posterior,
            neighbours=min(self.size, len(model) - 1),
            cg_steps=solve.steps,
        )

    def _most(self, model: FiniteGP) -> float:
        policy = self.policy
        if self._is_supernodal(model, self.size + 1):
            return min(policy.largest_supernode, memory.largest_supernode(model.data))
        return min(policy.most_neighbours, sizes.most_held(model, policy), len(model) - 1)

    def _next_size(self, model: FiniteGP, excess: float) -> int:
        """Supernodes need no new solve, so they go straight to the size that should be enough."""
        growth = 4.0 if self._solved is not None else 2.0
        return int(min(sizes.more_neighbours(self.size, excess, growth), self._most(model)))

    def refinement_cost(self, gp: GP) -> float:
        model = self.model(gp)
        if self._most(model) < 1.2 * self.size:
            return math.inf
        blocks = sizes.factor_cost(
            model, min(2 * self.size + 1, int(self._most(model))), self.policy
        )
        return blocks + 3 * costs.multiplication(model) * (self._solved is None)

    def refine(self, excess: float) -> None:
        assert self._model is not None
        model, size = self._model, self._next_size(self._model, excess)
        if not self.budget.allows(sizes.factor_cost(model, size, self.policy), final=True):
            size = min(size, 2 * self.size + 1)
        self.size = size
