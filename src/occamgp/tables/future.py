"""The times at which a series goes on: by months, by local days, or by a fixed step."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.tables.layout import NUMBER, TIME, Column
from occamgp.tables.table import Floats, quoted

MOST_STEPS = 10_000
_MILLISECONDS = 8.64e7  # in a day
_UNITS = {"y": "y", "year": "y", "q": "q", "quarter": "q", "mo": "mo", "month": "mo", "w": "w"}
_UNITS |= {"week": "w", "d": "d", "day": "d", "h": "h", "hour": "h", "min": "m", "minute": "m"}
_UNITS |= {"s": "s", "second": "s"}
_RECENT, _FEWEST_WEEKS = 20_000, 2.9


def dates_of(column: Column, days: Floats) -> pl.Series:
    """From days since 1970, in the column's zone."""
    ticks = pl.Series(column.name, np.round(days * _MILLISECONDS).astype(np.int64))
    return ticks.cast(pl.Datetime("ms", column.zone))


def _days(dates: pl.Series) -> Floats:
    return np.asarray(dates.dt.epoch("ms").to_numpy() / _MILLISECONDS)


def _usual(steps: Floats) -> float:
    """One of the steps, which a few gaps do not change."""
    return float(np.quantile(steps[steps > 0], 0.4, method="lower")) if steps.any() else 0.0


def checked_horizon(horizon: Any) -> int | str:
    """A number of steps, or a length of time as Polars writes it."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*([a-z]*?)\s*", str(horizon).lower())
    if found and isinstance(horizon, Integral | str) and (count := int(found[1])):
        if not found[2]:
            return count
        if unit := _UNITS.get(found[2]) or _UNITS.get(found[2].removesuffix("s")):
            return f"{count}{unit}"
    raise InputError(
        "The horizon is a number of steps from 1, or a length of time such as 90min, 48h, 10d, 8w, "
        f"6mo, 4q or 2y; got {quoted(str(horizon))}."
    )


@dataclass(frozen=True)
class Cadence:
    """How the times of a `column` follow each other.

    Attributes:
        step: The usual one, in the column's units.
        every, month_ends: For dates, that step by the calendar, and whether they end their months.
        slots: If some days of the week or hours of the day never have rows, those that do.
    """

    column: Column
    step: float
    every: str | None = None
    month_ends: bool = False
    slots: frozenset[int] | None = None

    @classmethod
    def of(cls, column: Column, times: Floats) -> Self:
        if len(times := np.unique(times)[-_RECENT:]) < 2:
            raise InputError(
                f"A forecast needs at least two different times in {quoted(column.name)}."
            )
        step = _usual(np.diff(times))
        if column.kind in (NUMBER, TIME):
            # Rounding, or months of unequal length, may blur a step that their mean shows.
            has_gaps = np.abs(np.diff(times) / step - 1).max() > 0.15
            return cls(column, step if has_gaps else float(np.mean(np.diff(times))))
        dates = dates_of(column, times)
        months = (12 * dates.dt.year() + dates.dt.month()).to_numpy()
        ends = bool((dates.dt.day() == dates.dt.days_in_month()).all())
        if np.diff(months).all() and (ends or np.ptp(dates.dt.day().to_numpy()) <= 3):
            return cls(column, step, f"{int(_usual(np.diff(months)))}mo", ends)
        whole_days = step > 0.9 and abs(step - round(step)) < 0.05
        found = cls(
            column,
            step,
            f"{round(step)}d" if whole_days else f"{max(1, round(step * _MILLISECONDS))}ms",
        )
        weeks = np.bincount(found._slots(dates))
        # Each slot that has rows has them week after week, so the empty ones are no accident.
        if (
            step < 1.1
            and np.ptp(times) > 7 * (_FEWEST_WEEKS - 1)
            and np.mean(weeks[weeks > 0] > 1) > 0.9
        ):
            return cls(column, step, found.every, slots=frozenset(np.flatnonzero(weeks).tolist()))
        return found

    def _slots(self, dates: pl.Series) -> Any:
        hours = dates.dt.hour().to_numpy().astype(int) * (self.step < 0.9)
        return 24 * dates.dt.weekday().to_numpy().astype(int) + hours

    def moved(self, time: float, horizon: str, sign: str = "") -> float:
        """By a length of time, forwards or with the `sign` "-" back."""
        if self.every is None:
            raise InputError(
                f"{quoted(self.column.name)} holds no dates; give the horizon as a number of steps."
            )
        found = dates_of(self.column, np.array([time])).dt.offset_by(sign + horizon)
        by_months = self.month_ends and horizon[-1] in "oqy"
        return float(_days(found.dt.month_end() if by_months else found)[0])

    def after(self, last: float, horizon: int | str) -> Floats:
        """(n,) the times that follow the `last`."""
        end = np.inf if isinstance(horizon, int) else self.moved(last, horizon)
        count = horizon if isinstance(horizon, int) else 1.1 * (end - last) / self.step + 2
        if count > 1.2 * MOST_STEPS or (isinstance(horizon, int) and count > MOST_STEPS):
            raise InputError(f"A forecast has at most {MOST_STEPS:,} steps; shorten the horizon.")
        if self.every is None:
            return last + self.step * np.arange(1, count + 1)
        if self.slots is not None and isinstance(horizon, int):
            count = (count + 7 / self.step) * 7 * (24 if self.step < 0.9 else 1) / len(self.slots)
        size, unit = re.findall(r"\d+|\D+", self.every)
        offsets = pl.int_range(1, int(count) + 1, eager=True) * int(size)
        dates = dates_of(self.column, np.full(len(offsets), last)).dt.offset_by(
            offsets.cast(pl.String) + unit
        )
        dates = dates.dt.month_end() if self.month_ends else dates
        kept = _days(dates) <= end + 1e-8
        kept &= self.slots is None or np.isin(self._slots(dates), list(self.slots))
        if not kept.any():
            raise InputError("The horizon ends before the next step of the series; lengthen it.")
        return np.asarray(_days(dates)[kept][: horizon if isinstance(horizon, int) else None])

    def written(self, times: Floats) -> pl.Series:
        """As a user would have them: dates without a time of day if there is none."""
        if self.every is None:
            whole = not np.any(times % 1) and np.abs(times).max() < 2**53
            return pl.Series(self.column.name, times, dtype=pl.Float64).cast(
                pl.Int64 if whole else pl.Float64
            )
        dates = dates_of(self.column, times)
        plain = self.column.zone is None and self.step > 0.9 and not np.any(times % 1)
        return dates.dt.date() if plain else dates

    @property
    def season(self) -> float:
        """The length of the likeliest one, for a naive forecast; 0 without any."""
        if self.every is None or self.step > 300:
            return 0.0
        return (
            1.0
            if self.step < 0.9
            else 7.0
            if self.step < 6
            else 364.0
            if self.step < 27
            else 365.25
        )
