"""A plain GP that is quickly trained again, by which ways of observing a target are compared."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import exact, leave_one_out, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.errors import NumericalError
from occamgp.inference import costs
from occamgp.inference.blockwise import Blockwise, blocks_of
from occamgp.inference.candidate import Candidate
from occamgp.kernels import Matern12, Stationary
from occamgp.kernels.ranked import has_ranks
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.run import Run
from occamgp.selection.starts import Starts
from occamgp.selection.tasks import MergedRows, Task

_STAGE = "choosing how the target is observed"


def carried(old: Candidate, starts: Starts) -> Candidate:
    """Its values, for the same kernel under a noise that may have gained curves."""
    size = old.template.noise.form.size
    added = starts.first.template.noise.shape[size:]  # after any gaps
    point = np.concatenate([old.point[:-1], added, old.point[-1:]])
    curvature = None if added.size else old.curvature
    return replace(starts.first.moved_to(point), ties=old.ties, curvature=curvature)


class Pilot:
    """A `candidate` on a Gaussian `task`.

    It is exact on few rows, and for a kernel of ranks on blocks. Else it goes by neighbours.
    """

    def __init__(
        self, task: Task, candidate: Candidate, run: Run, index: Tensor | None = None
    ) -> None:
        assert task.merged is not None
        self.task, self.candidate, self.run = task, candidate, run
        self.rows: MergedRows = task.merged
        self._index, self._has_ranks = index, has_ranks(candidate.template.kernel)
        self._blocks = (
            blocks_of(len(task.data), run.policy) if self._has_ranks else [slice(len(task.data))]
        )

    @property
    def _is_exact(self) -> bool:
        return self._has_ranks or len(self.task.data) <= self.run.policy.pilot_exactly_up_to

    @cached_property
    def model(self) -> FiniteGP:
        return self.candidate.model(self.task.data)

    def _neighbours(self) -> Tensor:
        """Of a sample of the rows. Later pilots keep them, so that their values compare."""
        if self._index is None:
            policy, model = self.run.policy, self.model
            sizes = policy.search_neighbours, policy.pilot_sample
            self.run.budget.spend(costs.search(model, *sizes[::-1]))
            self._index = vecchia.find_neighbours(model.tiles, model.points, *sizes)
        return self._index

    def moved(self, task: Task, *, afresh: bool = False) -> "Pilot":
        """Trained on another task: from its own values, and with `afresh` from the usual too."""
        old, same = self.candidate, task.data.rows == self.task.data.rows
        found = [carried(old, starts := task.starts(old.gp.kernel))]
        found += [found[0].moved_to(starts.usual)] if afresh else []
        index = None if self._is_exact or not same else self._neighbours()
        pilots = [type(self)(task, each, self.run, index).trained() for each in found]
        return max(pilots, key=lambda each: each.candidate.log_posterior)

    def roughened(self) -> "Pilot":
        """Of a stationary kernel: trained again as a Matern 1/2."""
        own = self.candidate.gp.kernel
        assert isinstance(own, Stationary)
        rough = own.as_kind(Matern12, afresh=True)
        start = replace(self.task.starts(rough).first, ties=self.candidate.ties)
        return Pilot(
            self.task, start.moved_to(self.candidate.point), self.run, self._index
        ).trained()

    def trained(self) -> "Pilot":
        data, model = self.task.data, self.model
        if self._has_ranks:
            inference = Blockwise(data, self.run)
            inference.optimise_on(self.candidate, self._blocks[:2], self.run.policy.glance)
            del self.model
            return self
        objective, cost, gain = exact.objective, 3 * costs.cholesky(model), 0.1
        if not self._is_exact:
            index = self._neighbours()
            objective, gain = partial(vecchia.likelihood, index=index), len(data) / len(index)
            cost = costs.conditionals(model, *index.shape)
        self.candidate.optimise(
            data, objective, self.run.budget, stage=_STAGE, cost=cost, gain=gain, most=30
        )
        del self.model
        return self

    def whitener(self) -> Callable[[Tensor], Tensor]:
        """From merged targets (N,) to as many that are independent under it."""
        model = self.model
        if self._is_exact:
            factor = exact.factorise(model.tiles, model.points, model.noise)
            return lambda targets: dense.solve_rows(factor, targets[None].clone())
        count = self.run.policy.fewest_neighbours
        self.run.budget.spend(costs.product(model) + costs.conditionals(model, len(model), count))
        index = vecchia.find_neighbours(model.tiles, model.points, count).long()
        rows = model.tiles.condition(model.points, model.noise, model.targets, index.int()).rows
        return lambda targets: (rows * targets[index]).sum(dim=1)

    def evidence(self) -> float:
        """By a large sample's neighbours: an estimate, which mostly errs low."""
        model, policy = self.model, self.run.policy
        rows, count = min(len(model), policy.vecchia_sample), policy.search_neighbours
        self.run.budget.spend(
            costs.search(model, rows, count) + costs.conditionals(model, rows, count)
        )
        try:
            index = vecchia.find_neighbours(model.tiles, model.points, count, rows)
            return vecchia.likelihood(model, index, gradient=False).value
        except NumericalError:
            return -math.inf

    @property
    def errors_cost(self) -> float:
        model, count = self.model, self.run.policy.search_neighbours
        if self._is_exact:
            return 2 * costs.cholesky(model) / len(self._blocks) ** 2
        size = len(model)
        return 2 * costs.search(model, size, count) + costs.conditionals(model, size, count)

    def _merged_errors(self) -> leave_one_out.Errors:
        model = self.model
        if not self._is_exact:
            return leave_one_out.locally(model, len(model), self.run.policy.search_neighbours)
        parts = (model.of(model.data.take(block)) for block in self._blocks)
        return leave_one_out.Errors.joined(map(leave_one_out.exactly, parts))

    @cached_property
    def errors(self) -> tuple[Vector, Vector, Vector]:
        """(n,) each row's error when it is left out, its deviation, and its noise variance.

        The last two are those of an ordinary row, even for an outlier.
        """
        self.run.budget.spend(self.errors_cost)
        model, rows, merged = self.model, self.rows, self._merged_errors()
        group = torch.from_numpy(rows.group).to(model.targets.device)
        y = model.targets.new_tensor(rows.warped(self.task.gp.noise.output_warp))
        level, y = model.levels[group], y - float(self.task.gp.mean.constant[0])
        own = level * level.new_tensor(rows.relative_noise)
        residuals, deviations = leave_one_out.of_single_rows(model, merged, group, y, own)
        ordinary = ((deviations.square() - own).clamp(min=0) + level).sqrt()
        found = ranks.agreed(torch.stack([residuals * deviations, ordinary, level])).cpu().numpy()
        return found[0], found[1], found[2]

    @property
    def trained_rows(self) -> int:
        """How many its candidate's value is of."""
        return self._blocks[:2][-1].stop

    @property
    def is_trained(self) -> bool:
        return math.isfinite(self.candidate.value)
