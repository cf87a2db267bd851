"""The cheap search for promising kernels and hyperparameters, before any bound is trained.

It climbs Vecchia's likelihood of a sample of the rows. Each sampled row keeps its neighbours among
all the rows, so the sample sees the same short-range structure as the whole table.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from occamgp.auto import costs
from occamgp.auto.budget import Budget
from occamgp.auto.candidate import Candidate
from occamgp.auto.inference import CONCLUDE_EXACTLY, TRAIN_EXACTLY
from occamgp.auto.methods import Settings
from occamgp.auto.problem import Scales
from occamgp.auto.starts import Starts
from occamgp.auto.tails import MARGIN, Tails
from occamgp.auto.wide import WideSearch, is_wide
from occamgp.errors import NumericalError
from occamgp.gp import exact, neighbours
from occamgp.gp.data import Data

_EXACT_UP_TO = 200  # rows; a Cholesky factorisation is then as cheap as the neighbours' blocks
# (rows sampled, neighbours, most rounds) for scouting each start and for refining the best.
_SCOUT, _REFINE = (2000, 15, 3), (8000, 31, 2)
_ALWAYS_TRIED, _MOST_STARTS = 2, 8
_SCOUTING_WORK = 1.1e10  # no further starts beyond this
_TAILS_WORK = 3e10  # nor further inputs tried for compression


def search(
    data: Data,
    scales: Scales,
    kernels: list[Starts],
    settings: Settings,
    on_leader: Callable[[Candidate], None],
    *,
    adapt: bool,
) -> list[tuple[float, Candidate]]:
    """Candidates worth training, most promising first, with a generous guess at their evidence.

    With `adapt` the kernels are plain stationary ones, whose inputs may be compressed or tied.
    """
    if adapt and is_wide(data, scales):
        return WideSearch(data, scales, settings.budget, on_leader).search(kernels)
    pilot = Pilot(data, settings.budget, settings.seed, on_leader)
    return pilot.search(kernels, scales if adapt else None)


class Pilot:
    """`on_leader` is told of each candidate that is the best so far."""

    def __init__(
        self, data: Data, budget: Budget, seed: int, on_leader: Callable[[Candidate], None]
    ) -> None:
        self._data, self._budget, self._on_leader = data, budget, on_leader
        self._generator = np.random.default_rng([seed, 2])
        self._best, self._last_scouting = -math.inf, budget.spent + _SCOUTING_WORK

    def search(self, kernels: list[Starts], scales: Scales | None) -> list[tuple[float, Candidate]]:
        """The first kernel gets many starts, and its best optimum seeds the other kernels.

        With `scales`, it also chooses for them all which inputs to compress.
        """
        found = self._scout_widely(kernels[0]) if scales is None else self._shape(kernels, scales)
        direct = self._climb_exactly(kernels[0])
        for starts in kernels[1:]:
            scouted = [starts.first, starts.near((direct + found)[0].point)]
            found += self._distinct([self._scout(candidate) for candidate in scouted])[:1]
        self._best = math.inf if direct else -math.inf  # refined values are on another footing
        for candidate in sorted(found, key=lambda candidate: -candidate.value):
            self._climb(candidate, "refining the starts", *_REFINE)
        found = self._distinct(found, margin=math.inf, known=direct)
        if len(self._data) > CONCLUDE_EXACTLY:  # training is dear: one optimum for each kernel
            found = list({type(c.kernel): c for c in reversed(found)}.values())
        if len(direct + found) == 1:
            return [(math.inf, candidate) for candidate in direct + found]
        self._budget.report("comparing the starts")
        ranked = [(candidate.value, candidate) for candidate in direct]
        ranked += [(self._promise(candidate), candidate) for candidate in found]
        return sorted(ranked, key=lambda pair: -pair[0])

    def _climb_exactly(self, starts: Starts) -> list[Candidate]:
        """On small tables, also climb the evidence itself: its optima are not all Vecchia's."""
        data = self._data
        if not _EXACT_UP_TO < len(data) <= TRAIN_EXACTLY:
            return []
        candidate = starts.first.moved_to(starts.first.point)
        cost, stage = 3 * costs.cholesky(candidate.model(data)), "climbing from the first start"
        candidate.climb(data, exact.objective, self._budget, stage=stage, cost=cost, gain=0.05)
        if not math.isfinite(candidate.value):
            return []
        self._offer(candidate)
        return [candidate]

    def _shape(self, kernels: list[Starts], scales: Scales) -> list[Candidate]:
        """`_scout_widely` for the first kernel, compressing the inputs that gain by it."""
        data, budget, starts = self._data, self._budget, kernels[0]
        # Another metric means other neighbours, which alone moves each row's term by half a nat.
        sample = min(len(data), _SCOUT[0])
        chance = 0.7 * math.sqrt(sample) if sample > _EXACT_UP_TO else 0.0
        tails = Tails(data, scales, self._scout, max(MARGIN, chance) * len(data) / sample)
        starts.first = tails.all_or_none(starts.first)
        found = self._scout_widely(starts, scouted_first=True)
        relevant_first = starts.columns[starts.is_length][
            np.argsort((found[0].point - starts.usual)[starts.is_length])
        ]
        last_work = budget.spent + _TAILS_WORK
        best = tails.one_by_one(found[0], relevant_first.tolist(), lambda: budget.spent < last_work)
        for each in kernels:
            each.first = each.first.moved_to(each.usual).compressing(best.compressed)
        return found if best is found[0] else [best]

    def _scout_widely(self, starts: Starts, *, scouted_first: bool = False) -> list[Candidate]:
        first = starts.first
        scouted = [first if scouted_first else self._scout(first.moved_to(first.point))]
        scouted += map(self._scout, starts.other_periods())
        for tried, candidate in enumerate(starts.alternatives(self._generator, _MOST_STARTS)):
            if tried >= _ALWAYS_TRIED and self._budget.spent > self._last_scouting:
                break
            scouted.append(self._scout(candidate))
        best = max(scouted, key=lambda candidate: candidate.value)
        revived = starts.near(best.point)
        if np.abs(revived.point - best.point).max() > 1:
            scouted.append(self._scout(revived))
        return self._distinct(scouted)[:3]

    def _scout(self, candidate: Candidate) -> Candidate:
        self._climb(candidate, "trying starts", *_SCOUT)
        return candidate

    def _climb(
        self, candidate: Candidate, stage: str, sample: int, count: int, rounds: int
    ) -> None:
        data, budget = self._data, self._budget
        if self._best == -math.inf:  # its every step is then the best so far
            self._on_leader(candidate)
        sample = min(sample, len(data))
        gain = max(0.05, 0.3 * len(data) / sample, 1e-4 * len(data))
        climb = partial(candidate.climb, data, budget=budget, stage=stage, gain=gain)
        if len(data) <= _EXACT_UP_TO:
            climb(exact.objective, cost=3 * costs.cholesky(candidate.model(data)), gain=1e-3)
            rounds = 0
        for turn in range(rounds):
            model, before = candidate.model(data), candidate.point
            cost = costs.conditionals(model, sample, count)
            if not budget.take(costs.product(model) * sample / len(data)):
                break
            index = neighbours.find_neighbours(model.tiles, model.points, count, sample)
            # Early neighbours come from a poor metric; do not follow them far.
            most = 12 if turn == 0 and rounds > 2 else 60
            optimum = climb(partial(neighbours.likelihood, index=index), cost=cost, most=most)
            if optimum is None or not math.isfinite(optimum.value):
                break
            if optimum.converged and _separation(candidate, before) < 0.02 * len(data):
                break
        self._offer(candidate)

    def _offer(self, candidate: Candidate) -> None:
        if candidate.value > self._best:
            self._best = candidate.value
            self._on_leader(candidate)

    def _distinct(
        self, found: list[Candidate], margin: float | None = None, known: Sequence[Candidate] = ()
    ) -> list[Candidate]:
        """Best first, without those far behind and without repeats of one optimum."""
        size = len(self._data)
        margin = 5 + 0.02 * size if margin is None else margin
        kept: list[Candidate] = []
        for candidate in sorted(found, key=lambda candidate: -candidate.value):
            if kept and not candidate.value > kept[0].value - margin:
                break
            if not any(_same_optimum(other, candidate, size) for other in [*known, *kept]):
                kept.append(candidate)
        return kept

    def _promise(self, candidate: Candidate) -> float:
        """A generous guess at the evidence that training the candidate would reach; no bound.

        The more a better approximation changes the pilot's value, the more is still to be had.
        """
        budget, model, size = self._budget, candidate.model(self._data), len(self._data)
        try:
            if size <= CONCLUDE_EXACTLY:
                if not budget.take(costs.cholesky(model)):
                    return candidate.value
                better = exact.evidence(model)[0].estimate
                return better + 1 + 0.002 * size + 0.25 * abs(better - candidate.value)
            if not budget.take(2 * costs.product(model) + costs.conditionals(model, size, 80)):
                return candidate.value
            rough, better = (
                neighbours.likelihood(
                    model,
                    neighbours.find_neighbours(model.tiles, model.points, count),
                    gradient=False,
                ).value
                for count in (31, 63)
            )
        except NumericalError:
            return -math.inf
        return better + 0.003 * size + 2 * max(better - rough, 0.0)


def _separation(candidate: Candidate, point: np.ndarray) -> float:
    """Roughly the nats that the candidate would lose by moving to `point`."""
    if candidate.curvature is None:
        return math.inf
    ties = candidate.ties
    step = (
        point - candidate.point
        if ties is None
        else ties.reduce(point) - ties.reduce(candidate.point)
    )
    return float(0.5 * step @ candidate.curvature @ step)


def _same_optimum(a: Candidate, b: Candidate, size: int) -> bool:
    if type(a.kernel) is not type(b.kernel):
        return False
    return min(_separation(a, b.point), _separation(b, a.point)) < 2 + 0.01 * size
