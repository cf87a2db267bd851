"""The clocks that seasons follow. Dates are days since 1970, in UTC if they have a zone."""

import zoneinfo
from functools import cache

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.parameters import Vector

DAY, WEEK, YEAR = 1.0, 7.0, 365.2425
MONTHS = "months"
_FARTHEST = 2e6  # days, within the dates that NumPy and Polars know
_SLACK = 1e-8  # of a day, so that rounding leaves no midnight in the day before


@cache
def check_clock(clock: str) -> None:
    if clock not in (MONTHS, "UTC") and clock not in zoneinfo.available_timezones():
        raise InputError(
            f"clock must be {MONTHS!r} or a zone such as 'Europe/Paris'; got {clock!r}."
        )


def reading(days: Vector, clock: str | None) -> tuple[Vector, Vector]:
    """The rate and the offset by which the clock shows rate * days + offset, at these times.

    By `MONTHS`, all months are equally long. By a zone's name, it is the local time.
    """
    if clock is None:
        return np.ones_like(days), np.zeros_like(days)
    days = np.nan_to_num(days).clip(-_FARTHEST, _FARTHEST)
    if clock == MONTHS:
        months = np.floor(days).astype("datetime64[D]").astype("datetime64[M]")
        first, last = ((months + i).astype("datetime64[D]").astype(np.float64) for i in (0, 1))
        rate = YEAR / 12 / (last - first)
        return rate, months.astype(np.float64) * YEAR / 12 - rate * first
    moments = pl.Series(np.round(days.ravel() * 8.64e7).astype(np.int64)).cast(
        pl.Datetime("ms", clock)
    )
    offsets = (moments.dt.base_utc_offset() + moments.dt.dst_offset()).dt.total_seconds()
    return np.ones_like(days), offsets.to_numpy().reshape(days.shape) / 86400


def is_weekend(local_days: Vector) -> Vector:
    """1 on Saturdays and Sundays, and else 0. The first day of 1970 was a Thursday."""
    return np.asarray((np.floor(local_days + _SLACK) + 3) % 7 >= 5, dtype=np.float64)
