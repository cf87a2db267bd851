"""Which input is time, which tell one series from another, and what the calendar implies."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from occamgp.kernels import Season, calendar
from occamgp.model.dataset import sorted_rows
from occamgp.model.scales import Scales
from occamgp.parameters import Vector

_ALMOST_ALL = 0.95  # of the rows; a few may have been entered twice
_ROWS_PER_SERIES, _MOST_KEYS = 4, 8
_FEWEST_CYCLES = 1.2


@dataclass(frozen=True)
class TimeHints:
    """What a table says of its columns: its `dates` with any zones, and those `named` as times."""

    dates: dict[int, str | None] = field(default_factory=dict)
    named: tuple[int, ...] = ()


@dataclass(frozen=True)
class Timeline:
    """The `column` of time. Rows that agree in the `keys` are one series."""

    column: int
    keys: list[int]
    is_date: bool
    zone: str | None = None

    def other_inputs(self, scales: Scales) -> list[int]:
        varying = np.flatnonzero(~scales.constant).tolist()
        return [column for column in varying if column != self.column and column not in self.keys]


def _distinct(inputs: Vector, columns: list[int]) -> int:
    return int(sorted_rows(inputs[:, columns])[1].sum())


def series_keys(inputs: Vector, time: int) -> list[int] | None:
    """The fewest columns of codes that leave one row at each time; None if none do."""
    enough, some = _ALMOST_ALL * len(inputs), inputs[:1000]
    if _distinct(inputs, [time]) >= enough:
        return []
    whole = (c for c in range(inputs.shape[1]) if c != time and not np.any(some[:, c] % 1))
    levels = {column: _distinct(inputs, [column]) for column in itertools.islice(whole, 50)}
    codes = sorted((c for c in levels if levels[c] > 1), key=levels.__getitem__)[:_MOST_KEYS]
    for keys in map(list, [*itertools.combinations(codes, 1), *itertools.combinations(codes, 2)]):
        long = _distinct(inputs, keys) * _ROWS_PER_SERIES <= len(inputs)
        if long and _distinct(inputs, [time, *keys]) >= enough:
            return keys
    return None


def _counts_steps(values: Vector) -> bool:
    if np.any(values[:100] % 1):
        return False
    return bool(np.mean(np.diff(np.unique(values)) == 1) > 0.8)


def find_timeline(inputs: Vector, numeric: list[int], hints: TimeHints) -> Timeline | None:
    """Among distinct inputs (N, D): the date with most values, or else a number that orders them.

    `numeric` lists the columns that are numbers or dates, and vary.
    """
    if dates := [column for column in hints.dates if column in numeric]:
        time = max(dates, key=lambda column: _distinct(inputs, [column]))
        if _distinct(inputs, [time]) > 2:
            return Timeline(time, series_keys(inputs, time) or [], True, hints.dates[time])
    for time in (column for column in hints.named if column in numeric):
        steps = np.diff(np.unique(inputs[:, time]))
        is_even = np.mean(np.abs(steps / np.median(steps) - 1) < 0.15) > 0.7
        if (
            (is_even or len(numeric) == 1)
            and len(steps) > 6
            and (keys := series_keys(inputs, time)) is not None
        ):
            return Timeline(time, keys, False)
    for time in numeric[:3]:
        if _counts_steps(inputs[:, time]) and _distinct(inputs, [time]) == len(inputs):
            return Timeline(time, [], False)
    return None


def harmonics_for(period: float, step: float, most: int) -> int:
    """As many as rows at this step can show."""
    return min(most, int(period / step / 2 + 0.1))


def calendar_seasons(timeline: Timeline, step: float, span: float) -> Iterator[Season]:
    """Those that dates with this usual step, over this span of days, could show."""
    # The week's harmonics reach past the day's first two, so that each day may have its own shape.
    wanted = [
        (calendar.YEAR, 12, calendar.MONTHS, False),
        (calendar.WEEK, 17, timeline.zone, False),
    ]
    wanted += [(calendar.DAY, 12, timeline.zone, False)]
    wanted += [(calendar.DAY, 8, timeline.zone, True)] * (span > _FEWEST_CYCLES * calendar.WEEK)
    for period, most, clock, weekends in wanted if timeline.is_date else []:
        if span + step >= _FEWEST_CYCLES * period and (count := harmonics_for(period, step, most)):
            yield Season(
                period=period, harmonics=count, clock=clock, weekends=weekends, fixed="period"
            )
