"""Train on batches, and grow the inducing points and the batch while the bound on all rows rises.

A batch stays as it is while it is optimised on, so the optimiser sees no noise.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.inference import memory, sizes
from occamgp.inference.batches import FEWEST_ROWS, Batch, batch_of
from occamgp.inference.candidate import Candidate
from occamgp.inference.elbo import Elbo, ElboState
from occamgp.numerics.optimise import Optimum
from occamgp.parameters import Vector
from occamgp.policy import Policy

_CHOICE = 8  # rows among which each point is chosen
_EVALUATIONS, _GLANCE = 60, 5  # of one optimisation


def first_count(rows: int, functions: int, policy: Policy) -> int:
    """All the rows, if they are hardly more than the usual first number of inducing points."""
    count = policy.first_inducing if functions == 1 else policy.first_inducing // 2
    return rows if rows <= 1.5 * count else count


class Schedule:
    """One candidate's training, which can be paused at a size and taken up again.

    `revived` gives a point like another, but with the inputs back that it had given up; or None if
    there are none. That is tried at each size.

    Attributes:
        count, rows: How many inducing points are wanted, and rows in a batch.
        best: The best outcome so far, to which the candidate is returned.
        left: The nats that more inducing points seem still to offer.
        cut_short: Whether the hyperparameters are short of their optimum.
    """

    def __init__(
        self,
        bound: Elbo,
        candidate: Candidate,
        *,
        revived: Callable[[Vector], Vector | None] | None = None,
        train: bool = True,
        count: int = 0,
        rows: int = 0,
    ) -> None:
        self.bound, self.candidate, self._train = bound, candidate, train
        self._revived, self._policy = revived, bound.policy
        self._size, self._budget = len(bound.data), bound.budget
        self.count, self.rows = (
            max(count, first_count(self._size, bound.functions, bound.policy)),
            rows,
        )
        self.best: ElboState | None = None
        self.left, self.cut_short = math.inf, False
        self._best_point, self._gains = candidate.point, sizes.DoublingGains()
        self._inducing: Tensor | None = None
        if not train:
            candidate.bounds = candidate.point, candidate.point

    def _batch_size(self, least: int) -> int:
        """All the rows, if a batch would save less than half the work."""
        rows = max(self.rows, least, FEWEST_ROWS)
        return rows if 2 * rows <= self._size else self._size

    def _select(self, candidate: Candidate) -> Tensor:
        rows = min(self.rows, max(FEWEST_ROWS, _CHOICE * self.count))
        found = self.bound.select(candidate, self.count, rows)
        too_alike = len(found) < self.count and rows < self.rows
        return self.bound.select(candidate, self.count, self.rows) if too_alike else found

    def _batch(self, inducing: Tensor) -> Batch:
        return batch_of(self.bound.data, self.rows, inducing)

    def _maximise(self, candidate: Candidate, inducing: Tensor, most: int) -> Optimum | None:
        stage = f"optimising with {len(inducing):,} inducing points on {self.rows:,} rows"
        batch, bound = self._batch(inducing), self.bound
        return bound.optimise(candidate, batch, stage=stage, gain=bound.gain, most=most)

    def _optimise(self, inducing: Tensor) -> float:
        """The nats gained on the batch."""
        if not (self._train or self.bound.optimises_q):
            return 0.0
        found = self._maximise(self.candidate, inducing, _EVALUATIONS)
        self.cut_short = found is None or not found.converged
        return 0.0 if found is None else found.value - found.start_value

    def _revive(self, inducing: Tensor) -> Tensor:
        """Bring back the inputs that fewer points could not use, if these can. Returns the points.

        Far out, a lengthscale has no gradient, and could never return by itself.
        """
        candidate, bound = self.candidate, self.bound
        if self._revived is None or candidate.ties is not None:
            return inducing
        if (point := self._revived(candidate.point)) is None:
            return inducing
        trial = replace(candidate, point=point)
        others = self._select(trial)
        trial.value = bound.value(trial, self._batch(others))
        if not trial.value > candidate.value - 2 * bound.allowed:
            return inducing
        present = bound.value(candidate, self._batch(inducing))
        if trial.value <= present:
            self._maximise(trial, others, _GLANCE)
        if not trial.value > present:
            return inducing
        candidate.point, candidate.curvature = trial.point, trial.curvature
        return others

    def _evaluate(self, inducing: Tensor) -> ElboState:
        self._budget.report("computing the bound on all rows")
        outcome = self.bound.evaluate(self.candidate, inducing)
        self._budget.record_bracket(outcome.value, outcome.value)
        self.cut_short |= not outcome.converged
        if self.best is None or outcome.value > self.best.value:
            self.best, self._best_point, self._inducing = outcome, self.candidate.point, inducing
        return outcome

    def _at_size(self, *, optimise: bool) -> None:
        bound, self.rows = self.bound, self._batch_size(self._policy.rows_per_point * self.count)
        for turn in range(self._policy.elbo_rounds):
            inducing = self._select(self.candidate)
            if optimise and not turn and self.best is not None:
                inducing = self._revive(inducing)
            # After a large gain the points no longer suit the hyperparameters.
            gained = self._optimise(inducing) if optimise else 0.0
            if not gained > 2 * bound.allowed or bound.optimises_q or len(inducing) == self._size:
                break
        before, outcome = self.best, self._evaluate(inducing)
        exhausted = len(inducing) < self.count or self.count >= self._size
        # Too small a batch can mislead the optimiser, or lack the rows that are still unexplained.
        misled = before is not None and outcome.value < before.value - 0.2 * bound.allowed
        lacking = exhausted and outcome.slack > 0.05 * bound.allowed
        if optimise and self.rows < self._size and (lacking or (misled and self._train)):
            rows = self._batch_size(self._policy.batch_growth * self.rows)
            if self._budget.allows(sum(bound.costs(self.candidate, len(inducing), rows))):
                self._return_to_best()
                self.rows = rows
                self._at_size(optimise=True)
                return
        self.left = min(self._gains.still_to_gain(outcome.value), 2 * outcome.slack)
        if exhausted and self.rows == self._size:
            self.left = 0.0

    def grow_points(self, most: float = math.inf, work: float = math.inf) -> None:
        """Double them, up to `most` and while optimising takes no more than `work`."""
        bound, most = (
            self.bound,
            min(most, int(self._policy.most_inducing / self.bound.functions**0.5)),
        )
        most = int(min(most, memory.most_inducing(bound.data, bound.copies)))
        try:
            if self.best is None:
                self._at_size(optimise=True)
            while self.count < most and not sizes.enough_inducing(
                self.count, self.left, bound.allowed, self._policy
            ):
                count = min(2 * self.count, most)
                count = self._size if self._size < min(1.5 * count, most) else count
                rows = self._batch_size(self._policy.rows_per_point * count)
                optimising, evaluating = bound.costs(self.candidate, count, rows)
                if optimising > work:
                    return
                optimise = self._budget.allows(optimising)
                if not optimise and (
                    bound.optimises_q or not self._budget.allows(2 * evaluating, final=True)
                ):
                    return
                self.count, self.cut_short = count, self._train
                self._at_size(optimise=optimise)
        except NumericalError:
            if self.best is None:
                raise
        finally:
            self._return_to_best()

    def grow_batch(self) -> None:
        assert self.best is not None and self._inducing is not None
        try:
            while self.rows < self._size and (self._train or self.bound.optimises_q):
                before, rows = (
                    self.best.value,
                    self._batch_size(self._policy.batch_growth * self.rows),
                )
                if not self._budget.allows(
                    sum(self.bound.costs(self.candidate, self.count, rows)) / 2
                ):
                    self.cut_short = True
                    return
                self.rows = rows
                self._optimise(self._inducing)
                # A batch's error falls as 1 / rows, so a third of this gain is still to come.
                if self._evaluate(self._inducing).value - before < 0.2 * self.bound.allowed:
                    return
        except NumericalError:
            self.cut_short = True
        finally:
            self._return_to_best()

    def _return_to_best(self) -> None:
        if self.best is not None:
            self.candidate.point, self.candidate.value = self._best_point, self.best.value

    def run(self) -> ElboState:
        self.grow_points()
        self.grow_batch()
        assert self.best is not None
        return self.best

    def best_so_far(self) -> ElboState:
        """The best outcome, evaluating the candidate as it stands if there is none."""
        if self.best is None:
            self.count, self.cut_short = min(self.count, self._policy.first_inducing), self._train
            self._at_size(optimise=False)
        assert self.best is not None
        return self.best
