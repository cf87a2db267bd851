"""A table as it was given, the limits on it, and how to speak of its parts."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from occamgp.errors import InputError

Floats = NDArray[np.float64]

MOST_COLUMNS = 16_384  # as in a spreadsheet
MOST_CATEGORIES = 100_000
MOST_BYTES = 2_000_000_000  # of a file, unpacked
MOST_CELLS = 250_000_000
# A call of Polars takes as long as Python needs for so many cells, which tells in wide tables.
FEW_CELLS = 1000


def folded(text: str) -> str:
    """What is left of a name or a category without its letter case and stray spaces."""
    return tidied(text).casefold()


def name_key(name: str) -> str:
    """As `folded`, and blind to underscores and to the mark before a commented header."""
    return folded(name.replace("_", " ")).removeprefix("# ")


def words_of(name: str) -> list[str]:
    """In lower case: "customerID", "Customer ID" and "customer_id" have the same two."""
    return re.findall(r"[^\W\d_]+|#", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def tidied(text: str) -> str:
    visible = text.replace("\u200b", "").replace("\ufeff", "")
    return " ".join(unicodedata.normalize("NFKC", visible).split())


def microseconds(spans: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Of durations or times of day: the whole microseconds, and the nanoseconds beyond them."""
    if spans.dtype in (pl.Time, pl.Duration("ns")):
        return spans.to_physical() // 1000, spans.to_physical() % 1000
    whole = spans.cast(pl.Duration("us")).to_physical()
    return whole, whole * 0


def duration_text(span: timedelta, nanoseconds: int) -> str:
    text = str(timedelta(span.days, span.seconds, span.microseconds))
    return f"{text}{'.000000' * ('.' not in text)}{nanoseconds:03}" if nanoseconds else text


def as_text(column: pl.Series) -> pl.Series:
    """Any column as a CSV file would have it."""
    if column.dtype == pl.String:
        return column
    if column.dtype == pl.Duration:
        whole, rest = microseconds(column)
        spans = zip(whole.cast(pl.Duration("us")), rest, strict=True)
        cells = [None if span is None else duration_text(span, more) for span, more in spans]
        return pl.Series(cells, dtype=pl.String)
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        cells = [None if cell is None else str(cell) for cell in column.to_list()]
        return pl.Series(cells, dtype=pl.String)
    text = column.cast(pl.String)
    if column.dtype == pl.Datetime:
        return text.str.replace(r"\.0+($|\+|-)", "${1}").str.strip_suffix(" 00:00:00")
    return text


def tally(text: pl.Series) -> dict[str, int]:
    """How often each text occurs, in the order in which they first do."""
    if len(text) <= FEW_CELLS:
        return {cell: count for cell, count in Counter(text.to_list()).items() if cell is not None}
    text = text.drop_nulls()
    return dict(zip(text.unique(maintain_order=True), text.unique_counts(), strict=True))


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def check_size(source: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns and the limit is {MOST_COLUMNS:,}; keep fewer, or "
            "transpose it if each column is an observation."
        )
    if rows * columns > MOST_CELLS:
        raise InputError(
            f"{source} is over the limit of {MOST_CELLS:,} cells; split it, or stream it."
        )


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user has said of a table; docs/tables.md explains each.

    `caller` decides how messages spell these options.
    """

    caller: Literal["command", "reader", "estimator"] = "estimator"
    sheet: str | None = None
    header_row: int | None = None
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    number_repeats: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("decimal", ("point", "comma")), ("dates", ("dmy", "mdy", "ymd"))):
            if (value := getattr(self, name)) not in (None, *choices):
                either = " or ".join(self.option(name, choice) for choice in choices)
                raise InputError(f"Unknown {self.option(name, str(value))}; use {either}.")
        if self.header_row is not None and not (
            type(self.header_row) is int and self.header_row > 0
        ):
            raise InputError(f"The header's row number counts from 1; got {self.header_row!r}.")

    def option(self, name: str, value: str | None = None) -> str:
        """An option as this caller would type it; a switch has no `value`."""
        if self.caller == "command":
            flag = "--" + name.replace("_", "-")
            return (
                flag if value is None else f"{flag} {value if value.isalnum() else quoted(value)}"
            )
        text = "True" if value is None else value if name == "header_row" else quoted(value)
        text = (
            f"{name}=[{text}]"
            if name in ("missing", "not_missing", "categorical")
            else f"{name}={text}"
        )
        in_reader = self.caller == "estimator" and name != "categorical"
        return f"read_table(..., {text})" if in_reader else text


@dataclass(frozen=True, kw_only=True)
class Table:
    """Columns of cells. Those from a text file or a sheet are all strings, as written.

    Attributes:
        names: "" for a column without one. They may repeat.
        lines: Each row's number in its file, if it has one there.
        origins: Otherwise its place from 0 in a longer table, if it is from one.
        delimiter: What separated the cells, which hints at the decimal mark.
        named: False for an array, whose `names` are made up.
        declared: The columns of numbers that their maker has marked as categories.
        notices: What the user should be told of how it was read; grows as it is.
    """

    source: str
    names: list[str]
    columns: list[pl.Series]
    lines: NDArray[np.int64] | None = None
    origins: range | NDArray[np.int64] | None = None
    header_line: int | None = None
    delimiter: str = ","
    named: bool = True
    declared: frozenset[int] = frozenset()
    notices: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.columns[0])

    def name(self, position: int) -> str:
        return self.names[position] or f"column {position + 1}"

    def row_number(self, row: int) -> str:
        if self.lines is not None:
            return str(self.lines[row])
        return f"{row if self.origins is None else self.origins[row]} counting from 0"

    def place(self, row: int, position: int) -> str:
        return f"{self.source}, row {self.row_number(row)}, column {quoted(self.name(position))}"

    @cached_property
    def _positions(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        exact: dict[str, list[int]] = {}
        loose: dict[str, list[int]] = {}
        for position in range(len(self.names)):
            exact.setdefault(self.name(position), []).append(position)
            loose.setdefault(name_key(self.name(position)), []).append(position)
        return exact, loose

    def matches(self, name: str) -> list[int]:
        """The columns with this name or, failing that, with it in another letter case."""
        return self._positions[0].get(name) or self._positions[1].get(name_key(name), [])

    def find_all(self, name: str, remedy: str) -> list[int]:
        if found := self.matches(name):
            return found
        loose = self._positions[1]
        (closest,) = difflib.get_close_matches(name_key(name), loose, n=1, cutoff=0.0)
        raise InputError(
            f"{self.source} has no column {quoted(name)}; the closest is "
            f"{quoted(self.name(loose[closest][0]))} (of {listed(self._positions[0])}). {remedy}"
        )

    def find(self, name: str, hints: Hints, remedy: str = "") -> int:
        """The one column of this name."""
        first, *others = self.find_all(name, remedy)
        if not others:
            return first
        where = "" if self.header_line is None else f", row {self.header_line}"
        numbers = ", ".join(str(position + 1) for position in [first, *others][:8])
        option = hints.option("number_repeats")
        keep = "" if hints.caller == "estimator" else f", or keep them all with {option}"
        raise InputError(
            f"{self.source}{where}: the name {quoted(name)} is repeated, in columns {numbers}. "
            f"Rename all but one{keep}."
        )


def too_large(source: str) -> InputError:
    return InputError(
        f"{source} is over the limit of {MOST_BYTES / 1e9:g} GB, unpacked; split it, or keep fewer "
        "columns."
    )
