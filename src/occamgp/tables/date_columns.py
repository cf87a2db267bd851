"""A whole column of dates or times: the order of their parts, and the signs of a misreading."""

import re
from datetime import datetime, timedelta

import polars as pl

from occamgp.errors import InputError
from occamgp.tables import dates
from occamgp.tables.table import Hints, Table, quoted, words_of
from occamgp.tables.zones import MOST_CHECKED, zone_of

_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_OF_DATES = {"date", "dt", "datum", "fecha", "yymmdd", "ddmmyy", "mmddyy", "yyyymmdd"}
_OF_MONTHS = {"month", "period", "ym", "yearmonth", "yyyymm"}
_OF_OTHER_PERIODS = {"week", "wk", "yyyyww", "quarter", "qtr"}
_OF_CODES = {"id", "code", "zip", "phone"}
_DIGITS, _SAMPLE = r"\d{5,14}([ _]\d+|\.0)?", 1000
# How many different numbers must pass for dates before that is no chance. About one number in
# thirty with the right first digits is a day, and one in eight a month.
_FEWEST_DAYS, _FEWEST_MONTHS = 3, 6


class DateColumn:
    """The `text` of the column at this `position`. A `convention` is the order it must have."""

    def __init__(
        self, table: Table, hints: Hints, position: int, text: pl.Series, convention: str | None
    ) -> None:
        self._table, self._hints, self._position, self._text = table, hints, position, text
        self._cells = text.to_list()
        distinct = [cell for cell in dict.fromkeys(self._cells) if cell is not None]
        self._ambiguous = list(filter(dates.depends_on_order, distinct))
        self.order = (hints.dates or convention or self._found_order()) if self._ambiguous else None
        self._meaning = {cell: dates.parse(cell, self.order or "ymd") for cell in distinct}

    @staticmethod
    def could_hold(text: pl.Series) -> pl.Series:
        """Which cells are dates or times, in some order."""
        bare = map(dates.without_zone_abbreviation, text)
        found = [any(dates.parse(cell, order) is not None for order in _ORDERS) for cell in bare]
        return pl.Series(found, dtype=pl.Boolean)

    @staticmethod
    def spelled_out(column: pl.Series, six_digits: str | None) -> pl.Series:
        """Text or numbers, with separators in the dates that are digits alone."""
        return dates.with_separators(column.cast(pl.String), six_digits)

    @classmethod
    def of_digits(cls, column: pl.Series, name: str) -> pl.Series | None:
        """`spelled_out`, if the column's numbers are dates such as 20240331."""
        if not (column.dtype.is_numeric() or column.dtype == pl.String):
            return None
        head = [str(cell) for cell in column.head(3).to_list() if cell is not None]
        head = head or column.drop_nulls().head(3).cast(pl.String).to_list()
        if not any(re.fullmatch(_DIGITS, cell) for cell in head):  # which is quick, for wide tables
            return None
        words = set(words_of(name))
        named = bool(words & _OF_DATES or words == {"day"})
        sample = column.drop_nulls().unique(maintain_order=True)
        sample = sample.gather_every(1 + len(sample) // _SAMPLE).cast(pl.String)
        digits = sample.filter(sample.str.contains(f"^{_DIGITS}$"))
        if words & _OF_CODES and not named:
            return None
        forms: dict[str | None, int] = {None: 1 if named else _FEWEST_DAYS}
        if not words & _OF_OTHER_PERIODS:
            if named or words & _OF_MONTHS:
                forms["month"] = 1
            elif digits.str.head(4).n_unique() > 1 and digits.str.contains(r"^\d{4}12").any():
                forms["month"] = _FEWEST_MONTHS  # lots and quarters do not run to December and on
        # Five digits alone are likelier a spreadsheet's count of days.
        if named and digits.str.contains(r"^\d{6}").any():
            forms["day"] = len(sample)
        for six_digits, fewest in forms.items():
            dated = cls.could_hold(cls.spelled_out(digits, six_digits)).sum()
            # A few strays do not make them numbers again; they are refused by name.
            if dated >= max(fewest, (0.9 if named else 0.98) * len(sample)):
                return cls.spelled_out(column, six_digits)
        return None

    def _place(self, cell: str) -> str:
        return self._table.place(self._cells.index(cell), self._position)

    def _found_order(self) -> str:
        cells, option = self._ambiguous, self._hints.option
        read = {order: [dates.parse(cell, order) for cell in cells] for order in _ORDERS}
        order = min(read, key=lambda order: read[order].count(None))
        mark = cells[0].lstrip("0123456789")[0]
        others = [other for other in _ORDERS if other != order and None not in read[other]]
        # Nobody writes dots with the month first, and a short year is first only with dashes.
        for alternative in (r for r in others if (mark == "-" if r == "ymd" else mark != ".")):
            for cell, one, other in zip(cells, read[order], read[alternative], strict=True):
                if one != other:
                    raise InputError(
                        f"{self._place(cell)}: the date {quoted(cell)} may be {_ORDERS[order]} or "
                        f"{_ORDERS[alternative]}, and no other row tells. Say which, with "
                        f"{option('dates', order)} or {option('dates', alternative)}."
                    )
        otherwise = f"; if not, use {option('dates', others[0])}" if others else ""
        self._table.notices.append(
            f"{self._place(cells[0])}: dates such as {quoted(cells[0])} are read "
            f"{_ORDERS[order]}{otherwise}."
        )
        return order

    def strays(self) -> tuple[pl.Series, str] | None:
        """Which cells are not of the usual kind, if any, and what the first should be."""
        kinds = pl.Series([_kind(self._meaning.get(c)) for c in self._cells], dtype=pl.String)
        expected = min(kinds.drop_nulls().mode(), default="a date or a time")
        if not (failed := kinds.ne_missing(expected) & self._text.is_not_null()).any():
            return None
        cell = self._text[failed.arg_true()[0]]
        if dates.without_zone_abbreviation(cell) != cell:
            expected = "a date with a clear time zone, such as +01:00 or Europe/Paris"
        if self.order and (other := [each for each in _ORDERS if dates.parse(cell, each)]):
            option = self._hints.option("dates", other[0])
            expected += f", {_ORDERS[self.order]} (if all dates are like it, use {option})"
        return failed, expected

    def values(self) -> pl.Series:
        """Of a column without `strays`."""
        days = {cell: day for cell, day in self._meaning.items() if isinstance(day, datetime)}
        self._check_century(days)
        self._check_half_swapped(days)
        if days and all(map(dates.could_be_month_and_day, days)):
            cell = next(iter(days))
            self._table.notices.append(
                f"{self._place(cell)}: {quoted(cell)} is read as a month and a year, not a day."
            )
        found = pl.Series([self._meaning.get(cell) for cell in self._cells])
        if getattr(found.dtype, "time_zone", None):
            some = list(days)[:: 1 + len(days) // MOST_CHECKED]
            written = [dates.as_written(cell, self.order or "ymd") for cell in some]
            return found.dt.convert_time_zone(zone_of(written))
        if found.dtype == pl.Duration and any(map(dates.nanoseconds, self._meaning)):
            more = pl.Series([dates.nanoseconds(cell or "") for cell in self._cells])
            return found.cast(pl.Duration("ns")) + more.cast(pl.Duration("ns"))
        return found

    def _check_century(self, days: dict[str, datetime]) -> None:
        for cell, day in days.items():
            if day.year > 2049 and dates.has_short_year(cell):
                raise InputError(
                    f"{self._place(cell)}: the year of {quoted(cell)} may be {day.year - 100} or "
                    f"{day.year}. Write years with four digits."
                )

    def _check_half_swapped(self, days: dict[str, datetime]) -> None:
        """A spreadsheet that expects the other order converts just the first 12 days of a month."""
        left = [days[cell] for cell in self._ambiguous if cell in days]
        converted = {cell: day for cell, day in days.items() if not dates.depends_on_order(cell)}
        if not left or min(day.day for day in left) <= 12:
            return
        changed = [cell for cell, day in converted.items() if day.day != day.month]
        if changed and max(day.day for day in converted.values()) <= 12:
            raise InputError(
                f"{self._place(changed[0])}: a spreadsheet seems to have swapped day and month in "
                f"dates such as {quoted(changed[0])}, and left those that it could not swap, such "
                f"as {quoted(self._ambiguous[0])}, as text. Use the original file, or import it "
                "again with the right order of day and month."
            )


def _kind(moment: dates.Moment | None) -> str | None:
    if isinstance(moment, datetime):
        return "a date with a time zone" if moment.tzinfo else "a date without a time zone"
    return "a time" if isinstance(moment, timedelta) else None
