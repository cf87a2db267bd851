"""The search for a field's structure among many rows: several scales, a skew and a trend.

Short distances dominate the evidence, so one lengthscale follows them, and fills any gap with the
mean. All the kernels here are given the same rows and the same neighbours, from coarse to fine.
Their values then differ only by the kernels, and show the long range too.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from occamgp.algebra import vecchia
from occamgp.inference import costs, sizes
from occamgp.inference.candidate import Candidate
from occamgp.runtime.run import Run
from occamgp.selection.starts import Starts
from occamgp.selection.structure import STAGE, Structure, StructureSearch
from occamgp.selection.tasks import Task


class FieldSearch(StructureSearch):
    def __init__(self, task: Task, run: Run) -> None:
        super().__init__(task, run)
        self._exactly = False
        self._sample = min(len(task.data), run.policy.field_sample)
        self._chance = run.policy.field_margin * len(task.data) / self._sample

    def beside(self, others: list[Structure], starts: Starts, plain: Candidate) -> list[Structure]:
        """The best of its own, and of the `others` that the search for seasons has found."""
        seasonal = bool(others and self._seasons(others[0].candidate.gp.kernel))
        long = len(self._data) > self._policy.long_table
        if not self._is_field or len(self._data) <= self._policy.exact_search_up_to:
            return others
        if seasonal and not (long and len(self._varying) > 1):
            return others
        found = self.search(starts, plain)
        if not (long and others):
            return sorted([*found, *others], key=lambda each: each.penalty - each.gain)
        # Those were found on a subset. A season rules out quick products, so it must repay that.
        if self._sees_by(rival := others[0].candidate):
            self._optimise(rival, self._glance)
        margin = self._policy.least_ranked_gain * len(self._data)
        return others if rival.value > self._best.candidate.value + margin else found

    def _sees_by(self, candidate: Candidate) -> bool:
        """Take the neighbours in its metric, if there is time."""
        model, count = candidate.model(self._data), self._policy.field_neighbours
        if allowed := self._budget.take(costs.search(model, self._sample, count)):
            strata = sizes.strata(model, self._policy)
            self._likelihood = vecchia.coarse_to_fine(model, count, self._sample, strata)
        return allowed

    def search(self, starts: Starts, plain: Candidate) -> list[Structure]:
        self._best = self._plain = Structure(starts, plain.moved_to(plain.point))
        if not (plain.model(self._data).tiles.scores_per_row and self._sees_by(plain)):
            return []
        self._budget.report(STAGE)
        self._optimise(self._plain.candidate, 30)
        if not math.isfinite(self._plain.worth):
            return []
        self._plain_price = self._price(self._plain.candidate)
        self._add_skew()
        self._add_longer_scale()
        with self._for_detail():
            self._add_direction()
        self._add_longer_scale()
        if self._scales_among(self._terms()):
            with self._for_detail():
                self._add_second_scale()
        if len(self._terms()) > 1:
            self._simplify()
            self._change_smoothness()
            self._add_longer_scale()
        self._add_trend()
        return [self._best] if self._found else []

    @contextmanager
    def _for_detail(self) -> Iterator[None]:
        """A term for the long range gains only by a few rows. A short one must gain by them all."""
        usual = self._chance
        self._chance = max(usual, self._policy.least_detail_gain * len(self._data))
        yield
        self._chance = usual

    def _add_direction(self) -> None:
        """Detail that runs one way may lie over detail that runs another, or none."""
        terms = self._terms()
        if (plain := self._scales_among(terms)) and (shortest := plain[0]).geometry.plane:
            shortest.log_variance.detach().sub_(math.log(2))
            other = shortest.as_kind(type(shortest))
            shortest.log_skew.detach().sub_(0.5)
            other.log_skew.detach().add_(0.5)
            self._try([*terms, other])

    def _allowed_work(self) -> float:
        return self._policy.field_work

    def _optimise(self, candidate: Candidate, most: int) -> bool:
        model, gain = candidate.model(self._data), 0.1 * self._chance
        cost = costs.conditionals(model, self._sample, self._policy.field_neighbours)
        found = candidate.optimise(
            self._data, self._likelihood, self._budget, stage=STAGE, cost=cost, gain=gain, most=most
        )
        return found is None or found.converged
