"""The search for a kernel's start, shared lengthscales and compressed inputs, on a sample of rows.

It needs only a way to optimise, and so serves every likelihood.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from occamgp.inference.candidate import Candidate
from occamgp.inference.ties import Ties
from occamgp.model.dataset import Dataset
from occamgp.model.scales import Scales
from occamgp.parameters import Vector
from occamgp.runtime.run import Run
from occamgp.selection.compression import CompressionSearch
from occamgp.selection.starts import Starts
from occamgp.selection.wide import is_wide, rank_waves, selection_threshold, shared_labels

STAGE, GAIN = "trying starts", 0.1
_SHORTER = (0.2, 0.02)  # further starts, the second only for few inputs
_EVALUATIONS, _GLANCE = 40, 10

# Optimises a candidate on the sample, for at most so many evaluations.
Optimiser = Callable[[Candidate, int], object]


class SubsetSearch:
    """`rows` is how many the hyperparameters will be trained on.

    `on_leader` is told of each candidate that is the best so far. What an input's own
    lengthscale or compression must gain is multiplied by `caution`.
    """

    def __init__(
        self,
        sample: Dataset,
        scales: Scales,
        rows: int,
        optimise: Optimiser,
        run: Run,
        on_leader: Callable[[Candidate], None],
        *,
        caution: float = 1.0,
    ) -> None:
        self._caution, self._policy = caution, run.policy
        self._sample, self._scales, self._rows = sample, scales, rows
        self._maximise, self._budget, self._on_leader = optimise, run.budget, on_leader
        self._inputs = int(np.sum(~scales.constant))

    def _optimise(self, candidate: Candidate, most: int = _EVALUATIONS) -> Candidate:
        self._maximise(candidate, most)
        return candidate

    def _lead(self, *candidates: Candidate) -> Candidate:
        best = max(candidates, key=lambda candidate: candidate.value)
        self._on_leader(best)
        return best

    def _allowance(self, work: float) -> Callable[[], bool]:
        last = self._budget.spent + work
        return lambda: self._budget.spent < last and self._budget.allows(0.0)

    def search(self, starts: Starts, *, adapt: bool) -> Candidate:
        """With `adapt` the kernel is stationary, and its inputs may be tied or compressed."""
        self._starts = starts
        shorter = _SHORTER[: 1 + (self._inputs <= 2)] if starts.is_length.any() else ()
        found = [starts.first.moved_to(starts.first.point), *starts.other_periods()]
        usual = len(found)
        found += [starts.stretched(math.log(factor), 0.0) for factor in shorter]
        ties = adapt and self._inputs > 1
        if ties:
            found = [
                *(self._tied(each, starts.usual, []) for each in found),
                *self._in_common_units(),
            ]
        self._on_leader(found[0])
        best = self._lead(*map(self._optimise, found[:usual]))
        # Another start that is worth having shows it soon.
        for other in found[usual:]:
            if self._optimise(other, _GLANCE).value > best.value:
                best = self._lead(self._optimise(other))
        if not math.isfinite(best.value) or not adapt:
            return best
        in_common_units = ties and best.ties is not None and best.ties.offset is not starts.usual
        best = self._untie(best) if ties else best
        return best if in_common_units else self._compress(best)

    def _tied(self, candidate: Candidate, offset: Vector, own: list[int]) -> Candidate:
        ties = Ties(shared_labels(self._starts, own), offset)
        return replace(candidate.moved_to(candidate.point), ties=ties)

    def _in_common_units(self) -> list[Candidate]:
        """One and the same lengthscale for all inputs, as suits pixels or a spectrum."""
        starts, scales, lengths = self._starts, self._scales, self._starts.is_length
        alike = np.ptp(starts.usual[lengths]) < 0.2
        if alike or self._inputs < 5 or scales.categorical.any():
            return []
        point, (low, high) = starts.usual.copy(), map(np.copy, starts.first.bounds)
        point[lengths] = math.log(np.linalg.norm(scales.widest[~scales.constant]))
        low[lengths], high[lengths] = low[lengths].min(), high[lengths].max()
        return [self._tied(replace(starts.first, point=point, bounds=(low, high)), point, [])]

    def _untie(self, tied: Candidate) -> Candidate:
        """Free all the lengthscales if that gains a nat each, and else those that pay singly."""
        plenty = self._rows >= self._policy.plenty_per_input * self._inputs
        plenty &= self._inputs <= self._policy.most_free_inputs
        if plenty or not is_wide(self._sample, self._scales, self._policy):
            free = self._optimise(replace(tied.moved_to(tied.point), ties=None))
            if math.isfinite(free.value) and (
                plenty or free.value > tied.value + self._caution * self._inputs
            ):
                return self._lead(free)
        return self._select(tied)

    def _relations(self) -> Vector:
        """(D,) how strongly each input alone goes with the targets, along any curve."""
        targets = self._sample.targets.cpu().numpy()
        if self._sample.classes:
            signals = (targets[:, None] == np.unique(targets)).astype(np.float32)
        else:
            signals = rankdata(targets).astype(np.float32)[:, None]
        squares = np.array([(signals.T @ wave) ** 2 for wave in rank_waves(self._sample)])
        return np.asarray(squares.sum(axis=(0, 1)))

    def _freed(self, best: Candidate, own: list[int], values: dict[int, float]) -> Candidate:
        """With the lengthscales at some more places in the point set free, from these values."""
        assert best.ties is not None
        point = best.point.copy()
        point[list(values)] = list(values.values())
        columns = self._starts.columns[[*own, *values]].tolist()
        return self._optimise(self._tied(best.moved_to(point), best.ties.offset, columns), _GLANCE)

    def _select(self, best: Candidate) -> Candidate:
        """Free the inputs that pay. The gradient proposes some, and their `_relations` others."""
        starts, own = self._starts, list[int]()
        proceed = self._allowance(self._policy.subset_selection_work)
        threshold = self._caution * selection_threshold(self._scales, self._policy)
        relations = self._relations()[starts.columns]
        spreads = np.log(2 * self._scales.inputs[starts.columns])
        while proceed() and len(own) < self._inputs - 1:
            assert best.gradient is not None
            open_ = np.setdiff1d(np.flatnonzero(starts.is_length), own)
            ranked = open_[np.argsort(best.gradient[open_])].tolist()
            values = {place: best.point[place] - math.log(self._inputs) / 4 for place in ranked[:2]}
            values |= {ranked[-1]: best.point[ranked[-1]] + 1.5}
            related = open_[np.argsort(-relations[open_])[:2]].tolist()
            values |= {place: spreads[place] for place in related if place not in ranked[:2]}
            trials = {(p,): self._freed(best, own, {p: value}) for p, value in values.items()}
            paying = {
                p: c.point[p] for (p,), c in trials.items() if c.value > best.value + threshold
            }
            if not paying:
                break
            options: dict[tuple[int, ...], Candidate] = dict(trials.items())
            if len(paying) > 1:
                options[tuple(paying)] = self._freed(best, own, paying)
            places = max(options, key=lambda each: options[each].value - threshold * len(each))
            best, own = self._lead(self._optimise(options[places])), [*own, *places]
        return replace(best, ties=None) if len(own) >= self._inputs - 1 else best

    def _compress(self, best: Candidate) -> Candidate:
        def optimise(candidate: Candidate) -> Candidate:
            candidate.curvature = best.curvature
            return self._optimise(candidate, _EVALUATIONS // 2)

        starts = self._starts
        compression = CompressionSearch(
            self._sample, self._scales, optimise, self._caution * self._policy.compression_margin
        )
        relevant_first = np.argsort((best.point - starts.usual)[starts.is_length])
        columns = starts.columns[starts.is_length][relevant_first].tolist()
        found = compression.all_or_none(best)
        if best.ties is None:
            found = compression.one_by_one(
                found, columns, self._allowance(self._policy.subset_compression_work)
            )
        return self._lead(best, found)
