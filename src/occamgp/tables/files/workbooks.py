"""One sheet of an xlsx workbook. Formulas give the values that the spreadsheet last saved."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import datetime, time
from typing import Any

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


def _text(value: Any) -> str:
    is_day = isinstance(value, datetime) and value.time() == time()
    text = cell_text(value.date() if is_day else value) or ""
    # A further zero keeps a true 1.125 from being read as 1125 with a thousands separator.
    return text + "0" if isinstance(value, float) and re.search(r"\.\d{3}$", text) else text


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # many programs state them wrongly
    for line, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield line, [_text(value) for value in row]


def _has_unsaved_formula(archive: zipfile.ZipFile, part: str) -> bool:
    if not part.startswith("xl/worksheets/sheet"):
        return False
    with archive.open(part) as file:
        cell = rb'<c (?![^>]*t="str")[^>]*><f>[^<]*</f>(<v ?/>|<v></v>)?</c>'
        return re.search(cell, file.read(2**22)) is not None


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
        head = [row for _, row in itertools.islice(_records(sheet), _SEARCHED_ROWS)]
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
            unsaved = any(_has_unsaved_formula(archive, part) for part in archive.namelist())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions, which are not read
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheet, notices = _choose(book.worksheets, name, hints, expected)
            source = f"{name} (sheet {quoted(sheet.title)})" if notices else name
            (table,) = tabulate(_records(sheet), source, hints, expected, delimiter=None)
    except InputError:
        raise
    except Exception:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{name} is damaged, or is not an xlsx workbook; unpack it, or save it as .xlsx or CSV."
        ) from None
    if unsaved:
        notices.append(
            f"{name} has formulas without saved values, which are read as missing; open it in a "
            "spreadsheet and save it again."
        )
    table.notices[:0] = notices
    return table
