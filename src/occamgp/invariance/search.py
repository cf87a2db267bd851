"""The search for the symmetry, the ranges and the base kernel, on growing subsets.

A gradient alone stalls short of a wide range, so each range is also scanned. Past the range that
the data cover, the evidence is often nearly flat, so the ranges end as narrow as it allows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.invariance import costs
from occamgp.invariance.embedding import COMPONENTS, SAMPLE, Embedding, embedding_for
from occamgp.invariance.orbits import Orbits, fixed_noise
from occamgp.invariance.subset import OrbitParameters, Score, Subset
from occamgp.numerics.optimise import Evaluation, maximise
from occamgp.parameters import Vector
from occamgp.runtime.budget import Budget
from occamgp.transforms.base import Chain, Range
from occamgp.transforms.groups import NO_SYMMETRY, Group

_MOST_ROWS, _FEWEST_ROWS = 1000, 100
_POINTS, _FIRST_SHARE = 16000, 0.3  # of all orbits together; the share of the rows to begin with
_DRAWS = 16
# In a range's steps. At 0 its gradient is 0 too, so the search keeps just above that.
_START, _FLOOR = 0.6, 0.05
_NARROWING = 0.8  # the factor of one
_LENGTHSCALES, _LENGTHSCALE_LIMITS = (0.25, 0.5, 1.0, 2.0), (0.01, 300.0)
_RATIO, _MOST_RATIO = 0.02, 1000.0
_CURVATURES = (
    2.5,
    0.05,
    0.15,
)  # typical of a `OrbitParameters`'s three parts, for each target value
_Fitted = tuple[OrbitParameters, Score | None]  # no score where the budget allowed none


@dataclass(frozen=True, kw_only=True, eq=False)
class Found:
    """A setting, and on the `subset` its evidence, the plain GP's, and each candidate group's.

    `variance` is the kernel's, and `explains` says that the GP clearly beats pure noise.
    """

    subset: Subset
    setting: OrbitParameters
    variance: float
    explains: bool
    evidence: float
    plain_evidence: float
    symmetries: dict[str, float]

    @property
    def gain(self) -> float:
        return self.evidence - self.plain_evidence


def is_searched(each: Range) -> bool:
    return not (each.fixed or each.least)


def start_of(each: Range) -> float:
    if each.given is not None:
        return each.given
    return each.least + each.step if each.least else _START * each.step * (not each.fixed)


def limits_of(ranges: list[Range]) -> tuple[Vector, Vector]:
    low = [start_of(each) if each.fixed else each.least or _FLOOR * each.step for each in ranges]
    return np.array(low), np.array([start_of(r) if r.fixed else r.limit for r in ranges])


def _active_in(chain: Chain, ranges: Vector) -> list[bool]:
    """Which ranges are in use or may come into use."""
    return [value > 0 or not each.fixed for each, value in zip(chain.ranges, ranges, strict=True)]


class RangeSearch:
    """`images` and `targets` (N, R) are in random order. `found` serves at any moment."""

    def __init__(
        self,
        images: Tensor,
        targets: Tensor,
        chain: Chain,
        groups: list[Group],
        *,
        columns: bool,
        least_ratio: float,
        scanned: Sequence[float],
    ) -> None:
        self._scanned = scanned
        self._images, self._targets, self._chain, self._groups = images, targets, chain, groups
        self._least_ratio, self._symmetries = least_ratio, dict[str, float]()
        self._embedding, self._columns = embedding_for(images, columns=columns), columns
        own = columns and images[0].numel() <= COMPONENTS
        lengthscales = np.zeros(images[0].numel() if own else 1)
        starts = np.array([start_of(each) for each in chain.ranges])
        self._plain = self._strict = OrbitParameters(lengthscales, np.log([_RATIO]), np.empty(0))
        self.group, self.setting = groups[0], self._plain._replace(ranges=starts)
        self._curvature: Vector | None = None
        self._narrowed: Score | None = None

    def _embedding_under(self, group: Group) -> Embedding:
        """Columns that change places must share their units."""
        if not self._columns or len(group) == 1:
            return self._embedding
        some = self._images[: SAMPLE // len(group)]
        moved = torch.cat([group.apply(some, member) for member in range(len(group))])
        return embedding_for(moved, columns=True)

    def subset(self, group: Group, *, plain: bool = False, share: float = 1.0) -> Subset:
        """`plain` leaves out the chain, but keeps the rows that would suit it."""
        draws = _DRAWS if len(group) <= 2 else _DRAWS // 2 if len(group) <= 8 else _DRAWS // 4
        noise = fixed_noise(self._chain, _active_in(self._chain, self.setting.ranges), draws)
        rows = min(_MOST_ROWS, _POINTS // (len(group) * len(noise))) * share
        orbits = Orbits(
            group=group,
            chain=self._chain,
            ranges=torch.from_numpy(self.setting.ranges),
            noise=noise,
            embedding=self._embedding_under(group),
        )
        head = slice(max(_FEWEST_ROWS, round(rows)))
        return Subset(orbits.strict() if plain else orbits, self._images[head], self._targets[head])

    def _score(self, subset: Subset, setting: OrbitParameters, budget: Budget) -> Score | None:
        if budget.take(costs.exact(subset.orbits, len(subset))):
            with suppress(NumericalError):
                return subset.score(setting)
        return None

    def _maximise(
        self, subset: Subset, start: OrbitParameters, budget: Budget, stage: str, most: int
    ) -> _Fitted:
        ranges, count = subset.orbits.chain.ranges, len(start.log_lengthscales)
        units = np.array([1.0] * (count + 1) + [each.step for each in ranges])
        low, high = (
            np.concatenate([np.log([lengthscale] * count + [ratio]), ends]) / units
            for lengthscale, ratio, ends in zip(
                _LENGTHSCALE_LIMITS,
                (self._least_ratio, _MOST_RATIO),
                limits_of(ranges),
                strict=True,
            )
        )
        values, cost = subset.targets.numel(), 3 * costs.exact(subset.orbits, len(subset))
        best: _Fitted = start, None

        def objective(point: Vector) -> Evaluation:
            nonlocal best
            parts = np.split(point * units, [count, count + 1])
            setting = OrbitParameters(parts[0], parts[1], np.clip(parts[2], *limits_of(ranges)))
            score, gradient = subset.differentiate(setting)
            if best[1] is None or score.value > best[1].value:
                best = setting, score
                self.setting = setting if ranges else self.setting
                budget.report(stage, score.value)
            return Evaluation(score.value, np.concatenate(gradient) * units * (high > low))

        if not budget.take(cost):
            return best
        curvature = np.diag(
            np.repeat(_CURVATURES / np.array([count, 1, 1]), [count, 1, len(ranges)])
        )
        learned = self._curvature if ranges else None
        found = maximise(
            objective,
            np.concatenate(start) / units,
            (low, high),
            gain=max(0.05, 3e-4 * values),
            most=most,
            curvature=values * (curvature if learned is None else learned),
            proceed=lambda: budget.take(cost),
        )
        if ranges and found.curvature is not None:
            self._curvature = found.curvature / values
        return best

    def _fit_kernel(self, subset: Subset, budget: Budget, stage: str) -> _Fitted:
        """With no ranges."""
        logarithms = self._plain.log_lengthscales
        starts = [
            self._plain._replace(log_lengthscales=np.full_like(logarithms, math.log(each)))
            for each in _LENGTHSCALES
        ]
        few = replace(subset, images=subset.images[:300], targets=subset.targets[:300])
        values = [getattr(self._score(few, each, budget), "value", -math.inf) for each in starts]
        start = starts[int(np.argmax(values))] if max(values) > -math.inf else self._plain
        return self._maximise(subset, start, budget, stage, 20 + 2 * len(logarithms))

    def _choose_group(self, budget: Budget) -> None:
        """Each has its own kernel, on the same rows. Ctrl-C keeps those that have been tried."""
        rows = min(_MOST_ROWS, max(_FEWEST_ROWS, _POINTS // max(map(len, self._groups))))
        fitted: list[tuple[Group, OrbitParameters, Score | None]] = []
        try:
            for group in self._groups:
                orbits = self.subset(group, plain=True).orbits
                subset = Subset(orbits, self._images[:rows], self._targets[:rows])
                stage = "fitting the kernel" if len(self._groups) == 1 else f"trying {group.name}"
                fitted.append((group, *self._fit_kernel(subset, budget, stage)))
        finally:
            if fitted:
                self._take_best(fitted)

    def _take_best(self, fitted: list[tuple[Group, OrbitParameters, Score | None]]) -> None:
        """The best group that clearly beats no symmetry, with its kernel."""
        fitted = sorted(fitted, key=lambda each: -each[2].value if each[2] else math.inf)
        if len(self._groups) > 1:
            self._symmetries = {group.name: score.value for group, _, score in fitted if score}
        plain = next((score for group, _, score in fitted if len(group) == 1), None)
        self.group, self._strict = next(
            (group, setting)
            for group, setting, score in fitted
            if plain is None or score is plain or (score and score.clearly_beats(plain))
        )
        self.setting = self._strict._replace(ranges=self.setting.ranges)
        if len(self.group) == 1:
            self._plain = self._strict

    def _wider(self, setting: OrbitParameters) -> Iterator[OrbitParameters]:
        for number, each in enumerate(self._chain.ranges):
            for value in (share * each.limit for share in self._scanned if is_searched(each)):
                if value > setting.ranges[number] + 0.5 * each.step:
                    yield setting.with_range(number, value)

    def start(self, budget: Budget) -> None:
        """Choose the group, and find the basin of the best ranges on a few rows."""
        self._choose_group(budget)
        subset = self.subset(self.group, share=_FIRST_SHARE)
        if len(subset.orbits.noise) == 1:
            return
        for _ in range(3):
            self.setting, score = self._maximise(
                subset, self.setting, budget, "learning ranges", 20
            )
            budget.report("scanning the ranges")
            tried = [
                (each, self._score(subset, each, budget)) for each in self._wider(self.setting)
            ]
            better = [(s, v.value) for s, v in tried if score and v and v.clearly_beats(score)]
            if not better:
                return
            self.setting = max(better, key=lambda each: each[1])[0]

    def _narrow(self, subset: Subset, best: Score, budget: Budget) -> Score | None:
        """Take from each range what the evidence does not clearly ask for. None if nothing."""
        score, ranges = None, self._chain.ranges
        for number in np.argsort(-self.setting.ranges / [each.step for each in ranges]):
            each, value = ranges[number], self.setting.ranges[number]
            while is_searched(each) and value > 0:
                value = _NARROWING * value if value > each.step else value / 2
                value = value if value > 0.2 * each.step else 0.0
                tried = self._score(
                    subset, narrower := self.setting.with_range(number, value), budget
                )
                if tried is None or best.clearly_beats(tried):
                    break
                self.setting, score = narrower, tried
        return score

    def adopt(self, ranges: Vector) -> None:
        """Those that the optimiser left at its floor are off."""
        floors = [2 * _FLOOR * each.step * is_searched(each) for each in self._chain.ranges]
        self.setting = self.setting._replace(ranges=np.where(ranges < floors, 0.0, ranges))

    def finish(self, budget: Budget) -> None:
        """Optimise on all the rows of the subset, and then narrow the ranges."""
        subset = self.subset(self.group)
        if len(subset.orbits.noise) == 1:
            return
        self.setting, best = self._maximise(subset, self.setting, budget, "refining the ranges", 12)
        self.adopt(self.setting.ranges)
        if best is None:
            return
        budget.report("narrowing the ranges")
        searched = np.array([is_searched(each) for each in self._chain.ranges])
        off = self._strict._replace(ranges=self.setting.ranges * ~searched)
        # With every range off the kernel wants other values, which narrowing would not find.
        if not any(each.fixed and each.given for each in self._chain.ranges):
            strict = replace(subset, orbits=subset.orbits.strict())
            score = self._score(strict, self._strict, budget)
            if score is not None and not best.clearly_beats(score):
                self.setting, self._narrowed = off, score
                return
        self._narrowed = self._narrow(subset, best, budget)

    def found(self, budget: Budget) -> Found:
        subset = self.subset(self.group)
        plain = replace(subset, orbits=self.subset(NO_SYMMETRY, plain=True).orbits)
        same = len(self.group) == 1 and not self.setting.ranges.any()
        if len(self.group) > 1:
            self._plain = self._fit_kernel(plain, budget, "fitting the plain GP")[0]
        score = self._narrowed or subset.score(self.setting)
        noise = plain.score(self._plain._replace(log_ratio=np.log([1e12])))
        return Found(
            subset=subset,
            setting=self.setting,
            variance=score.variance,
            explains=score.clearly_beats(noise),
            evidence=score.value,
            plain_evidence=(score if same else plain.score(self._plain)).value,
            symmetries=self._symmetries,
        )
