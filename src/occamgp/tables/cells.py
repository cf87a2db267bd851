"""What a column of text says: numbers, dates, or just text. Doubt is an error, never a guess."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NoReturn

import polars as pl

from occamgp.errors import InputError
from occamgp.tables import dates, numbers
from occamgp.tables.table import Hints, Table, listed, quoted

MISSING = (
    *("", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "(null)", "\\n", "none"),
    *("nil", "missing", "(blank)", "?", ".", "..", "...", "-", "--", "---", "\u2013", "\u2014"),
    *("#n/a", "#na", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)
TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_SPACES = " \t\r\n\u00a0\u2009\u202f\u200b\u3000\ufeff"
_SAMPLE = 1000
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


@dataclass(frozen=True)
class Reading:
    """Typed values, and the decimal mark or the order of a date that it took to read them."""

    values: pl.Series
    convention: str | None = None


class Cells:
    """Reads the columns of one table, by position."""

    def __init__(self, table: Table, hints: Hints) -> None:
        self.table, self.hints = table, hints
        self._missing = {*MISSING, *(word.strip().lower() for word in hints.missing)}
        self._missing -= {word.strip().lower() for word in hints.not_missing}
        stated = numbers.parse(pl.Series(hints.missing, dtype=pl.String).str.strip_chars())
        self._missing_numbers = stated["point"].drop_nulls().to_list()

    def plain(self, position: int, levels: Collection[str] = ()) -> pl.Series:
        """The column with text stripped, and nulls for what is missing.

        No word among `levels`, or among those that a frame declares, counts as missing.
        """
        column = self.table.columns[position]
        if column.dtype.is_numeric():
            column = column.fill_nan(None) if column.dtype.is_float() else column
            return self._without_sentinels(column)
        if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
            return column
        text = column.cast(pl.String).str.strip_chars(_SPACES)
        words = self._missing - set(map(str.lower, levels)) if column.dtype == pl.String else {""}
        return text.set(text.str.to_lowercase().is_in(list(words)).fill_null(False), None)

    def _without_sentinels(self, values: pl.Series) -> pl.Series:
        if not self._missing_numbers:
            return values
        marked = values.cast(pl.Float64).is_in(self._missing_numbers).fill_null(False)
        return values.scatter(marked.arg_true(), None) if marked.any() else values

    def guess(self, position: int) -> Reading:
        """The column as whatever most of its cells are. A declared category stays text."""
        text = self.plain(position)
        if self.table.columns[position].dtype != pl.String:
            return Reading(text)
        present = text.drop_nulls()
        if present.is_empty():
            return Reading(text.cast(pl.Float64))
        sample = present.gather_every(1 + len(present) // _SAMPLE)
        if _mostly(
            sample,
            max((v.is_not_null() for v in numbers.parse(sample).values()), key=pl.Series.sum),
        ):
            return self._numbers(position, text, None, guessed=True)
        bare = map(dates.without_zone_abbreviation, sample)
        dated = [any(dates.parse(cell, order) is not None for order in _ORDERS) for cell in bare]
        if _mostly(sample, pl.Series(dated)):
            return self._dates(position, text, None, guessed=True)
        if (lower := text.str.to_lowercase()).drop_nulls().is_in(list(TRUTH)).all():
            return Reading(lower.replace_strict(TRUTH, return_dtype=pl.Boolean))
        return Reading(text)

    def numbers(self, position: int, convention: str | None = None) -> pl.Series:
        """Float64 values. `convention` settles numbers that could have either decimal mark."""
        column = self.plain(position)
        if column.dtype == pl.String:
            return self._numbers(position, column, convention).values
        if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
            self.require_empty(position, column, "a number")
            return pl.repeat(None, len(column), dtype=pl.Float64, eager=True)
        return column.cast(pl.Float64)

    def moments(self, position: int, convention: str | None) -> pl.Series:
        """Dates or times, if the column is text. `convention` is the order that dates must have."""
        column = self.plain(position)
        return (
            self._dates(position, column, convention).values
            if column.dtype == pl.String
            else column
        )

    def mention_missing_words(self, position: int, values: pl.Series) -> None:
        """Among text `values`, a word such as "None" may have been meant as a category."""
        given = self.table.columns[position]
        if not given.dtype == values.dtype == pl.String:
            return
        blanked = given.filter(values.is_null()).drop_nulls().str.strip_chars(_SPACES)
        if words := [word for word in blanked.unique(maintain_order=True) if word]:
            self.table.notices.append(
                f"In column {quoted(self.table.name(position))}, read as missing: {listed(words)}. "
                f"To keep one as a category: {self.hints.option('not_missing', words[0])}."
            )

    def require_empty(self, position: int, values: pl.Series, expected: str) -> None:
        for row in values.is_not_null().arg_true()[:1]:
            cell = quoted(str(self.table.columns[position][row : row + 1].to_list()[0]))
            place = self.table.place(row, position)
            raise InputError(f"{place}: {cell} is not {expected}; convert the column.")

    def _refuse_stray(
        self, position: int, text: pl.Series, failed: pl.Series, expected: str, guessed: bool
    ) -> NoReturn:
        option, name, rows = self.hints.option, self.table.name(position), failed.arg_true()
        remedies = [f"read it as missing with {option('missing', text[rows[0]])}"]
        if rows.to_list() == [0]:
            remedies.insert(0, "delete the row if it gives units")
        if guessed:
            remedies.append(f"make the column a category with {option('categorical', name)}")
        if guessed and self.hints.caller == "command":
            remedies.append(f"leave it out with {option('ignore', name)}")
        others = f" (nor are {len(rows) - 1:,} more cells)" if len(rows) > 1 else ""
        raise InputError(
            f"{self.table.place(rows[0], position)}: {quoted(text[rows[0]])} is not {expected}"
            f"{others}. Correct it, or {', or '.join(remedies)}."
        )

    @cached_property
    def _proven_decimal(self) -> str | None:
        """The decimal mark of all the columns that can have only one."""
        proven = set()
        for position, column in enumerate(self.table.columns):
            if column.dtype == pl.String:
                sample = self.plain(position).drop_nulls().head(_SAMPLE)
                fitting = [mark for mark, v in numbers.parse(sample).items() if not v.has_nulls()]
                proven |= set(fitting) if len(fitting) == 1 else set()
        return proven.pop() if len(proven) == 1 else None

    def _numbers(
        self, position: int, text: pl.Series, convention: str | None, *, guessed: bool = False
    ) -> Reading:
        found, stated = numbers.parse(text), self.hints.decimal
        if stated is not None:
            found = {stated: found[stated] if stated in found else numbers.parse_as(text, stated)}
        fitting = {mark: v for mark, v in found.items() if v.null_count() == text.null_count()}
        if not fitting:
            mark = min(found, key=lambda mark: found[mark].null_count())
            failed = found[mark].is_null() & text.is_not_null()
            otherwise = numbers.parse(text.filter(failed).head(1)).values()
            marked = f" with a decimal {mark}" * any(not each.has_nulls() for each in otherwise)
            self._refuse_stray(position, text, failed, "a number" + marked, guessed)
        if (percent := text.str.contains("%", literal=True)).any():
            for row in (~percent & (next(iter(fitting.values())) != 0)).arg_true()[:1]:
                raise InputError(
                    f"{self.table.place(row, position)}: {quoted(text[row])} has no % sign, though "
                    "other cells have. Give all of them one, or none."
                )
        if len(fitting) == 1:
            (mark,) = fitting
        elif (differ := fitting["point"].ne_missing(fitting["comma"])).any():
            mark = self._settle_decimal(position, text, differ.arg_true()[0], convention)
        else:
            return Reading(self._without_sentinels(fitting["point"]))
        return Reading(self._without_sentinels(fitting[mark]), mark)

    def _settle_decimal(
        self, position: int, text: pl.Series, row: int, convention: str | None
    ) -> str:
        """For a column in which every number is like 1,234 or every one like 1.234."""
        delimiter, cell, place = self.table.delimiter, text[row], self.table.place(row, position)
        proven = self._proven_decimal
        votes: set[str | None]
        if delimiter == "," and "." in cell:
            votes = {"point"} if convention == "point" else {"point", proven}
        elif delimiter == ";" and proven == "comma":
            votes = {proven}
        else:
            votes = {proven, convention}
        if not (votes := votes - {None}) and (
            delimiter == "," or (delimiter != ";" and "." in cell)
        ):
            votes = {"point"}
        mark = votes.pop() if len(votes) == 1 else None
        point, comma = (self.hints.option("decimal", mark) for mark in ("point", "comma"))
        if mark is None:
            raise InputError(
                f"{place}: {quoted(cell)} may have a decimal mark or a thousands separator. Say "
                f"which mark is the decimal one, with {point} or {comma}."
            )
        if ("," if mark == "point" else ".") in cell:
            other = comma if mark == "point" else point
            self.table.notices.append(
                f"{place}: {quoted(cell)} is read as thousands; if not, use {other}."
            )
        return mark

    def _dates(
        self, position: int, text: pl.Series, convention: str | None, *, guessed: bool = False
    ) -> Reading:
        cells = text.to_list()
        distinct = [cell for cell in dict.fromkeys(cells) if cell is not None]
        order = self._order(
            position, cells, list(filter(dates.depends_on_order, distinct)), convention
        )
        meaning = {cell: dates.parse(cell, order or "ymd") for cell in distinct}
        kinds = pl.Series([_kind(meaning.get(cell)) for cell in cells], dtype=pl.String)
        usual = min(kinds.drop_nulls().mode(), default="a date or a time")
        if (failed := kinds.ne_missing(usual) & text.is_not_null()).any():
            expected, cell = usual, text[failed.arg_true()[0]]
            if dates.without_zone_abbreviation(cell) != cell:
                expected = "a date with a clear time zone, such as +01:00 or Europe/Paris"
            if order and (other := [each for each in _ORDERS if dates.parse(cell, each)]):
                option = self.hints.option("dates", other[0])
                expected += f", {_ORDERS[order]} (if all dates are like it, use {option})"
            self._refuse_stray(position, text, failed, expected, guessed)
        self._check_century(position, cells, meaning)
        if distinct and all(map(dates.could_be_month_and_day, distinct)):
            place, cell = self.table.place(cells.index(distinct[0]), position), quoted(distinct[0])
            self.table.notices.append(f"{place}: {cell} is read as a month and a year, not a day.")
        return Reading(pl.Series([meaning.get(cell) for cell in cells]), order)

    def _order(
        self, position: int, cells: list[str | None], open_: list[str], convention: str | None
    ) -> str | None:
        """The order of day, month and year in the cells that leave it `open_`, if there are any."""
        if not open_ or self.hints.dates or convention:
            return (self.hints.dates or convention) if open_ else None
        read = {order: [dates.parse(cell, order) for cell in open_] for order in _ORDERS}
        order = min(read, key=lambda order: read[order].count(None))
        place = self.table.place(cells.index(open_[0]), position)
        option, mark = self.hints.option, open_[0].lstrip("0123456789")[0]
        rivals = [other for other in _ORDERS if other != order and None not in read[other]]
        # Nobody writes dots with the month first, and a short year is first only with dashes.
        for rival in (r for r in rivals if (mark == "-" if r == "ymd" else mark != ".")):
            for cell, one, other in zip(open_, read[order], read[rival], strict=True):
                if one != other:
                    raise InputError(
                        f"{self.table.place(cells.index(cell), position)}: the date {quoted(cell)} "
                        f"may be {_ORDERS[order]} or {_ORDERS[rival]}, and no other row tells. Say "
                        f"which, with {option('dates', order)} or {option('dates', rival)}."
                    )
        otherwise = f"; if not, use {option('dates', rivals[0])}" if rivals else ""
        self.table.notices.append(
            f"{place}: dates such as {quoted(open_[0])} are read {_ORDERS[order]}{otherwise}."
        )
        return order

    def _check_century(
        self, position: int, cells: list[str | None], meaning: dict[str, dates.Moment | None]
    ) -> None:
        years = {
            moment.year: cell
            for cell, moment in meaning.items()
            if isinstance(moment, datetime) and moment.year > 2049 and dates.has_short_year(cell)
        }
        for year, cell in years.items():
            raise InputError(
                f"{self.table.place(cells.index(cell), position)}: the year of {quoted(cell)} may "
                f"be {year - 100} or {year}. Write years with four digits."
            )


def _kind(moment: dates.Moment | None) -> str | None:
    if isinstance(moment, datetime):
        return "a date with a time zone" if moment.tzinfo else "a date without a time zone"
    return "a time" if isinstance(moment, timedelta) else None


def _mostly(sample: pl.Series, fits: pl.Series) -> bool:
    """Whether half of the cells fit or, as when one word repeats, most of the distinct ones."""
    distinct = sample.filter(fits).n_unique()
    return 2 * int(fits.sum()) >= len(sample) or (distinct > 2 and 2 * distinct > sample.n_unique())
