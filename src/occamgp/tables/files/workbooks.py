"""One sheet of an xlsx workbook. Formulas give the values that the spreadsheet last saved."""

import io
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import datetime, time
from typing import Any

from occamgp.errors import InputError
from occamgp.tables.files.grid import Record, tabulate
from occamgp.tables.frames import cell_text
from occamgp.tables.table import MOST_BYTES, Hints, Table, folded, listed, quoted, too_large


def _text(value: Any) -> str:
    is_day = isinstance(value, datetime) and value.time() == time()
    return cell_text(value.date() if is_day else value) or ""


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # many programs state them wrongly
    for line, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield line, [_text(value) for value in row]


def _choose(sheets: list[Any], name: str, hints: Hints) -> tuple[Any, list[str]]:
    titles = listed(sheet.title for sheet in sheets)
    if hints.sheet is not None:
        for sheet in sheets:
            if folded(sheet.title) == folded(str(hints.sheet)):
                return sheet, []
        raise InputError(f"{name} has no sheet {quoted(str(hints.sheet))}; choose from {titles}.")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    filled = [s for s in visible if any("".join(row).strip() for _, row in _records(s))] or sheets
    if len(filled) == 1:
        return filled[0], []
    option = hints.option("sheet", filled[1].title)
    return filled[0], [f"{name} has the sheets {titles}; the first is read. For another: {option}."]


def read_workbook(content: bytes, name: str, hints: Hints, expected: Collection[str]) -> Table:
    import openpyxl  # slow to import, and most files are no workbooks

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise too_large(name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions, which are not read
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheet, notices = _choose(book.worksheets, name, hints)
            source = f"{name} (sheet {quoted(sheet.title)})" if notices else name
            table = tabulate(_records(sheet), source, hints, expected, delimiter=None)
    except InputError:
        raise
    except Exception:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{name} is damaged, or is not an xlsx workbook; unpack it, or save it as .xlsx or CSV."
        ) from None
    table.notices[:0] = notices
    return table
