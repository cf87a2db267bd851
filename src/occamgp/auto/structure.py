"""The search for a kernel's structure: seasons, a trend, sums and products.

It is greedy, as in Duvenaud et al. (2013), and starts from the best plain kernel. A change is kept
if it gains more evidence than its hyperparameters cost: half of log N nats each (Schwarz 1978).
"""

import copy
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from occamgp.auto import costs
from occamgp.auto.budget import Budget
from occamgp.auto.candidate import Candidate
from occamgp.auto.periods import MOST_OVERTONES, Line, Spectrum
from occamgp.auto.problem import Scales
from occamgp.auto.starts import Starts
from occamgp.errors import NumericalError
from occamgp.gp import exact, neighbours
from occamgp.gp.data import Data
from occamgp.kernels import (
    Kernel,
    Linear,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    SquaredExponential,
    Stationary,
)
from occamgp.kernels.base import Sum, parts_of, terms_of

STAGE = "searching for structure"
_FEWEST_ROWS, _EXACT_UP_TO = 20, 1200
_SAMPLE, _NEIGHBOURS = 2000, 31  # on larger tables
_MOST_SEASONS, _MOST_SCREENED = 3, 64
_SOME_SURPRISE, _CLEAR_SURPRISE, _VAST_SURPRISE = 3.0, 12.0, 400.0
_MOST_INPUTS = 12  # for terms that bring a hyperparameter for each
_MARGIN, _LEAST_PENALTY = 3.0, 0.5  # nats by which any structure must beat the plain kernel
_GLANCE = 8  # evaluations, after which a change that shows no promise is dropped
_WORK, _WORK_WITH_A_SEASON = 3e10, 1e12
_SMOOTHER = (Matern12, Matern32, Matern52, SquaredExponential)


@dataclass(frozen=True)
class Structure:
    """Its `gain` on the plain kernel and its `penalty` are in nats."""

    starts: Starts
    candidate: Candidate
    gain: float = 0.0
    penalty: float = 0.0

    @property
    def worth(self) -> float:
        return self.candidate.value - self.penalty


def _as_kind(kind: type[Stationary], model: Stationary, *, afresh: bool = False) -> Stationary:
    """A kernel that treats the columns as `model` does, and has its values unless `afresh`."""
    kernel = kind() if afresh else kind(lengthscale=model.lengthscale, variance=model.variance)
    kernel._geometry = model._geometry
    return kernel


class StructureSearch:
    """The last `flags` inputs only mark gaps, and get no terms of their own."""

    def __init__(self, data: Data, scales: Scales, budget: Budget, flags: int) -> None:
        self._data, self._scales, self._budget = data, scales, budget
        self._exactly, self._first_work = len(data) <= _EXACT_UP_TO, budget.spent
        self._columns = list(range(len(scales.inputs)))
        self._varying = np.flatnonzero(~scales.constant[: len(self._columns) - flags]).tolist()
        self._numeric = [column for column in self._varying if not scales.categorical[column]]
        self._tried: list[tuple[int, float]] = []
        # On larger tables two kernels get different neighbours, which alone moves their values.
        sample = min(len(data), _SAMPLE)
        self._chance = 0.0 if self._exactly else 0.7 * math.sqrt(sample) * len(data) / sample

    def search(self, starts: Starts, plain: Candidate) -> Structure | None:
        """A structure that beats the `plain` candidate, if one is found."""
        if len(self._data) < _FEWEST_ROWS or not self._varying or not self._budget.allows(0.0):
            return None
        self._budget.report(STAGE)
        self._best = self._plain = Structure(starts, plain.moved_to(plain.point))
        inputs = self._data.inputs.cpu().numpy()
        spectra = {c: Spectrum(inputs[:, c]) for c in self._numeric[:_MOST_SCREENED]}
        self._spectra = {
            column: each for column, each in spectra.items() if each.distinct >= _FEWEST_ROWS
        }
        lines = self._lines()
        if not (lines or self._exactly):  # a sum is dear to train, and only a season repays it
            return None
        self._climb(self._plain.candidate, 60)
        if not math.isfinite(self._plain.worth):
            return None
        if self._exactly:
            plain.point = self._plain.candidate.point
        self._add_seasons(lines)
        if (self._exactly or self._found) and len(self._varying) <= _MOST_INPUTS:
            self._add_second_scale()
            self._add_trend()
            self._separate_inputs()
        if self._found:
            self._add_seasons(self._lines())
            self._simplify()
            self._change_smoothness()
        return self._best if self._found else None

    @property
    def _found(self) -> bool:
        return self._best is not self._plain

    def _terms(self) -> list[Kernel]:
        """Copies, with the best values so far."""
        self._best.candidate.model(self._data)
        return terms_of(copy.deepcopy(self._best.candidate.kernel))

    def _seasons(self, kernel: Kernel) -> list[tuple[int, Periodic]]:
        parts = parts_of(kernel, self._columns)
        return [(columns[0], part) for part, columns in parts if isinstance(part, Periodic)]

    def _proceed(self) -> bool:
        allowed = _WORK_WITH_A_SEASON if self._seasons(self._best.candidate.kernel) else _WORK
        return self._budget.spent < self._first_work + allowed and self._budget.allows(0.0)

    def _climb(self, candidate: Candidate, most: int) -> bool:
        """Whether there is no more to gain."""
        data, budget, model = self._data, self._budget, candidate.model(self._data)
        objective, cost, gain = exact.objective, 3 * costs.cholesky(model), 0.2
        if not self._exactly:
            sample, gain = min(len(data), _SAMPLE), 0.03 * self._chance
            budget.spend(costs.product(model) * sample / len(data))
            index = neighbours.find_neighbours(model.tiles, model.points, _NEIGHBOURS, sample)
            objective = partial(neighbours.likelihood, index=index)
            cost = costs.conditionals(model, sample, _NEIGHBOURS)
        found = candidate.climb(
            data, objective, budget, stage=STAGE, cost=cost, gain=gain, most=most
        )
        return found is None or (found.converged and self._exactly)

    def _try(self, terms: list[Kernel], glance: int = _GLANCE, *, urgent: bool = False) -> bool:
        """Keep the sum of these terms, once climbed, if it is worth more than the best."""
        if not (urgent or self._proceed()):
            return False
        data, best = self._data, self._best
        starts = Starts(terms[0] if len(terms) == 1 else Sum(terms), self._scales, data)
        point, of_noise = starts.first.point.copy(), data.noise_form.size + 1
        point[-of_noise:] = best.candidate.point[-of_noise:]
        if glance > _GLANCE:  # a fresh start, at which little noise would mislead
            point[-1] = max(point[-1], starts.usual[-1])
        candidate = starts.first.moved_to(point)
        added = candidate.free_in_kernel - self._plain.candidate.free_in_kernel
        added += len(self._seasons(candidate.kernel))  # picked from among many, so counted twice
        penalty = max(_MARGIN + 0.5 * math.log(data.rows) * added, _LEAST_PENALTY)
        needed = best.worth + penalty + self._chance * (penalty > best.penalty)
        promising = min(needed, (needed + best.candidate.value) / 2)
        if not self._climb(candidate, glance) and candidate.value > promising:
            self._climb(candidate, 30)
        if kept := candidate.value > needed and self._seasons_repeat(candidate):
            self._best = Structure(starts, candidate, candidate.value - self._plain.worth, penalty)
        return kept

    def _seasons_repeat(self, candidate: Candidate) -> bool:
        """Training can stretch a period until it is no season, but one more smooth curve."""
        candidate.model(self._data)
        seasons = self._seasons(candidate.kernel)
        return all(2 * each.period.item() < self._spectra[c].span for c, each in seasons)

    def _weights(self) -> Tensor:
        """About Kh^-1 y, in which whatever the best kernel explains is damped."""
        model = self._best.candidate.model(self._data)
        if self._exactly:
            self._budget.spend(costs.cholesky(model))
            return exact.evidence(model)[1]
        self._budget.spend(costs.product(model) + costs.conditionals(model, len(model), 15))
        index = neighbours.find_neighbours(model.tiles, model.points, 15)
        factor = neighbours.NeighbourFactor(model.tiles, model.points, model.noise, index)
        return factor.precondition(model.targets[:, None])[:, 0]

    def _lines(self) -> list[tuple[int, Line]]:
        """The sharpest one or two in any input's spectrum that are new, and unlike noise."""
        if not self._spectra or not self._proceed():
            return []
        try:
            series = [self._data.targets.cpu().numpy(), self._weights().cpu().numpy()]
        except NumericalError:
            return []
        least = _SOME_SURPRISE + math.log(len(self._spectra))
        if not self._found:  # surprise is about the nats to be gained, which must beat chance
            least += min(self._chance, _VAST_SURPRISE)
        seasons, found = self._seasons(self._best.candidate.kernel), []
        for column, spectrum in self._spectra.items():
            known = [season.period.item() for c, season in seasons if c == column]
            tried = [period for c, period in self._tried if c == column]
            for values in series:
                if (line := spectrum.sharpest(values, known, tried)) and line.surprise > least:
                    found.append((column, line))
                    tried.append(line.period)
        return sorted(found, key=lambda pair: -pair[1].surprise)[: 2 if self._exactly else 1]

    def _add_seasons(self, lines: list[tuple[int, Line]]) -> None:
        while lines and len(self._seasons(self._best.candidate.kernel)) < _MOST_SEASONS:
            column, line = lines.pop(0)
            self._tried.append((column, line.period))
            if self._add_season(column, line):
                lines = self._lines()

    def _add_season(self, column: int, line: Line) -> bool:
        terms, plain, clear = self._terms(), not self._found, line.surprise > _CLEAR_SURPRISE
        season = Periodic(period=line.period, variance=0.1 * self._scales.target)
        if plain and (clear or len(self._varying) == 1) and isinstance(terms[0], Stationary):
            # The plain kernel has bent itself round the season, so it starts afresh.
            afresh = _as_kind(type(terms[0]), terms[0], afresh=True)
            kept = self._try([afresh, season.on(column)], 2 * _GLANCE, urgent=clear)
            if len(self._varying) > 1 or not kept:
                kept |= self._try([*terms, season.on(column)], urgent=clear)
            if clear and not kept:  # it may wander, or differ with the other inputs
                columns = self._varying if len(self._varying) <= _MOST_INPUTS else [column]
                terms = [afresh, self._drifting(season, column, columns)]
                return self._try(terms, 2 * _GLANCE, urgent=True)
        else:
            others = [term for term in terms if not self._is_overtone(term, column, line.period)]
            kept = len(others) < len(terms) and self._try([*others, season.on(column)], 2 * _GLANCE)
            kept = kept or self._try([*terms, season.on(column)])
        if kept:
            *others, last = self._terms()
            with_others = [self._varying] * (1 < len(self._varying) <= _MOST_INPUTS)
            for columns in [[column], *with_others]:
                self._try([*others, self._drifting(self._seasons(last)[0][1], column, columns)])
        return kept

    def _is_overtone(self, term: Kernel, column: int, period: float) -> bool:
        ratios = [period / each.period.item() for c, each in self._seasons(term) if c == column]
        return any(1 < round(r) <= MOST_OVERTONES and abs(r - round(r)) < 0.1 for r in ratios)

    def _drifting(self, season: Periodic, column: int, columns: list[int]) -> Kernel:
        """The season of one input, times a smooth function of these `columns`."""
        lengths = 4 * self._scales.inputs[columns]
        envelope = SquaredExponential(lengthscale=lengths, variance=season.variance)
        shape = Periodic(period=season.period, lengthscale=season.lengthscale, fixed="variance")
        return envelope.on(columns) * shape.on(column)

    def _add_second_scale(self) -> None:
        first, *others = self._terms()
        if isinstance(first, Stationary):
            shorter = np.minimum(first.lengthscale, self._scales.inputs) / 10
            rough = Matern12(
                lengthscale=np.where(self._scales.constant, first.lengthscale, shorter),
                variance=math.exp(self._best.candidate.point[-1]),
            )
            rough._geometry = first._geometry
            smooth = first if type(first) is not Matern12 else _as_kind(Matern52, first)
            self._try([smooth, *others, rough])

    def _add_trend(self) -> None:
        first, *others = self._terms()
        if not self._numeric or not isinstance(first, Stationary):
            return
        trend = Linear().on(self._numeric)
        if np.all(first.lengthscale > 2 * self._scales.inputs) and self._try([trend, *others]):
            return
        self._try([first, *others, trend])

    def _separate_inputs(self) -> None:
        """One effect for each input, in place of their joint ones."""
        if len(self._varying) > 1 and self._exactly:
            seasons = [term for term in self._terms() if self._seasons(term)]
            self._try([*(Matern52().on(column) for column in self._varying), *seasons])

    def _simplify(self) -> None:
        """Drop the terms that later ones have made needless, such as a season's overtone."""
        place = 0
        while place < len(terms := self._terms()) - 1:
            del terms[place]
            place += not self._try(terms, _GLANCE // 2)

    def _change_smoothness(self) -> None:
        """Of each term on all the inputs, in steps, for as long as that gains."""
        for place, term in enumerate(self._terms()):
            if not isinstance(term, Stationary):
                continue
            rank = _SMOOTHER.index(type(term))
            for kinds in (_SMOOTHER[rank + 1 :], _SMOOTHER[:rank][::-1]):
                before = self._best
                for kind in kinds:
                    terms = self._terms()
                    terms[place] = _as_kind(kind, terms[place])  # type: ignore[arg-type]
                    if not self._try(terms, _GLANCE // 2):
                        break
                if self._best is not before:
                    break
