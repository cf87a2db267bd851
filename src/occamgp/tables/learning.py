"""Finding out from the training rows what each input column is."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.tables import categories
from occamgp.tables.cells import Cells
from occamgp.tables.layout import CATEGORY, NUMBER, UNUSED, Column, Layout, temporal_kind
from occamgp.tables.numbering import numbers_the_rows
from occamgp.tables.places import with_longitude
from occamgp.tables.spellings import SpellingTest
from occamgp.tables.table import MOST_CATEGORIES, Floats, as_text, quoted, tally, tidied

_MEASUREMENT = r"^([<>≤≥~]=? ?[-+]?[.,]?\d|[-+]?[.,]?\d[\d.,]*[^\d.,])"
_MOST_TESTED = 30  # of a column's categories that have several spellings


@dataclass(frozen=True, kw_only=True)
class Purpose:
    """What the columns are for.

    Attributes:
        targets: (N, T), NaN where missing.
        classes: Whether those are the codes of classes.
        wanted: Whether the user has listed the inputs, so that none is taken for an identifier.
        kernel: The estimator's option. One that picks out columns keeps all that are numbers.
    """

    targets: Floats
    classes: bool = False
    wanted: bool = False
    kernel: object = "auto"

    @property
    def keeps_numbers(self) -> bool:
        return self.wanted or not isinstance(self.kernel, str) or "(" in self.kernel


def mostly_measurements(text: pl.Series) -> bool:
    """Whether most cells are numbers with something more, as in 5 kg or <0.1."""
    counts = tally(text)
    return 2 * sum(n for cell, n in counts.items() if re.match(_MEASUREMENT, cell)) > sum(
        counts.values()
    )


def _category(cells: Cells, position: int) -> Column:
    """Its categories follow once all the columns are known."""
    table, name = cells.table, cells.table.name(position)
    if (
        len(table) > MOST_CATEGORIES
        and (count := as_text(cells.plain(position)).n_unique()) > MOST_CATEGORIES
    ):
        raise InputError(
            f"Column {quoted(name)} of {table.source} has {count:,} categories and the limit is "
            f"{MOST_CATEGORIES:,}; group them, or leave the column out."
        )
    return Column(name, CATEGORY)


def _column(
    cells: Cells, position: int, *, categorical: bool, wanted: bool
) -> tuple[Column, pl.Series]:
    """What it is, and its values."""
    table, name, given = cells.table, cells.table.name(position), cells.table.columns[position]
    if not table.names[position] and not (wanted or categorical):
        return Column(name, UNUSED, reason="it has no name"), given
    if given.dtype.is_nested() or given.dtype in (pl.Binary, pl.Object):
        return Column(name, UNUSED, reason="its cells are not single values"), given
    if categorical or position in table.declared:
        return _category(cells, position), cells.labels(position)
    reading = cells.guess(position)
    values, notation = reading.values, reading.notation
    if values.null_count() == len(values):
        return Column(name, UNUSED, reason="it is empty"), values
    if kind := NUMBER if values.dtype.is_numeric() else temporal_kind(values):
        if given.dtype == pl.String and table.lines is None and not notation.unit:
            table.notices.append(
                f"Column {quoted(name)} holds text, each cell of which is read as a {kind}."
            )
        if kind == NUMBER and table.named:
            notation = replace(notation, usual=cells.usual_range(_floats(values)))
        zone = getattr(values.dtype, "time_zone", None)
        return Column(name, kind, zone=zone, **vars(notation)), values
    if values.dtype == pl.Boolean:
        return _category(cells, position), values
    if given.dtype == pl.String and mostly_measurements(values):
        example = quoted(values.filter(values.str.contains(_MEASUREMENT))[0])
        table.notices.append(
            f"Column {quoted(name)} holds values such as {example}, which are not numbers in one "
            "unit or dates, so it is read as text, without their order."
        )
    if not wanted and (instead := categories.why_no_category(values)):
        return Column(name, UNUSED, reason=f"it looks like {instead}"), values
    return _category(cells, position), values


def _floats(values: pl.Series) -> Floats:
    return values.cast(pl.Float64).to_numpy()


def _without_numbering(
    columns: list[Column], values: list[pl.Series], purpose: Purpose
) -> list[Column]:
    """As they are, if that would leave no input."""
    used = [own for column, own in zip(columns, values, strict=True) if column.kind != UNUSED]
    found = [
        Column(column.name, UNUSED, reason="it only numbers the rows")
        if column.kind == NUMBER
        and not column.unit
        and numbers_the_rows(
            column.name,
            _floats(own),
            (v for v in used if v is not own),
            purpose.targets,
            classes=purpose.classes,
        )
        else column
        for column, own in zip(columns, values, strict=True)
    ]
    return columns if all(column.kind == UNUSED for column in found) else found


def _mention_unused(cells: Cells, column: Column) -> None:
    notice, reason = f"Column {quoted(column.name)} is left out: {column.reason}.", column.reason
    if "looks like" in str(reason):
        notice += f" To use it: {cells.hints.option('categorical', column.name)}."
    elif "numbers the rows" in str(reason):
        notice += " To use it, put a unit or a word of time in its name, as in 'depth (m)' or 'day'"
        notice += ", or list it in --features." if cells.hints.caller == "command" else "."
    cells.table.notices.append(notice)


def _check_resolution(cells: Cells, position: int, values: pl.Series, days: Floats) -> None:
    """Days since 1970 are floats, whose steps are about a third of a microsecond."""
    if 2 * len(np.unique(days)) < values.n_unique():
        raise InputError(
            f"The dates in column {quoted(cells.table.name(position))} of {cells.table.source} are "
            "under a microsecond apart, which is too fine; subtract the first, to give durations."
        )


def _told_apart(text: pl.Series, index: int, test: Callable[[], SpellingTest]) -> list[str]:
    """The keys of those categories whose spellings differ in their targets."""
    variants, counts = categories.case_variants(text), tally(text)
    commonest = sorted(variants, key=lambda key: -sum(counts[way] for way in variants[key]))
    tested, found = commonest[:_MOST_TESTED], []
    for key in tested:
        cases = list(dict.fromkeys(map(tidied, variants[key])))
        numbered = {way: float(cases.index(tidied(way))) for way in variants[key]}
        spelled = text.replace_strict(numbered, default=None, return_dtype=pl.Float64)
        found += [key] * test().tells_apart(index, spelled.to_numpy(), len(tested))
    return found


def learn_layout(
    cells: Cells, positions: Sequence[int], categorical: Collection[int], purpose: Purpose
) -> tuple[Layout, Floats]:
    """The layout of these columns, and their rows (N, D) encoded by it."""
    table, hints, columns, values = cells.table, cells.hints, [], []
    for position in positions:
        table.find(table.name(position), hints)  # refuses a repeated name
        column, own = _column(
            cells, position, categorical=position in categorical, wanted=purpose.wanted
        )
        columns.append(column)
        values.append(own)
    if table.named and not purpose.keeps_numbers:
        columns = _without_numbering(columns, values, purpose)
    for column in columns:
        if column.kind == UNUSED:
            _mention_unused(cells, column)
    if all(column.kind == UNUSED for column in columns):
        raise InputError(
            f"{table.source} has no column to use as an input; add one. "
            + " ".join(table.notices[-3:])
        )
    texts = {i: as_text(values[i]) for i, column in enumerate(columns) if column.kind == CATEGORY}
    remembered = [*hints.missing], [*hints.not_missing], hints.number_repeats

    def encoded_with(levels: dict[int, dict[str, list[str]]]) -> tuple[Layout, Floats]:
        found = [
            replace(
                c, categories=list(levels[i]), spellings=[ways[0] for ways in levels[i].values()]
            )
            if i in texts
            else c
            for i, c in enumerate(columns)
        ]
        layout = Layout(found, table.named, *remembered)
        return layout, layout.encode(cells, positions)

    @cache
    def test() -> SpellingTest:
        merged = encoded_with({i: categories.spellings(text) for i, text in texts.items()})[1]
        kinds = [column.kind == CATEGORY for column in columns]
        return SpellingTest(merged, kinds, purpose.targets, classes=purpose.classes)

    levels: dict[int, dict[str, list[str]]] = {}
    for i, text in texts.items():
        is_text = table.columns[positions[i]].dtype == pl.String
        apart = _told_apart(text, i, test) if is_text else []
        levels[i] = categories.found_in(cells, positions[i], text, apart)
    layout, encoded = encoded_with(levels)
    for i, own in enumerate(values):
        if own.dtype == pl.Datetime and columns[i].kind not in (CATEGORY, UNUSED):
            _check_resolution(cells, positions[i], own, encoded[:, i])
    # A user's own kernel is given the numbers as they are.
    return with_longitude(layout, encoded) if isinstance(purpose.kernel, str) else (layout, encoded)
