"""A whole column of numbers: its decimal mark and its unit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from occamgp.errors import InputError
from occamgp.tables import numbers, sentinels
from occamgp.tables.table import Floats, Hints, Table, quoted


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a column was written, so that later rows are read likewise.

    Attributes:
        convention: The decimal mark, or the order of a date's parts.
        unit: What stood beside each number, such as "kg" or "$".
        dash_is_zero: Whether a lone dash is zero, as in accounts, and not a missing value.
        usual: The limits beyond which a code such as -999 is a missing value.
    """

    convention: str | None = None
    unit: str | None = None
    dash_is_zero: bool = False
    usual: list[float] | None = None


@dataclass(frozen=True)
class Parsed:
    """Stripped cells (N,). `by_mark` has their values with each decimal mark, or else NaN."""

    text: pl.Series
    present: NDArray[np.bool_]
    has_unit: NDArray[np.bool_]
    by_mark: dict[str, Floats]

    @classmethod
    def of(cls, text: pl.Series) -> "Parsed":
        by_mark = {mark: values.to_numpy() for mark, values in numbers.parse(text).items()}
        has_unit = numbers.units(text).is_not_null().to_numpy()
        return cls(text, text.is_not_null().to_numpy(), has_unit, by_mark)

    def part(self, start: int, count: int) -> "Parsed":
        rows = slice(start, start + count)
        by_mark = {mark: values[rows] for mark, values in self.by_mark.items()}
        return Parsed(
            self.text.slice(start, count), self.present[rows], self.has_unit[rows], by_mark
        )

    def failed(self, mark: str) -> NDArray[np.bool_]:
        return np.isnan(self.by_mark[mark]) & self.present

    @cached_property
    def fitting(self) -> list[str]:
        """The marks with which every cell is a number."""
        return [mark for mark in self.by_mark if not self.failed(mark).any()]


def need_units(values: Floats) -> NDArray[np.bool_]:
    """Zero has none, and nor has a code for a gap."""
    return (np.abs(values) > 0) & ~(sentinels.could_be(values) & (values < 0))


def one_unit(
    table: Table, position: int, text: pl.Series, values: Floats, like: Notation | None
) -> str | None:
    """The one unit of a column of numbers. Only zero, or a sum of money, may go without."""
    found = numbers.units(text)
    place, first = table.place, found.is_not_null().arg_true()[0]
    unit: str = found[first]
    is_symbol, whose = numbers.are_symbols(found)[first], f"row {table.row_number(first)} is"
    if like is not None and like.unit is not None:
        unit, whose = like.unit, "the training rows were"
    elif like is not None and not is_symbol:
        raise InputError(
            f"{place(first, position)}: {quoted(text[first])} has a unit, and the training "
            "rows had none. Give the number alone, in the same unit as theirs."
        )
    key = numbers.unit_key(unit)
    others = [each for each in found.drop_nulls().unique() if numbers.unit_key(each) != key]
    for row in found.is_in(others).arg_true()[:1]:
        raise InputError(
            f"{place(row, position)}: the units are mixed, as {quoted(text[row])} is in "
            f"{quoted(found[row])} and {whose} in {quoted(unit)}. Convert them to one."
        )
    if unit == "%" or not is_symbol:
        lacking = found.is_null().to_numpy() & need_units(values)
        for row in np.flatnonzero(lacking)[:1].tolist():
            raise InputError(
                f"{place(row, position)}: {quoted(text[row])} has no "
                f"{'% sign' if unit == '%' else 'unit'}, though {quoted(text[first])} has. "
                "Give all of them one, or none."
            )
    if like is None and not is_symbol:
        name = quoted(table.name(position))
        table.notices.append(f"Column {name} is read as numbers, in {quoted(unit)}.")
    return unit


def settle_decimal(
    table: Table,
    hints: Hints,
    position: int,
    text: pl.Series,
    row: int,
    proven: str | None,
    convention: str | None,
) -> str:
    """For a column in which every number is like 1,234 or every one like 1.234.

    `proven` is the mark of the other columns, and `convention` that of the training rows.
    """
    delimiter, cell, place = table.delimiter, text[row], table.place(row, position)
    votes: set[str | None]
    if delimiter == "," and "." in cell:
        votes = {"point"} if convention == "point" else {"point", proven}
    elif delimiter == ";" and proven == "comma":
        votes = {proven}
    else:
        votes = {proven, convention}
    if not (votes := votes - {None}) and (delimiter == "," or (delimiter != ";" and "." in cell)):
        votes = {"point"}
    mark = votes.pop() if len(votes) == 1 else None
    point, comma = (hints.option("decimal", mark) for mark in ("point", "comma"))
    if mark is None:
        raise InputError(
            f"{place}: {quoted(cell)} may have a decimal mark or a thousands separator. Say "
            f"which mark is the decimal one, with {point} or {comma}."
        )
    if ("," if mark == "point" else ".") in cell:
        other = comma if mark == "point" else point
        table.notices.append(f"{place}: {quoted(cell)} is read as thousands; if not, use {other}.")
    return mark
