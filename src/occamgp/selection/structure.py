"""The search for a kernel's structure: seasons, a trend, sums and products.

It is greedy, as in Duvenaud et al. (2013), and starts from the best plain kernel. A change is kept
if it raises the posterior probability, by Laplace's approximation.
"""

import copy
import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import exact, vecchia
from occamgp.errors import NumericalError
from occamgp.inference import costs
from occamgp.inference.candidate import Candidate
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
from occamgp.parameters import Vector
from occamgp.runtime.run import Run
from occamgp.selection.occam import log_prior_of, measure_curvature, occam_penalty
from occamgp.selection.periods import MOST_OVERTONES, Line, Spectrum
from occamgp.selection.starts import Starts
from occamgp.selection.tasks import Task

STAGE = "searching for structure"
TREND_RANGES = 3.0  # beyond the rows; a forecast seldom looks further, and a mistyped input does
_MOST_SCALES = 4
_FADED = 1.0  # a lengthscale over its input's spread, below which it spans only part of the rows
_SMOOTHER = (Matern12, Matern32, Matern52, SquaredExponential)


@dataclass(frozen=True)
class Structure:
    """In nats: its `gain` on the plain kernel, and the `penalty` of its Occam factor and prior."""

    starts: Starts
    candidate: Candidate
    gain: float = 0.0
    penalty: float = 0.0

    @property
    def worth(self) -> float:
        return self.candidate.value - self.penalty


class StructureSearch:
    """Under Gaussian noise. Inputs that only mark gaps get no terms of their own."""

    def __init__(self, task: Task, run: Run) -> None:
        self._data, self._scales = data, scales = task.data, task.scales
        self._task, self._budget, self._policy = task, run.budget, run.policy
        self._some_surprise, self._clear_surprise, self._vast_surprise = run.policy.surprises
        self._glance, self._most_inputs = run.policy.glance, run.policy.structure_inputs
        self._exactly, self._first_work = (
            len(data) <= run.policy.structure_exactly_up_to,
            run.budget.spent,
        )
        self._columns = list(range(len(scales.inputs)))
        self._varying = np.flatnonzero(~scales.constant[: len(self._columns) - task.flags]).tolist()
        self._numeric = [column for column in self._varying if column in scales.ordered]
        self._is_field = bool(scales.place) or len(self._varying) <= run.policy.field_inputs
        self._plane = scales.place or self._numeric * (len(self._numeric) == 2)
        self._tried: list[tuple[int, float]] = []
        self._seen: list[Structure] = []
        # On larger tables two kernels get different neighbours, which alone moves their values.
        sample = min(len(data), self._policy.structure_sample)
        self._chance = 0.0 if self._exactly else 0.7 * math.sqrt(sample) * len(data) / sample

    def search(self, starts: Starts, plain: Candidate) -> list[Structure]:
        """The structures that beat the `plain` candidate or come near, the best first."""
        if (
            len(self._data) < self._policy.structure_from
            or not self._varying
            or not self._budget.allows(0.0)
        ):
            return []
        self._budget.report(STAGE)
        self._best = self._plain = Structure(starts, plain.moved_to(plain.point))
        lines = self._lines()
        if not (lines or self._exactly):  # a sum is dear to train, and only a season repays it
            return []
        self._optimise(self._plain.candidate, 60)
        if not math.isfinite(self._plain.worth):
            return []
        if self._exactly:
            plain.point = self._plain.candidate.point
        self._plain_price = self._price(self._plain.candidate)
        self._add_seasons(lines)
        if (self._exactly or self._found) and len(self._varying) <= self._most_inputs:
            self._add_second_scale()
            self._add_trend()
            self._separate_inputs()
            self._add_longer_scale()
            self._add_skew()
        if self._found:
            self._add_seasons(self._lines())
            self._simplify()
            self._change_smoothness()
        worths = {each.worth: each for each in self._seen if each.worth > self._best.worth - 3}
        return [worths[worth] for worth in sorted(worths, reverse=True)[:2]]

    @cached_property
    def _spectra(self) -> dict[int, Spectrum]:
        inputs, policy = self._data.inputs.cpu().numpy(), self._policy
        found = {c: Spectrum(inputs[:, c]) for c in self._numeric[: policy.spectrum_inputs]}
        return {c: each for c, each in found.items() if each.distinct >= policy.structure_from}

    def _least_surprise(self, *, first: bool) -> float:
        """Surprise is about the nats to be gained, which for a `first` season must beat chance."""
        chance = min(self._chance, self._vast_surprise) * first
        return self._some_surprise + math.log(len(self._spectra)) + chance

    def sees_a_season(self, weights: Tensor) -> bool:
        """In Kh^-1 y under some other kernel."""
        return any(
            each.sharpest(weights.cpu().numpy(), [], [], self._least_surprise(first=True))
            for each in self._spectra.values()
        )

    @property
    def _found(self) -> bool:
        return self._best is not self._plain

    def _terms(self) -> list[Kernel]:
        """Copies, with the best values so far."""
        return terms_of(copy.deepcopy(self._best.candidate.gp.kernel))

    def _seasons(self, kernel: Kernel) -> list[tuple[int, Periodic]]:
        parts = parts_of(kernel, self._columns)
        return [(columns[0], part) for part, columns in parts if isinstance(part, Periodic)]

    def _allowed_work(self) -> float:
        seasonal = self._seasons(self._best.candidate.template.kernel)
        return self._policy.seasonal_work if seasonal else self._policy.structure_work

    def _proceed(self) -> bool:
        within = self._budget.spent < self._first_work + self._allowed_work()
        return within and self._budget.allows(0.0)

    def _optimise(self, candidate: Candidate, most: int) -> bool:
        """Whether there is no more to gain."""
        data, budget, model = self._data, self._budget, candidate.model(self._data)
        objective, cost, gain = exact.objective, 3 * costs.cholesky(model), 0.2
        if not self._exactly:
            sample, gain = min(len(data), self._policy.structure_sample), 0.03 * self._chance
            budget.spend(costs.product(model) * sample / len(data))
            index = vecchia.find_neighbours(
                model.tiles, model.points, self._policy.search_neighbours, sample
            )
            objective = partial(vecchia.likelihood, index=index)
            cost = costs.conditionals(model, sample, self._policy.search_neighbours)
        found = candidate.optimise(
            data, objective, budget, stage=STAGE, cost=cost, gain=gain, most=most
        )
        return found is None or (found.converged and self._exactly)

    def _try(self, terms: list[Kernel], glance: int = 0, *, urgent: bool = False) -> bool:
        """Keep the sum of these terms, once optimised, if it is worth more than the best."""
        if not (urgent or self._proceed()):
            return False
        best = self._best
        starts = self._task.starts(terms[0] if len(terms) == 1 else Sum(terms))
        point, of_noise = starts.first.point.copy(), self._task.gp.noise.form.size + 1
        point[-of_noise:] = best.candidate.point[-of_noise:]
        if glance > self._glance:  # a fresh start, at which little noise would mislead
            point[-1] = max(point[-1], starts.usual[-1])
        candidate = starts.first.moved_to(point)

        def penalty() -> float:
            return self._price(candidate) - self._plain_price

        finished = self._optimise(candidate, glance or self._glance)
        if not finished and candidate.value > best.candidate.value + (penalty() - best.penalty) / 2:
            self._optimise(candidate, 30)
        found = Structure(starts, candidate, candidate.value - self._plain.worth, penalty())
        if not (math.isfinite(found.worth) and self._seasons_repeat(candidate)):
            return False
        kept = found.worth > best.worth + self._chance * (found.penalty > best.penalty)
        self._seen += [found] * (kept or self._exactly)
        self._best = found if kept else best
        return kept

    def _price(self, candidate: Candidate) -> float:
        if self._exactly:
            measure_curvature(candidate, self._data, self._policy)
        form = log_prior_of(candidate.template.kernel, len(self._columns), self._policy)
        return occam_penalty(candidate, self._data.rows) - form

    def _seasons_repeat(self, candidate: Candidate) -> bool:
        """Training can stretch a period until it is no season, but one more smooth curve."""
        seasons = self._seasons(candidate.gp.kernel)
        return all(2 * each.period.item() < self._spectra[c].span for c, each in seasons)

    def _weights(self) -> Tensor:
        """About Kh^-1 y, in which whatever the best kernel explains is damped."""
        model = self._best.candidate.model(self._data)
        if self._exactly:
            self._budget.spend(costs.cholesky(model))
            return exact.evidence(model)[1]
        self._budget.spend(costs.product(model) + costs.conditionals(model, len(model), 15))
        index = vecchia.find_neighbours(model.tiles, model.points, 15)
        factor = vecchia.VecchiaFactor(model.tiles, model.points, model.noise, index)
        return factor.precondition(model.targets[:, None])[:, 0]

    def _lines(self) -> list[tuple[int, Line]]:
        """The sharpest one or two in any input's spectrum that are new, and unlike noise."""
        if not self._spectra or not self._proceed():
            return []
        try:
            series = [self._data.targets.cpu().numpy(), self._weights().cpu().numpy()]
        except NumericalError:
            return []
        least = self._least_surprise(first=not self._found)
        seasons, found = self._seasons(self._best.candidate.gp.kernel), []
        for column, spectrum in self._spectra.items():
            known = [season.period.item() for c, season in seasons if c == column]
            tried = [period for c, period in self._tried if c == column]
            for values in series:
                if line := spectrum.sharpest(values, known, tried, least):
                    found.append((column, line))
                    tried.append(line.period)
        return sorted(found, key=lambda pair: -pair[1].surprise)[: 2 if self._exactly else 1]

    def _add_seasons(self, lines: list[tuple[int, Line]]) -> None:
        while (
            lines and len(self._seasons(self._best.candidate.gp.kernel)) < self._policy.most_seasons
        ):
            column, line = lines.pop(0)
            self._tried.append((column, line.period))
            if self._add_season(column, line):
                lines = self._lines()

    def _add_season(self, column: int, line: Line) -> bool:
        terms, plain, clear = self._terms(), not self._found, line.surprise > self._clear_surprise
        season = Periodic(period=line.period, variance=0.1 * self._scales.target)
        if plain and (clear or len(self._varying) == 1) and isinstance(terms[0], Stationary):
            # The plain kernel has bent itself round the season, so it starts afresh.
            afresh = terms[0].as_kind(type(terms[0]), afresh=True)
            kept = self._try([afresh, season.on(column)], 2 * self._glance, urgent=clear)
            if len(self._varying) > 1 or not kept:
                kept |= self._try([*terms, season.on(column)], urgent=clear)
            if clear and not kept:  # it may wander, or differ with the other inputs
                columns = self._varying if len(self._varying) <= self._most_inputs else [column]
                terms = [afresh, self._drifting(season, column, columns)]
                return self._try(terms, 2 * self._glance, urgent=True)
        else:
            others = [term for term in terms if not self._is_overtone(term, column, line.period)]
            kept = len(others) < len(terms) and self._try(
                [*others, season.on(column)], 2 * self._glance
            )
            kept = kept or self._try([*terms, season.on(column)])
        if kept:
            *others, last = self._terms()
            with_others = [self._varying] * (1 < len(self._varying) <= self._most_inputs)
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

    def _add_second_scale(self) -> bool:
        first, *others = self._terms()
        if not isinstance(first, Stationary):
            return False
        shorter = np.minimum(first.lengthscale, self._scales.inputs) / 10
        rough = self._scaled(first, Matern12, shorter, math.exp(self._best.candidate.point[-1]))
        smooth = first if type(first) is not Matern12 else first.as_kind(Matern52)
        return self._try([smooth, *others, rough])

    def _add_longer_scale(self) -> bool:
        """If even the longest has faded well within the rows, it may hide one that has not."""
        terms, spreads = self._terms(), self._scales.inputs
        if not (plain := self._scales_among(terms)) or self._length(longest := plain[-1]) > _FADED:
            return False
        lengths = np.maximum(longest.lengthscale, np.minimum(spreads, 10 * longest.lengthscale))
        variance = min(longest.variance, self._scales.target) / 2
        longest.log_variance.detach().sub_(math.log(2))
        return self._try([*terms, self._scaled(longest, Matern32, lengths, variance)])

    def _scaled(
        self, model: Stationary, kind: type[Stationary], lengths: Vector, variance: float
    ) -> Stationary:
        found = model.as_kind(kind)
        lengths = np.where(self._scales.constant, model.lengthscale, lengths)
        found.log_lengthscale.detach().copy_(torch.from_numpy(np.log(lengths)))
        found.log_variance.detach().fill_(math.log(variance))
        return found

    def _add_skew(self) -> None:
        terms = self._terms()
        plain = [term for term in terms if isinstance(term, Stationary)]
        if self._plane and plain and self._scales.seam is None:
            for term in plain:
                term.tilt(self._plane)
            self._try(terms)

    def _add_trend(self) -> None:
        """A further term that reaches across the rows is already a trend, and one that may bend."""
        first, *others = self._terms()
        has_one = self._task.gp.mean.covariance is not None
        if has_one or not self._numeric or not isinstance(first, Stationary):
            return
        inputs = self._data.inputs[:, self._numeric]
        trend = Linear().levelling_off(inputs, TREND_RANGES).on(self._numeric)
        if np.all(first.lengthscale > 2 * self._scales.inputs) and self._try([trend, *others]):
            return
        if all(self._length(each) < _FADED for each in others if isinstance(each, Stationary)):
            self._try([first, *others, trend])

    def _length(self, term: Stationary) -> float:
        """Its least lengthscale across the map, or any number, over that input's spread."""
        relative = term.lengthscale / self._scales.inputs
        return float(relative[list(self._plane or self._numeric)].min())

    def _scales_among(self, terms: list[Kernel]) -> list[Stationary]:
        """A field's plain terms, the shortest first; none if it may have no more."""
        found = [term for term in terms if isinstance(term, Stationary)]
        allowed = self._is_field and self._numeric and len(found) < _MOST_SCALES
        return sorted(found, key=self._length) if allowed else []

    def _separate_inputs(self) -> None:
        """One effect for each input, in place of their joint ones."""
        if len(self._varying) > 1 and self._exactly and self._scales.seam is None:
            seasons = [term for term in self._terms() if self._seasons(term)]
            self._try([*(Matern52().on(column) for column in self._varying), *seasons])

    def _simplify(self, *, last: bool = False) -> None:
        """Drop the terms that later ones have made needless, such as a season's overtone.

        The `last` was only just found worth its price, unless it is named.
        """
        place = 0
        while place < len(terms := self._terms()) - (not last) and len(terms) > 1:
            del terms[place]
            place += not self._try(terms, self._glance // 2)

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
                    terms[place] = terms[place].as_kind(kind)  # type: ignore[operator]
                    if not self._try(terms, self._glance // 2):
                        break
                if self._best is not before:
                    break
