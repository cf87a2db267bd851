"""The proposals for rows in time: one sum of a level, a slope, seasons and short-term parts.

A fixed sum with priors forecasts better than a search among kernels (Corani, Benavoli and Zaffalon
2021). Only further periods, and what a long series can afford or do without, are searched for.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from occamgp.algebra import state_space
from occamgp.errors import NumericalError
from occamgp.kernels import (
    DampedSlope,
    Intercepts,
    Kernel,
    Linear,
    Matern12,
    Matern32,
    Matern52,
    RandomWalk,
    Season,
)
from occamgp.kernels.base import Sum, parts_of, terms_of
from occamgp.runtime.run import Run
from occamgp.selection.initialisation import Lead
from occamgp.selection.periods import Spectrum
from occamgp.selection.pilot import Pilot
from occamgp.selection.proposals import Proposal
from occamgp.selection.ranked import ranked_kernel, smooth_part, suits_ranks
from occamgp.selection.series_pilot import SeriesPilot
from occamgp.selection.starts import Starts
from occamgp.selection.structure import TREND_RANGES
from occamgp.selection.tasks import Task
from occamgp.selection.timeline import Timeline, calendar_seasons, harmonics_for

_MOST_REGRESSORS, _MOST_HARMONICS = 30, 8


class SeriesSearch:
    """Under Gaussian noise. Other inputs get a slope each, and categories their intercepts."""

    def __init__(self, task: Task, timeline: Timeline, run: Run, lead: Lead) -> None:
        self._task, self._timeline, self._run, self._policy = task, timeline, run, run.policy
        self._time, self._inputs = timeline.column, task.data.inputs
        self._times = self._inputs[:, self._time].numpy()
        self._step = float(np.median(np.diff(np.unique(self._times))))
        self._others, self._lead = timeline.other_inputs(task.scales), lead
        self._starts: dict[int, Starts] = {}
        self._terms: list[Kernel] = []  # of the best sum, with their values left out
        self._is_separate = False  # whether it keeps a panel's series apart

    def _linear(self, columns: list[int]) -> Kernel:
        return Linear().levelling_off(self._inputs[:, columns], TREND_RANGES).on(columns)

    def _levels(self, columns: list[int]) -> int:
        return len(self._inputs[:, columns].unique(dim=0))

    def _of_inputs(self) -> Iterator[Kernel]:
        is_category, room = self._task.scales.categorical, self._policy.most_states // 3
        numbers = [c for c in self._others if not is_category[c]][:_MOST_REGRESSORS]
        if numbers and self._task.gp.mean.covariance is None:
            yield self._linear(numbers)
        for levels, column in sorted(
            (self._levels([c]), c) for c in self._others if is_category[c]
        ):
            if (room := room - levels) >= 0:
                yield Intercepts().on(column)

    def _of_level(self) -> list[Kernel]:
        return [RandomWalk().on(self._time), Matern12().on(self._time)]

    def _shared(self) -> list[Kernel]:
        seasons = calendar_seasons(self._timeline, self._step, float(np.ptp(self._times)))
        in_time = [
            self._linear([self._time]),
            *(each.on(self._time) for each in (DampedSlope(), *seasons)),
        ]
        return [*in_time, *self._of_level(), *self._of_inputs()]

    def _by_series(self, terms: list[Kernel]) -> list[Kernel]:
        keys = self._timeline.keys
        return [term * Intercepts(fixed="variance").on(keys) for term in terms] if keys else terms

    def _sums(self) -> Iterator[list[Kernel]]:
        """A panel's series are each on their own or, if they are few, share all but a level."""
        if not (keys := self._timeline.keys):
            yield self._shared()
            return
        yield [*self._by_series(self._shared()), Intercepts().on(keys)]
        if 3 * self._levels(keys) <= 0.6 * self._policy.most_states:
            yield [*self._shared(), *self._by_series(self._of_level()), Intercepts().on(keys)]

    def _started(self, terms: list[Kernel], like: Pilot | None = None) -> SeriesPilot:
        starts = self._task.starts(Sum(terms))
        start, self._starts[id(starts.first.template)] = starts.first, starts
        if len(self._starts) == 1:
            self._lead(Proposal(start, starts))
        if like is not None:
            of_noise = self._task.gp.noise.form.size + 1
            start = start.moved_to(
                np.append(start.point[:-of_noise], like.candidate.point[-of_noise:])
            )
        return SeriesPilot(self._task, start, self._run)

    def _or_better(
        self, best: SeriesPilot, terms: list[Kernel], *, afresh: bool = False
    ) -> SeriesPilot:
        """The sum of these terms, if it is more probable and its evidence clearly higher."""
        if not self._run.budget.allows(0.0):
            return best
        found = self._started(terms, None if afresh else best)
        wanted = best.candidate.value + self._policy.observation_margin
        found.optimise(self._policy.glance // (1 if afresh else 2))
        if found.candidate.value > wanted - self._policy.observation_margin / 2:
            found.optimise()
        return found if found.worth > best.worth and found.candidate.value > wanted else best

    def _as_trained(self, best: Pilot) -> list[Kernel]:
        return terms_of(copy.deepcopy(best.candidate.gp.kernel))

    def _added(self, term: Kernel) -> list[Kernel]:
        return self._by_series([term]) if self._is_separate else [term]

    def _without_idle_seasons(self, best: SeriesPilot) -> SeriesPilot:
        """A long series shows which of the calendar's it lacks, and each state costs time."""
        terms = self._as_trained(best)
        seasons = [term for term in terms if any(type(each) is Season for each in term.modules())]
        whole = best.value_under(Sum(terms))

        def loss(dropped: list[Kernel]) -> float:
            return whole - best.value_under(Sum(each for each in terms if each not in dropped))

        idle = [term for term in seasons if loss([term]) < 1]
        if not idle or loss(idle) > 1 + len(idle):  # two may each stand in for the other
            return best
        places = [i for i, each in enumerate(terms) if each not in idle]
        kept, self._terms = ([each[i] for i in places] for each in (terms, self._terms))
        (found := self._started(kept, best)).optimise()
        return found

    def _refined(self, best: SeriesPilot) -> SeriesPilot:
        """With a smoother short-term part, and with a trend that curves in place of the line."""
        smoother = self._added(Matern32().on(self._time))
        best = self._or_better(best, [*self._as_trained(best), *smoother])
        if self._timeline.keys or best.training_data is not self._task.data:
            return best
        span, variance = float(np.ptp(self._times)), self._task.scales.target
        curve = Matern52(lengthscale=3 * span, variance=30 * variance).on(self._time)
        _, _, *others = self._as_trained(best)
        if self._run.budget.allows(0.0):  # a glance would not show its slight gain
            found = self._started([curve, DampedSlope().on(self._time), *others], best)
            found.optimise()
            best = max(best, found, key=lambda each: each.worth)
        return best

    def _with_seasons(self, best: SeriesPilot) -> SeriesPilot:
        """Those that the spectrum shows. Beside a calendar, one must be beyond doubt."""
        policy, spectrum, tried = self._policy, Spectrum(self._times), list[float]()
        least = policy.surprises[self._timeline.is_date]
        for _ in range(policy.most_seasons if spectrum.distinct >= policy.structure_from else 0):
            known = [
                each.period for each in best.candidate.gp.kernel.modules() if type(each) is Season
            ]
            series = [best.model.targets.numpy()]
            if len(self._times) <= 10 * policy.series_rows:  # and Kh^-1 y, which lacks the trend
                series.append(
                    state_space.smoother_of(best.model, best.system).run(spread=False).solved[:, 0]
                )
            lines = filter(None, (spectrum.sharpest(values, known, tried) for values in series))
            line = max(lines, key=lambda each: each.surprise, default=None)
            if line is None or line.surprise < least or best.system.size > policy.most_states:
                break
            tried.append(line.period)
            count = max(1, harmonics_for(line.period, self._step, _MOST_HARMONICS))
            season = Season(period=line.period, harmonics=count).on(self._time)
            terms, before = [*self._terms, *self._added(season)], best
            best = self._or_better(best, terms, afresh=True)
            self._terms = self._terms if best is before else terms
        return best

    def pilot(self) -> SeriesPilot | None:
        """The most probable sum, trained; None if rounding defeats it."""
        sums = list(self._sums())
        found = [self._started(terms) for terms in sums]
        for each in found:
            each.optimise()
        place = int(np.argmax([each.worth for each in found]))
        best, self._terms, self._is_separate = found[place], sums[place], place == 0
        if not best.is_trained:
            return None
        with suppress(NumericalError):
            if len(self._times) > self._policy.short_series:
                best = self._without_idle_seasons(best)
            # Beside other inputs and a calendar, further lines are mostly their interactions.
            has_calendar = any(type(each) is Season for each in Sum(self._terms).modules())
            best = best if self._others and has_calendar else self._with_seasons(best)
            if len(self._times) > self._policy.short_series and not self._others:
                best = self._refined(best)
        return best

    def starts_of(self, pilot: Pilot) -> Starts:
        known = self._starts.get(id(pilot.candidate.template))
        return known or pilot.task.starts(pilot.candidate.gp.kernel)

    def with_interactions(self, pilot: Pilot) -> Proposal:
        """Its parts along time, beside a kernel in which the other inputs may act in any way."""
        task, columns = pilot.task, list(range(self._inputs.shape[1]))
        timed = [
            term
            for term in self._as_trained(pilot)
            if any(
                seen == [self._time] and type(part) is not Linear
                for part, seen in parts_of(term, columns)
            )
        ]
        general = ranked_kernel(task) if suits_ranks(task, self._run) else smooth_part(task)
        starts = task.starts(Sum([general, *timed]))
        point, of_noise = starts.likeliest(0.0).point, task.gp.noise.form.size + 1
        own = sum(each.numel() for each in Sum(timed).parameters() if each.requires_grad)
        point[-own - of_noise : -of_noise] = starts.first.point[-own - of_noise : -of_noise]
        point[-of_noise:] = pilot.candidate.point[-of_noise:]
        return Proposal(starts.first.moved_to(point), starts)
