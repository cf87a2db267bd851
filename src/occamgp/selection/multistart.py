"""Many starts for the hyperparameters, each optimised briefly on Vecchia's likelihood.

That is of a sample of the rows. Each sampled row keeps its neighbours among all the rows, so the
sample sees the same short-range structure as the whole table.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from occamgp.algebra import exact, vecchia
from occamgp.errors import NumericalError
from occamgp.inference import costs
from occamgp.inference.candidate import Candidate
from occamgp.model.dataset import Dataset
from occamgp.model.scales import Scales
from occamgp.runtime.run import Run
from occamgp.selection.compression import CompressionSearch
from occamgp.selection.starts import Starts
from occamgp.selection.sums import from_each_term
from occamgp.selection.wide import WideSearch, needs_ties


def search(
    data: Dataset,
    scales: Scales,
    kernels: list[Starts],
    run: Run,
    on_leader: Callable[[Candidate], None],
    *,
    adapt: bool,
    race: bool = False,
) -> list[tuple[float, Candidate]]:
    """Candidates worth training, most promising first, with a generous guess at their evidence.

    With `adapt` the kernels are plain stationary ones, whose inputs may be compressed or tied.
    """
    if adapt and needs_ties(data, scales, kernels[0], run.policy):
        return WideSearch(data, scales, run, on_leader).search(kernels)
    return MultiStart(data, run, on_leader).search(kernels, scales if adapt else None, race=race)


def walk_kernels(kernels: list[Starts], value: Callable[[Starts], float], first: float) -> None:
    """Ask the `value` of the kernels after the first, whose own is given.

    They are rougher, smoother and smoothest. It goes the smoother way, and if that loses the other.
    """
    if len(kernels) > 1:
        _, rougher, smoother, smoothest = kernels
        value(smoothest if value(smoother) > first else rougher)


class MultiStart:
    """`on_leader` is told of each candidate that is the best so far."""

    def __init__(self, data: Dataset, run: Run, on_leader: Callable[[Candidate], None]) -> None:
        self._data, self._budget, self._on_leader = data, run.budget, on_leader
        self._policy, self._generator = run.policy, np.random.default_rng([run.seed, 2])
        self._best, self._last_screening = -math.inf, run.budget.spent + run.policy.screening_work
        self._racing = False

    def search(
        self, kernels: list[Starts], scales: Scales | None, *, race: bool = False
    ) -> list[tuple[float, Candidate]]:
        """The first kernel gets many starts, and its best optimum seeds the other kernels.

        With `scales`, it also chooses for them all which inputs to compress.
        """
        self._racing = race
        found = self._screen_widely(kernels[0]) if scales is None else self._shape(kernels, scales)
        if self._racing:
            return self._race(found, kernels)
        direct = self._optimise_exactly(kernels[0])
        for starts in kernels[1:]:
            screened = [starts.first, starts.near((direct + found)[0].point)]
            found += self._distinct([self._screen(candidate) for candidate in screened])[:1]
        self._best = math.inf if direct else -math.inf  # refined values are on another footing
        found = self._distinct(self._refined(found), margin=math.inf, known=direct)
        if len(direct + found) == 1:
            return [(math.inf, candidate) for candidate in direct + found]
        self._budget.report("comparing the starts")
        ranked = [(candidate.value, candidate) for candidate in direct]
        ranked += [(self._promise(candidate), candidate) for candidate in found]
        return sorted(ranked, key=lambda pair: -pair[0])

    def _refined(self, found: list[Candidate]) -> list[Candidate]:
        sample, count, rounds = self._policy.refining
        for candidate in sorted(found, key=lambda candidate: -candidate.log_posterior):
            self._optimise(
                candidate, "refining the starts", sample, count, 1 if self._racing else rounds
            )
        return found

    def _race(self, found: list[Candidate], kernels: list[Starts]) -> list[tuple[float, Candidate]]:
        """Training is dear, so a kernel gets one optimum, and only if its neighbour has led."""
        self._best = -math.inf  # refined values are on another footing
        leader = max(self._refined(found), key=lambda candidate: candidate.log_posterior)
        if len(kernels) == 1:
            return [(math.inf, self._settled(leader))]
        ranked = [(self._promise(leader), leader)]

        def promise(starts: Starts) -> float:
            best, self._best = self._best, math.inf  # and so a screened one never leads
            other = self._screen(starts.near(max(ranked, key=lambda pair: pair[0])[1].point))
            self._best = best
            ranked.append((self._promise(self._refined([other])[0]), other))
            return ranked[-1][0]

        walk_kernels(kernels, promise, ranked[0][0])
        ranked.sort(key=lambda pair: -pair[0])
        self._settled(ranked[0][1])
        return ranked

    def _settled(self, winner: Candidate) -> Candidate:
        """Neighbours favour the metric that found them, so they are found again while it moves."""
        self._racing = False
        sample, count, rounds = self._policy.refining
        for _ in range(2 * rounds):
            before = winner.point
            self._optimise(winner, "refining the starts", sample, count, 1)
            if _separation(winner, before) < 0.001 * len(self._data):
                break
        return winner

    def glance(self, starts: Starts) -> Candidate:
        """The better of the usual start and a wigglier one, each roughly optimised."""
        tried = [starts.stretched(0.0, 0.0), starts.stretched(math.log(0.05), math.log(0.1))]
        return max(map(self._screen, tried), key=lambda candidate: candidate.log_posterior)

    def _optimise_exactly(self, starts: Starts) -> list[Candidate]:
        """On small tables, also optimise the evidence itself: its optima are not all Vecchia's."""
        data = self._data
        if not self._policy.exact_search_up_to < len(data) <= self._policy.train_exactly_up_to:
            return []
        candidate = starts.first.moved_to(starts.first.point)
        cost, stage = 3 * costs.cholesky(candidate.model(data)), "optimising from the first start"
        candidate.optimise(data, exact.objective, self._budget, stage=stage, cost=cost, gain=0.05)
        if not math.isfinite(candidate.value):
            return []
        self._offer(candidate)
        return [candidate]

    def _shape(self, kernels: list[Starts], scales: Scales) -> list[Candidate]:
        """`_screen_widely` for the first kernel, compressing the inputs that gain by it."""
        data, budget, starts = self._data, self._budget, kernels[0]
        # Another metric means other neighbours, which alone moves each row's term by half a nat.
        sample = min(len(data), self._policy.screening[0])
        chance = 0.7 * math.sqrt(sample) if sample > self._policy.exact_search_up_to else 0.0
        compression = CompressionSearch(
            data,
            scales,
            self._screen,
            max(self._policy.compression_margin, chance) * len(data) / sample,
        )
        starts.first = compression.all_or_none(starts.first)
        found = self._screen_widely(starts, screened_first=True)
        relevant_first = starts.columns[starts.is_length][
            np.argsort((found[0].point - starts.usual)[starts.is_length])
        ]
        last_work = budget.spent + self._policy.compression_work
        best = compression.one_by_one(
            found[0], relevant_first.tolist(), lambda: budget.spent < last_work
        )
        for each in kernels:
            each.first = each.first.moved_to(each.usual).compressing(best.compressed)
        return found if best is found[0] else [best]

    def _screen_widely(self, starts: Starts, *, screened_first: bool = False) -> list[Candidate]:
        first = starts.first
        screened = [first if screened_first else self._screen(first.moved_to(first.point))]
        screened += map(self._screen, starts.other_periods())
        screened += from_each_term(starts, self._screen)
        for tried, candidate in enumerate(
            starts.alternatives(self._generator, self._policy.most_starts)
        ):
            if tried >= self._policy.fewest_starts and self._budget.spent > self._last_screening:
                break
            screened.append(self._screen(candidate))
        best = max(screened, key=lambda candidate: candidate.log_posterior)
        # A kernel can mimic noise, and then the other starts all miss the mode that calls it so.
        quiet, data = starts.mostly_noise(), self._data
        if (
            best.value
            < 0.1 * len(data) - data.rows * (quiet.point[-1] + math.log(2 * math.pi) + 1) / 2
        ):
            screened.append(self._screen(quiet.compressing(best.compressed)))
        revived = starts.near(best.point)
        if np.abs(revived.point - best.point).max() > 1:
            screened.append(self._screen(revived))
        return self._distinct(screened)[:3]

    def _screen(self, candidate: Candidate) -> Candidate:
        self._optimise(candidate, "trying starts", *self._policy.screening)
        return candidate

    def _optimise(
        self, candidate: Candidate, stage: str, sample: int, count: int, rounds: int
    ) -> None:
        data, budget = self._data, self._budget
        if self._best == -math.inf:  # its every step is then the best so far
            self._on_leader(candidate)
        sample = min(sample, len(data))
        gain = max(0.05, 0.3 * len(data) / sample, 1e-4 * len(data))
        optimise = partial(candidate.optimise, data, budget=budget, stage=stage, gain=gain)
        if len(data) <= self._policy.exact_search_up_to:
            optimise(exact.objective, cost=3 * costs.cholesky(candidate.model(data)), gain=1e-3)
            rounds = 0
        for turn in range(rounds):
            model, before = candidate.model(data), candidate.point
            cost = costs.conditionals(model, sample, count)
            if not budget.take(costs.product(model) * sample / len(data)):
                break
            index = vecchia.find_neighbours(model.tiles, model.points, count, sample)
            # Early neighbours come from a poor metric; do not follow them far.
            most = 12 if turn == 0 and rounds > 2 else 20 if self._racing else 60
            # Other neighbours alone would move a sample's value by tens of nats. But a far start
            # may have to cross a plateau.
            coarse = self._racing and (turn > 0 or rounds == 1)
            likelihood = partial(vecchia.likelihood, index=index)
            optimum = optimise(likelihood, cost=cost, most=most, gain=gain * (8 if coarse else 1))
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
        apart = 2 + size * (0.1 if self._racing else 0.01)  # a race leaves its optima rough
        kept: list[Candidate] = []
        for candidate in sorted(found, key=lambda candidate: -candidate.log_posterior):
            if kept and not candidate.log_posterior > kept[0].log_posterior - margin:
                break
            if not any(_same_optimum(other, candidate, apart) for other in [*known, *kept]):
                kept.append(candidate)
        return kept

    def _promise(self, candidate: Candidate) -> float:
        """A generous guess at the evidence that training the candidate would reach; no bound.

        The more a better approximation changes the search's value, the more is still to be had.
        """
        budget, model, size = self._budget, candidate.model(self._data), len(self._data)
        try:
            if size <= self._policy.infer_exactly_up_to:
                if not budget.take(costs.cholesky(model)):
                    return candidate.value
                better = exact.evidence(model)[0].estimate
                return better + 1 + 0.002 * size + 0.25 * abs(better - candidate.value)
            # Its value is of the same rows, with half as many neighbours.
            sample, count = min(size, self._policy.refining[0]), 2 * self._policy.refining[1] + 1
            cost = costs.search(model, sample, count) + costs.conditionals(model, sample, count)
            if not (math.isfinite(candidate.value) and budget.take(cost)):
                return candidate.value
            index = vecchia.find_neighbours(model.tiles, model.points, count, sample)
            better = vecchia.likelihood(model, index, gradient=False).value
        except NumericalError:
            return -math.inf
        return better + 0.003 * size + 2 * max(better - candidate.value, 0.0)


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


def _same_optimum(a: Candidate, b: Candidate, apart: float) -> bool:
    if type(a.template.kernel) is not type(b.template.kernel):
        return False
    return min(_separation(a, b.point), _separation(b, a.point)) < apart
