"""The search for wide tables, whose rows are too few to pay for a lengthscale per input.

Left free, hundreds of lengthscales fit the noise. Here all inputs share one, in units of their
own spreads, and an input gets its own only if that gains more evidence than the best of so
many useless inputs would by chance: about log D nats.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from occamgp.algebra import exact, leave_one_out
from occamgp.errors import NumericalError
from occamgp.inference import costs
from occamgp.inference.candidate import Candidate
from occamgp.inference.ties import Ties
from occamgp.model.dataset import Dataset
from occamgp.model.scales import Scales
from occamgp.parameters import OTHER, VARIANCE
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.selection.compression import CompressionSearch
from occamgp.selection.starts import Starts

_HARMONICS, _MOST_PAIRED = 4, 500
_TRIED_LENGTHS = (10.0, 3.0, 1.0, 0.3)  # in spreads
_SHARED_LENGTH, _SHARED_GAP_NOISE, _HELD = -1, -2, -3  # labels in `Ties`


def is_wide(data: Dataset, scales: Scales, policy: Policy) -> bool:
    inputs = int(np.sum(~scales.constant))
    needed = inputs * int(np.clip(inputs, *policy.wide_rows_per_input))
    return inputs >= policy.wide_from and len(data) < needed


def needs_ties(data: Dataset, scales: Scales, starts: Starts, policy: Policy) -> bool:
    """Up to some number of inputs, a prior that shrinks lengthscales together does as well."""
    shrunk = (
        starts.first.prior is not None and np.sum(~scales.constant) <= policy.most_shrunk_inputs
    )
    return is_wide(data, scales, policy) and not shrunk


def selection_threshold(scales: Scales, policy: Policy) -> float:
    """The nats that an input must gain to get its own lengthscale."""
    return max(policy.least_input_gain, math.log(max(1, int(np.sum(~scales.constant)))))


def tied_inputs(candidate: Candidate, starts: Starts) -> list[int]:
    if candidate.ties is None:
        return []
    return [int(column) for column in starts.columns[candidate.ties.labels == _SHARED_LENGTH]]


def shared_labels(starts: Starts, own: list[int]) -> NDArray[np.intp]:
    """For `Ties` in which the inputs not in `own` share a lengthscale, and a noise for gaps."""
    low, high = starts.first.bounds
    shares = (starts.columns >= 0) & ~np.isin(starts.columns, own)
    labels = np.arange(len(low))
    labels[shares & starts.is_length] = _SHARED_LENGTH
    labels[shares & (starts.roles == OTHER)] = _SHARED_GAP_NOISE
    labels[low == high] = _HELD
    return labels


def rank_waves(data: Dataset) -> list[NDArray[np.float32]]:
    """Ever faster standardised cosines (N, D) of each input's ranks, in which any curve shows."""
    inputs = data.inputs.cpu().numpy()
    angles = (np.pi * (rankdata(inputs, axis=0) - 0.5) / len(inputs)).astype(np.float32)
    waves = [np.cos(k * angles) for k in range(1, _HARMONICS + 1)]
    for wave in waves:
        wave -= wave.mean(axis=0)
        wave /= np.maximum(wave.std(axis=0), 1e-3)
    return waves


class WideSearch:
    """`on_leader` is told of each candidate that is the best so far."""

    def __init__(
        self, data: Dataset, scales: Scales, run: Run, on_leader: Callable[[Candidate], None]
    ) -> None:
        self._policy, self._budget = policy, budget = run.policy, run.budget
        self._data, self._scales = data.sample(policy.wide_sample), scales
        self._whole, self._on_leader = len(data) <= policy.wide_sample, on_leader
        self._last_work = budget.spent + policy.wide_work
        self._threshold = selection_threshold(scales, policy)
        self._waves = rank_waves(self._data)

    def search(self, kernels: list[Starts]) -> list[tuple[float, Candidate]]:
        """As `MultiStart.search`. The first kernel selects the inputs for all."""
        self._starts = starts = kernels[0]
        self._own: list[int] = []
        self._on_leader(self._tied(starts.first, []))
        compression = CompressionSearch(
            self._data, self._scales, self._optimise, self._policy.compression_margin
        )
        best = compression.all_or_none(self._tied(starts.first, []))
        smoother = best.moved_to(starts.stretched(1.5, -2.0).point)
        best = max(best, self._optimise(smoother), key=lambda candidate: candidate.value)
        if math.isfinite(best.value):
            best = compression.one_by_one(self._prune(self._grow(best)), self._own, self._proceed)
        self._on_leader(best)
        found = [best]
        for other in kernels[1:]:
            start = other.first.moved_to(best.point).compressing(best.compressed)
            found.append(self._optimise(replace(start, ties=best.ties), most=40))
        found.sort(key=lambda candidate: -candidate.value)
        if not self._whole:
            return [(math.inf, found[0])]
        return [(candidate.value + 0.5, candidate) for candidate in found]

    def _proceed(self) -> bool:
        return self._budget.spent < self._last_work and self._budget.allows(0.0)

    def _tied(self, candidate: Candidate, own: list[int]) -> Candidate:
        """A copy whose inputs are tied, except those in `own`."""
        ties = Ties(shared_labels(self._starts, own), self._starts.usual)
        return replace(candidate.moved_to(candidate.point), ties=ties)

    def _optimise(self, candidate: Candidate, most: int = 25) -> Candidate:
        cost = 3 * costs.cholesky(candidate.model(self._data))
        data, stage = self._data, "selecting inputs"
        candidate.optimise(
            data, exact.objective, self._budget, stage=stage, cost=cost, gain=0.1, most=most
        )
        return candidate

    def _value(self, candidate: Candidate) -> float:
        model = candidate.model(self._data)
        self._budget.spend(costs.cholesky(model))
        try:
            return exact.evidence(model)[0].estimate
        except NumericalError:
            return -math.inf

    def _promising(self, best: Candidate) -> list[list[int]]:
        """A few inputs, and one pair, that may deserve their own lengthscales.

        The gradient finds those with a nearly linear effect, or one that interacts with inputs
        already chosen. Curved effects and pure interactions show in the leave-one-out residuals.
        An input that a chosen one partly stands in for shows only in the targets themselves.
        """
        starts, model = self._starts, best.model(self._data)
        self._budget.spend(5 * costs.cholesky(model))
        open_ = starts.is_length & ~np.isin(starts.columns, self._own)
        if not open_.any():
            return []
        columns, slopes = starts.columns[open_], exact.objective(model).gradient[open_]
        residuals = leave_one_out.exactly(model).residuals.cpu().numpy().astype(np.float32)
        targets = model.targets.cpu().numpy()
        targets = (targets / max(np.abs(targets).max(), 1e-300)).astype(np.float32)
        curved, related, spreading = (
            np.sum([(values @ wave)[columns] ** 2 for wave in self._waves[:count]], axis=0)
            for values, count in (
                (residuals, _HARMONICS),
                (targets, _HARMONICS),
                (np.abs(residuals), 2),
            )
        )
        rankings = [(-slopes, 2), (curved, 1), (related, 2), (slopes, 1)]
        picked = np.concatenate([columns[np.argsort(-score)[:count]] for score, count in rankings])
        found = [[column] for column in dict.fromkeys(picked.tolist())]
        paired = columns[np.argsort(-spreading)[:_MOST_PAIRED]]
        ranks = self._waves[0][:, paired]
        products = np.triu(np.abs((ranks * residuals[:, None]).T @ ranks), 1)
        if products.any():
            found.append(paired[list(np.unravel_index(products.argmax(), products.shape))].tolist())
        return found

    def _freed(self, best: Candidate, columns: list[int]) -> Candidate:
        """The optimum with `columns` set free, from the best of several lengthscales for them."""
        starts, start = self._starts, self._tied(best, [*self._own, *columns])
        place = starts.is_length & np.isin(starts.columns, columns)
        # If the kernel has given up and calls everything noise, no lengthscale would matter.
        revived, others = best.point.copy(), starts.is_length & ~np.isin(starts.columns, self._own)
        revived[others] = np.maximum(revived, starts.usual + 1.5)[others]
        revived[starts.roles == VARIANCE] = starts.usual[starts.roles == VARIANCE]
        revived[-1] = max(revived[-1], starts.usual[-1] + math.log(3))
        spreads = np.log(self._scales.inputs[starts.columns])
        trials = [np.where(place, best.point + change, best.point) for change in (-0.7, 2.0)]
        for base, length in itertools.product((best.point, revived), _TRIED_LENGTHS):
            trials.append(np.where(place, spreads + math.log(length), base))
        return self._optimise(max(map(start.moved_to, trials), key=self._value), most=12)

    def _grow(self, present: Candidate) -> Candidate:
        """Free inputs while that pays, and a few more on trial.

        Several inputs of equal weight each explain too little to pay while the others are noise.
        """
        best, best_own, on_trial = present, self._own, 0
        last_trial = self._budget.spent + self._policy.trial_work

        def pays(candidate: Candidate, own: list[int]) -> bool:
            return candidate.value > best.value + self._threshold * (len(own) - len(best_own))

        while self._proceed() and len(self._own) < len(self._data) // 5:
            start, before = present, self._own
            tried = [(self._freed(start, c), c) for c in self._promising(start) if self._proceed()]
            tried.sort(key=lambda pair: self._threshold * len(pair[1]) - pair[0].value)
            for trial, columns in [pair for pair in tried if pays(pair[0], [*before, *pair[1]])]:
                if set(columns) & set(self._own) or not self._proceed():
                    continue
                trial = trial if present is start else self._freed(present, columns)
                if pays(trial, own := [*self._own, *columns]):
                    best = present = self._optimise(trial)
                    best_own, self._own, on_trial = own, own, 0
                    self._on_leader(best)
            if present is start:
                hopeless = (
                    not tried or tried[0][0].value < start.value + self._policy.least_trial_gain
                )
                if (
                    hopeless
                    or on_trial == self._policy.most_on_trial
                    or self._budget.spent > last_trial
                ):
                    break
                present, self._own, on_trial = tried[0][0], [*before, *tried[0][1]], on_trial + 1
        self._own = best_own
        return best

    def _prune(self, best: Candidate) -> Candidate:
        """Tie again the inputs that only stood in for others chosen after them."""
        starts = self._starts
        for column in self._own[:-1]:
            tied = starts.is_length & ~np.isin(starts.columns, self._own)
            if not self._proceed() or not tied.any():
                break
            kept = [other for other in self._own if other != column]
            shared = starts.usual + np.mean((best.point - starts.usual)[tied])
            place = starts.is_length & (starts.columns == column)
            trial = self._tied(best.moved_to(np.where(place, shared, best.point)), kept)
            if self._optimise(trial, most=8).value > best.value - self._threshold:
                best, self._own = trial, kept
        return best
