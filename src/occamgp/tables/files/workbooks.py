"""One sheet of an xlsx workbook. Formulas give the values that the spreadsheet last saved."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from datetime import datetime, time
from typing import IO, Any

import polars as pl

from occamgp.errors import InputError
from occamgp.tables.files.grid import Record, tabulate
from occamgp.tables.frames import cell_text
from occamgp.tables.table import (
    MOST_BYTES,
    Hints,
    Table,
    folded,
    listed,
    name_key,
    quoted,
    too_large,
)

_SEARCHED_ROWS = 200
_PREFIX = rb"(?:\w+:)?"
_MERGED = re.compile(rb"<%smergeCell ref=.([A-Z]+\d+:[A-Z]+\d+)" % _PREFIX)
# A cell with a formula of any kind: its attributes, and the value that was saved with it.
_FORMULA = re.compile(
    rb"<%sc( [^>]*[^/>]|)>\s*<%sf\b[^>]*?(?:/>|>[^<]*</%sf>)\s*(?:<%sv>([^<]*))?" % ((_PREFIX,) * 4)
)
_OVERLAP = 2**16  # bytes, which is more than the longest formula takes


def _text(value: Any) -> str:
    is_day = isinstance(value, datetime) and value.time() == time()
    text = cell_text(value.date() if is_day else value) or ""
    # A further zero keeps a true 1.125 from being read as 1125 with a thousands separator.
    return text + "0" if isinstance(value, float) and re.search(r"\.\d{3}$", text) else text


class _Markup:
    """What openpyxl does not tell of a sheet that it streams.

    Attributes:
        merged: By the row and the column at which some cells are merged, their last row.
        unsaved: Whether any formula lacks its value. Some writers put 0 for them all.
    """

    def __init__(self, part: IO[bytes]) -> None:
        from openpyxl.utils import range_boundaries

        self.merged: dict[tuple[int, int], int] = {}
        empty, all_zero, tail = False, None, b""
        while block := part.read(2**22):
            text, tail = tail + block, block[-_OVERLAP:]
            for span in _MERGED.findall(text):
                column, row, _, last = range_boundaries(span.decode())
                self.merged[row, column - 1] = last
            for cell in _FORMULA.finditer(text):
                if cell.end() < len(text) - 16:  # or else its value may be in the next block
                    empty |= not cell[2] and b'"str"' not in cell[1]
                    all_zero = all_zero is not False and cell[2] == b"0"
        self.unsaved = empty or bool(all_zero)


def _records(
    sheet: Any, merged: Mapping[tuple[int, int], int], numerals: set[str]
) -> Iterator[Record]:
    """A cell that is `merged` over rows is in each. `numerals` gains the numbers stored as text."""
    sheet.reset_dimensions()  # many programs state them wrongly
    above: dict[int, tuple[int, str]] = {}
    for line, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = [_text(value) for value in row]
        numerals.update(value for value in row if isinstance(value, str) and value[-1:].isdigit())
        if merged and any(cells):  # a row with nothing of its own only makes another taller
            above = {column: each for column, each in above.items() if each[0] >= line}
            cells += [""] * (max(above, default=0) + 1 - len(cells))
            for column, cell in enumerate(cells):
                if (line, column) in merged:
                    above[column] = merged[line, column], cell
                elif column in above:
                    cells[column] = above[column][1]
        yield line, cells


def _as_stored(column: pl.Series, numerals: pl.Series) -> pl.Series:
    """As numbers, if the sheet had all its cells as such."""
    text = column.replace("", None)
    for kind in (pl.Int64, pl.Float64):
        values = text.cast(kind, strict=False)
        if 0 < values.count() == text.count() and not text.is_in(numerals.implode()).any():
            return values
    return column


def _choose(
    sheets: list[Any], name: str, hints: Hints, expected: Collection[str]
) -> tuple[Any, list[str]]:
    titles = listed(sheet.title for sheet in sheets)
    if hints.sheet is not None:
        for sheet in sheets:
            if folded(sheet.title) == folded(str(hints.sheet)):
                return sheet, []
        raise InputError(f"{name} has no sheet {quoted(str(hints.sheet))}; choose from {titles}.")
    wanted = set(map(name_key, expected))

    def likeness(sheet: Any) -> tuple[bool, int]:
        """A sheet of notes has none of the expected names, and one cell to a row."""
        head = [row for _, row in itertools.islice(_records(sheet, {}, set()), _SEARCHED_ROWS)]
        named = any(name_key(cell) in wanted for row in head for cell in row if cell)
        return named, min(2, max((sum(map(bool, row)) for row in head), default=0))

    scores = {sheet: likeness(sheet) for sheet in sheets if sheet.sheet_state == "visible"}
    chosen = max(scores, key=scores.__getitem__, default=sheets[0])
    if not (others := [sheet for sheet, score in scores.items() if score[1] and sheet != chosen]):
        return chosen, []
    option = hints.option("sheet", others[0].title)
    return chosen, [f"{name}: of {titles}, {quoted(chosen.title)} is read. For another: {option}."]


def read_workbook(content: bytes, name: str, hints: Hints, expected: Collection[str]) -> Table:
    import openpyxl  # slow to import, and most files are no workbooks

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise too_large(name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions, which are not read
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheet, notices = _choose(book.worksheets, name, hints, expected)
            source = f"{name} (sheet {quoted(sheet.title)})" if notices else name
            with sheet._get_source() as part:
                markup, numerals = _Markup(part), set[str]()
            records = _records(sheet, markup.merged, numerals)
            (table,) = tabulate(records, source, hints, expected, delimiter=None)
    except InputError:
        raise
    except Exception:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{name} is damaged, or is not an xlsx workbook; unpack it, or save it as .xlsx or CSV."
        ) from None
    if markup.unsaved:
        notices.append(
            f"{name} has formulas without saved values, which are read as missing or as 0; open it "
            "in a spreadsheet and save it again."
        )
    table.notices[:0], as_text = notices, pl.Series(list(numerals), dtype=pl.String)
    return replace(table, columns=[_as_stored(column, as_text) for column in table.columns])
