"""A model's series carried on in time: each step, the totals, and the parts that make them up."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from occamgp.fitted.averaged import MixturePredictor
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import training_of
from occamgp.kernels import Intercepts, Kernel, Periodic, Season, Stationary, calendar
from occamgp.kernels.base import parts_of, terms_of
from occamgp.kernels.temporal import Temporal, has_time
from occamgp.runtime import threads
from occamgp.tables.history import History
from occamgp.tables.layout import DATE, ZONED_DATE, Column
from occamgp.tables.table import Floats
from occamgp.tiles import tiles_for

_DRAWS = 4000
_CALENDAR = {calendar.YEAR: "yearly", calendar.WEEK: "weekly", calendar.DAY: "daily"}
TREND, SHORT_TERM, INPUTS = "trend", "short_term", "inputs"


def history_of(model: GPModel, number: int) -> History:
    kept, target = training_of(model), model.targets[number]
    parts = parts_of(target.gp.kernel, list(range(len(target.posterior.centre))))
    time = next((seen[0] for part, seen in parts if isinstance(part, Temporal)), None)
    return History(model.layout, kept.encoded, kept.targets[:, number], time)


def _season_name(part: Season | Periodic, column: Column) -> str:
    period = float(np.ravel(part.period)[0])
    if (
        isinstance(part, Season)
        and column.kind in (DATE, ZONED_DATE)
        and "period" in part.fixed_names()
    ):
        return "weekend" if part.weekends else _CALENDAR.get(round(period, 4), "season")
    return "season"


def _part_name(term: Kernel, history: History, target: TargetModel) -> str:
    parts = list(parts_of(term, list(range(len(target.posterior.centre)))))
    if {column for _, seen in parts for column in seen} - {history.time, *history.keys}:
        return INPUTS
    parts = [(part, seen) for part, seen in parts if not isinstance(part, Intercepts)]
    for part, _ in parts:
        if isinstance(part, Season | Periodic):
            return _season_name(part, history.layout.columns[history.time])
    brief = has_time(target.gp.kernel) and any(
        isinstance(p, Stationary) and len(seen) == 1 for p, seen in parts
    )
    return SHORT_TERM if brief else TREND


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """`steps`, `totals` and `parts` are frames, which begin with the series and the time."""

    _predictor: MixturePredictor
    _history: History
    _future: list[Floats]
    _ends: Floats

    @cached_property
    def _rows(self) -> Floats:
        return np.vstack(self._future)

    def _frame(self, index: list[pl.Series], values: dict[str, Floats]) -> pl.DataFrame:
        taken, name = {each.name for each in index}, self._predictor.target.name
        own = (pl.Series(f"{name}_{key}", each) for key, each in values.items())
        return pl.DataFrame(
            [*index, *(each.alias(each.name + "_2" * (each.name in taken)) for each in own)]
        )

    @property
    def _index(self) -> list[pl.Series]:
        history = self._history
        return [*history.labels(self._rows), history.cadence.written(self._rows[:, history.time])]

    @cached_property
    def _summaries(self) -> Floats:
        """(4, n) the means, the standard deviations and the intervals' ends."""
        found = self._predictor.predictive(self._rows, "variance", latent=False)
        return np.vstack([*found.moments(), found.quantiles(self._ends).T])

    @cached_property
    def steps(self) -> pl.DataFrame:
        """Each future row's mean, std and interval."""
        names = "mean", "std", "lower", "upper"
        return self._frame(self._index, dict(zip(names, self._summaries, strict=True)))

    def _spans(self) -> list[NDArray[np.intp]]:
        return np.split(np.arange(len(self._rows)), np.cumsum(list(map(len, self._future)))[:-1])

    @cached_property
    def totals(self) -> pl.DataFrame:
        """The same for each series' sum over the horizon, whose steps err together."""
        predictor, found = self._predictor, []
        for rows, span in zip(self._future, self._spans(), strict=True):
            joint = predictor.predictive(rows, "covariance", latent=False)
            sums = joint.samples(np.random.default_rng(0), _DRAWS).sum(axis=0)
            found.append(
                [self._summaries[0, span].sum(), sums.std(), *np.quantile(sums, self._ends)]
            )
        labels = self._history.labels(np.array([rows[0] for rows in self._future]))
        return self._frame(
            labels, dict(zip(("mean", "std", "lower", "upper"), np.array(found).T, strict=True))
        )

    @cached_property
    def parts(self) -> pl.DataFrame:
        """The trend, and what each season, the inputs and the latest rows add to it.

        They sum to the mean or, under a warp, to about the median.
        """
        history, target = self._history, self._predictor.target
        inputs, found = target.features.inputs(self._rows), {TREND: np.zeros(len(self._rows))}
        with threads.team():
            for weight, each in target.parts():
                found[TREND] += weight * each.gp.mean.at(inputs)
                for term in terms_of(each.gp.covariance):
                    tiles, name = (
                        tiles_for(term, each.posterior.centre),
                        _part_name(term, history, each),
                    )
                    new, known = map(
                        tiles.points,
                        (torch.from_numpy(inputs).to(tiles.device), each.posterior.inputs),
                    )
                    mean = tiles.cross_product(new, known, each.function.weights[:, None])[:, 0]
                    found[name] = found.get(name, 0.0) + weight * mean.cpu().numpy()
        names = sorted(found, key=lambda name: (name != TREND, name == SHORT_TERM, name == INPUTS))
        running = np.cumsum([found[name] for name in names], axis=0)
        running = running if target.link is None else target.link.inverse(running)
        return self._frame(
            self._index, dict(zip(names, np.diff(running, axis=0, prepend=0), strict=True))
        )

    def lines(self) -> Iterator["ForecastLines"]:
        """For a chart of each series."""
        history = self._history
        for rows, future, span in zip(history.series, self._future, self._spans(), strict=True):
            name = ", ".join(str(each[0]) for each in history.labels(future[:1]))
            past, later = (
                history.cadence.written(each)
                for each in (history.times[rows], future[:, history.time])
            )
            mean, _, lower, upper = self._summaries[:, span]
            yield ForecastLines(
                name,
                self._predictor.target.name,
                past,
                later,
                history.values[rows],
                mean,
                lower,
                upper,
                float(np.ptp(self._ends)),
            )

    def __repr__(self) -> str:
        return repr(self.steps)


@dataclass(frozen=True, eq=False)
class ForecastLines:
    series: str
    target: str
    past: pl.Series
    future: pl.Series
    values: Floats
    mean: Floats
    lower: Floats
    upper: Floats
    level: float
