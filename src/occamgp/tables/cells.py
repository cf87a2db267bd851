"""What a column of text says: numbers, dates, or just text. Doubt is an error, never a guess."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.tables import numbers, sentinels
from occamgp.tables.date_columns import DateColumn
from occamgp.tables.number_columns import Notation, Parsed, need_units, one_unit, settle_decimal
from occamgp.tables.table import Floats, Hints, Table, as_text, counted, listed, quoted, tally

MISSING = (
    *("", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "(null)", "\\n", "none"),
    *("nil", "missing", "(blank)", "?", ".", "..", "...", "-", "--", "---", "\u2013", "\u2014"),
    *("#n/a", "#na", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)
TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_SPACES = " \t\r\n\u00a0\u2009\u202f\u200b\u3000\ufeff"
# Spellings of a gap that are also names, the likelier to be one first.
_ALSO_NAMES = ("none", "nil", "na")
_NUMERAL = re.compile(r"(?i)\d|∞|^\W?inf")
_DASHES = ["-", "\u2013", "\u2014"]
_SAMPLE, _FEW_LEVELS, _BATCH_CELLS = 1000, 20, 2**15


@dataclass(frozen=True)
class Reading:
    values: pl.Series
    notation: Notation = field(default_factory=Notation)


@dataclass(frozen=True)
class _Batch:
    """Polars takes as long for 20 cells as for 1,000, so short columns go through it together."""

    text: pl.Series

    @cached_property
    def parsed(self) -> Parsed:
        return Parsed.of(self.text)


class Cells:
    """Reads the columns of one table, by position."""

    def __init__(self, table: Table, hints: Hints) -> None:
        self.table, self.hints = table, hints
        self._stated = {word.strip().lower() for word in hints.missing}
        self._genuine = {word.strip().lower() for word in hints.not_missing}
        self._missing = {*MISSING, *self._stated} - self._genuine
        self._missing_numbers = _plain_numbers(self._stated)
        self._genuine_numbers = _plain_numbers(self._genuine)
        self._batches: dict[int, tuple[_Batch, int]] = {}

    def plain(self, position: int, levels: Collection[str] = ()) -> pl.Series:
        """The column with text stripped, and nulls for what is missing.

        No word among `levels`, or among those that a frame declares, counts as missing.
        """
        kind = (column := self.table.columns[position]).dtype
        if kind.is_numeric():
            if kind.is_float() and np.isnan(column.to_numpy()).any():
                column = column.fill_nan(None)
            return self._without_sentinels(column)
        if kind not in (pl.String, pl.Categorical, pl.Enum):
            return column
        words = self._missing - set(map(str.lower, levels)) if kind == pl.String else {""}
        if kind != pl.String or words != self._missing:
            return _stripped(column.cast(pl.String), words)
        batch, start = self._batch_of(position)
        return batch.text.slice(start, len(column))

    def _batch_of(self, position: int) -> tuple[_Batch, int]:
        """Some columns of text end to end, and where this one starts among them."""
        if position not in self._batches:
            columns, rows = self.table.columns, len(self.table)
            ahead = range(position + 1, min(len(columns), position + _BATCH_CELLS // rows))
            chosen = [position, *(i for i in ahead if columns[i].dtype == pl.String)]
            text = pl.concat([columns[i] for i in chosen], rechunk=True)
            batch = _Batch(_stripped(text, self._missing))
            self._batches = {i: (batch, number * rows) for number, i in enumerate(chosen)}
        return self._batches[position]

    def parsed_at(self, position: int) -> Parsed:
        if self.table.columns[position].dtype != pl.String:
            return Parsed.of(self.plain(position))
        batch, start = self._batch_of(position)
        return batch.parsed.part(start, len(self.table))

    def _without_sentinels(self, values: pl.Series) -> pl.Series:
        if not self._missing_numbers:
            return values
        marked = np.isin(values.cast(pl.Float64).to_numpy(), self._missing_numbers)
        return values.clone().scatter(marked.nonzero()[0], None) if marked.any() else values

    def _gaps(self, position: int, values: pl.Series) -> list[str]:
        """How the column spells the cells that are missing among its `values`."""
        given = self.table.columns[position]
        if values.null_count() == given.null_count():
            return []
        blanked = tally(as_text(given.filter(values.is_null())))
        return list(dict.fromkeys(cell.strip(_SPACES) for cell in blanked))

    def labels(self, position: int) -> pl.Series:
        """As `plain`, for categories. Beside gaps that are spelled otherwise, "NA" is a name."""
        column, text = self.table.columns[position], self.plain(position)
        if column.dtype != pl.String or not text.has_nulls():
            return text
        words = {*map(str.lower, self._gaps(position, text)), *[""] * column.has_nulls()}
        words -= self._stated
        names = [word for word in _ALSO_NAMES if word in words]
        return self.plain(position, names[:1]) if len(words) == 2 else text

    def guess(self, position: int) -> Reading:
        """The column as whatever most of its cells are. A declared category stays text."""
        text = self.plain(position)
        if self.table.named and (reading := self._digits_as_dates(position, text)):
            return reading
        if self.table.columns[position].dtype != pl.String:
            return Reading(text)
        if not text.count():
            return Reading(text.cast(pl.Float64))
        sample = text
        if len(text) > _SAMPLE:
            sample = text.drop_nulls().gather_every(1 + text.count() // _SAMPLE)
        words = [cell for cell in sample.to_list() if cell is not None]
        if any(map(_NUMERAL.search, words)) and (found := self._numeric(position, text, sample)):
            return found
        if words[0].lower() in TRUTH and all(cell.lower() in TRUTH for cell in tally(text)):
            return Reading(text.str.to_lowercase().replace_strict(TRUTH, return_dtype=pl.Boolean))
        return Reading(self.labels(position))

    def _numeric(self, position: int, text: pl.Series, sample: pl.Series) -> Reading | None:
        """The column as numbers or dates, if that is what most of the `sample` are."""
        parsed = self.parsed_at(position) if sample is text else Parsed.of(sample)
        if parsed.fitting and not parsed.has_unit.any():
            return self._numbers(position, None, guessed=True)
        sample, present = sample.drop_nulls(), parsed.present
        numeric = ~min(map(parsed.failed, parsed.by_mark), key=np.sum)[present]
        if _mostly(sample, pl.Series(numeric & ~parsed.has_unit[present])):
            return self._numbers(position, None, guessed=True)
        if _mostly(sample, DateColumn.could_hold(sample)):
            return self._dates(position, text, None, guessed=True)
        try:
            if _mostly(sample, pl.Series(numeric)):
                return self._numbers(position, None, guessed=True)
        except InputError as error:
            # A few that repeat, such as "500 mg", "1 g" and "placebo", serve as categories.
            few = text.drop_nulls().n_unique() <= min(_FEW_LEVELS, text.count() // 2)
            if not few and numbers.are_amounts(sample):
                option = self.hints.option("categorical", self.table.name(position))
                hint = f" If they are codes, use {option}." * (option not in str(error))
                raise InputError(f"{error}{hint}") from None
        return None

    def numbers(self, position: int, like: Notation | None = None) -> pl.Series:
        """Float64 values, read `like` those of the training rows if there were any."""
        if self.table.columns[position].dtype in (pl.String, pl.Categorical, pl.Enum):
            return self._numbers(position, like).values
        column = self.plain(position)
        if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
            self.require_empty(position, column, "a number")
            return pl.repeat(None, len(column), dtype=pl.Float64, eager=True)
        return column.cast(pl.Float64)

    def usual_range(self, values: Floats) -> list[float] | None:
        return sentinels.usual_range(values, self._genuine_numbers)

    def codes_for_gaps(
        self, position: int, values: Floats, usual: list[float] | None
    ) -> np.ndarray:
        """(N,) which of a column's `values` are such as -999, and beyond the `usual_range`."""
        if (found := sentinels.found_in(values, usual, self._genuine_numbers)).any():
            code = f"{values[found][0]:.9g}"
            remedy = self.hints.option("not_missing", code)
            if self.hints.caller == "estimator":
                remedy = "pass a NumPy array, which is taken as it is"
            self.table.notices.append(
                f"In column {quoted(self.table.name(position))}, {code} lies far outside the other "
                f"values and is read as missing ({counted(int(found.sum()), 'row')}). To keep it: "
                f"{remedy}."
            )
        return found

    def moments(self, position: int, convention: str | None) -> pl.Series:
        """Dates or times, if the column is text. `convention` is the order that dates must have."""
        column = self.plain(position)
        if column.dtype.is_numeric() or column.dtype == pl.String:
            text = DateColumn.spelled_out(column, "day" if convention else "month")
            if column.dtype == pl.String or not text.str.contains(r"^-?[\d.e+]*$").any():
                return self._dates(position, text, convention).values
        return column

    def mention_missing_words(self, position: int, values: pl.Series) -> None:
        """Among text `values`, a word such as "None" may have been meant as a category."""
        given = self.table.columns[position]
        if not given.dtype == values.dtype == pl.String:
            return
        if words := [word for word in self._gaps(position, values) if word]:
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
        cell = as_text(self.plain(position).slice(rows[0], 1))[0] or text[rows[0]]  # as written
        remedies = [f"read it as missing with {option('missing', cell)}"]
        if rows.to_list() == [0]:
            remedies.insert(0, "delete the row if it gives units")
        if guessed:
            remedies.append(f"make the column a category with {option('categorical', name)}")
        if guessed and self.hints.caller == "command":
            remedies.append(f"leave it out with {option('ignore', name)}")
        others = f" (nor are {len(rows) - 1:,} more cells)" if len(rows) > 1 else ""
        raise InputError(
            f"{self.table.place(rows[0], position)}: {quoted(cell)} is not {expected}"
            f"{others}. Correct it, or {', or '.join(remedies)}."
        )

    @cached_property
    def _proven_decimal(self) -> str | None:
        """The decimal mark of all the columns that can have only one."""
        heads = [column.head(_SAMPLE) for column in self.table.columns if column.dtype == pl.String]
        sample = Cells(replace(self.table, columns=heads), self.hints)
        fitting = (sample.parsed_at(position).fitting for position in range(len(heads)))
        proven = {marks[0] for marks in fitting if len(marks) == 1}
        return proven.pop() if len(proven) == 1 else None

    def _with_zeros(self, position: int, like: Notation | None) -> tuple[Parsed, bool]:
        """As `parsed_at`, with any dashes that are zeros as such; and whether they are."""
        parsed, stated = self.parsed_at(position), "-" in self._genuine
        if "-" in self._stated or (parsed.present.all() and not stated):
            return parsed, False
        if not stated and set(self._gaps(position, parsed.text)).isdisjoint(_DASHES):
            return parsed, False
        given = as_text(self.table.columns[position])
        dashes = given.str.strip_chars(_SPACES).is_in(_DASHES).fill_null(False)
        if not (stated or (like is not None and like.dash_is_zero)):
            if not numbers.dash_is_zero(given):
                return parsed, False
            self.table.notices.append(
                f"{self.table.place(dashes.arg_true()[0], position)}: a dash is read as zero, as "
                f"in accounts; if it is a gap, use {self.hints.option('missing', '-')}."
            )
        return Parsed.of(parsed.text.set(dashes, "0")), True

    def _numbers(self, position: int, like: Notation | None, *, guessed: bool = False) -> Reading:
        parsed, zeros = self._with_zeros(position, like)
        text, by_mark = parsed.text, parsed.by_mark
        allowed = [self.hints.decimal] if self.hints.decimal else list(by_mark)
        if not (fitting := [mark for mark in parsed.fitting if mark in allowed]):
            mark = min(allowed, key=lambda mark: int(parsed.failed(mark).sum()))
            first = (failed := parsed.failed(mark)).argmax()
            otherwise = any(not np.isnan(values[first]) for values in by_mark.values())
            expected = "a number" + f" with a decimal {mark}" * otherwise
            self._refuse_stray(position, text, pl.Series(failed), expected, guessed)
        values, unit, convention = by_mark[fitting[0]], None, None
        if parsed.has_unit.any():
            worded = parsed.has_unit & ~numbers.are_symbols(numbers.units(text)).to_numpy()
            if like is None and 0 < worded.sum() < np.sum(~worded & need_units(values)):
                self._refuse_stray(position, text, pl.Series(worded), "a plain number", guessed)
            unit = one_unit(self.table, position, text, values, like)
        if len(fitting) == 1:
            (convention,) = fitting
        elif (differ := (by_mark["point"] != by_mark["comma"]) & parsed.present).any():
            before = None if like is None else like.convention
            doubt = position, text, int(differ.argmax())
            convention = settle_decimal(
                self.table, self.hints, *doubt, self._proven_decimal, before
            )
            values = by_mark[convention]
        notation = Notation(convention=convention, unit=unit, dash_is_zero=zeros)
        return Reading(self._without_sentinels(pl.Series(values, nan_to_null=True)), notation)

    def _digits_as_dates(self, position: int, column: pl.Series) -> Reading | None:
        if (text := DateColumn.of_digits(column, self.table.name(position))) is None:
            return None
        reading, row = self._dates(position, text, None, guessed=True), text.is_not_null().arg_max()
        assert row is not None
        self.table.notices.append(
            f"Column {quoted(self.table.name(position))} is read as dates: "
            f"{str(column[row]).removesuffix('.0')} is {reading.values[row]:%d %B %Y}."
        )
        return reading

    def _dates(
        self, position: int, text: pl.Series, convention: str | None, *, guessed: bool = False
    ) -> Reading:
        column = DateColumn(self.table, self.hints, position, text, convention)
        if stray := column.strays():
            self._refuse_stray(position, text, *stray, guessed)
        return Reading(column.values(), Notation(convention=column.order))


def _stripped(text: pl.Series, missing: Collection[str]) -> pl.Series:
    cell = pl.first().str.strip_chars(_SPACES)
    kept = pl.when(~cell.str.to_lowercase().is_in(list(missing))).then(cell)
    return text.to_frame().select(kept).to_series()


def _plain_numbers(words: Collection[str]) -> list[float]:
    if not words:
        return []
    text = pl.Series(list(words), dtype=pl.String)
    return numbers.parse(text)["point"].filter(numbers.units(text).is_null()).drop_nulls().to_list()


def _mostly(sample: pl.Series, fits: pl.Series) -> bool:
    """Whether half of the cells fit or, as when one word repeats, most of the distinct ones."""
    if 2 * int(fits.sum()) >= len(sample):
        return True
    distinct = sample.filter(fits).n_unique()
    return distinct > 2 and 2 * distinct > sample.n_unique()
