"""A table, in pieces, as a file. Text that looks like a formula stays text."""

import gzip
import io
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import IO, Any, cast

import polars as pl

from occamgp.errors import InputError
from occamgp.tables.table import MOST_COLUMNS, Table, as_text, quoted

SHEET = "predictions"
_FORMULA = r"^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"
_HARMLESS = r"^\s*(-+|[+-](?i:inf|nan)|[+-][$€£]?[\d.,' ]*\d\.?([eE][+-]?\d+)? ?[%$€£]?)\s*$"
# Numbers that survive being typed as such: no leading zero, and no more digits than a float has.
_PLAIN_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]\d{1,2})?$"
# Those that would come back otherwise, and so may be codes: 1.10 is not 1.1.
_ALTERED = r"\.\d+0([eE]|$)|^-?[0.]*[1-9](\.?\d){17}"
_SHEET_ROWS, _SHEET_CELL = 1_048_575, 32_767


def _inert(columns: list[pl.Series]) -> list[pl.Series]:
    """All the text goes through Polars at once, which is far quicker for a wide table."""
    texts = {i: as_text(each) for i, each in enumerate(columns) if not each.dtype.is_numeric()}
    if not texts:
        return columns
    text, rows = pl.concat(texts.values(), rechunk=True).replace("", None), len(columns[0])
    risky = text.str.contains(_FORMULA) & ~text.str.contains(_HARMLESS)
    text = ("'" + text).zip_with(risky.fill_null(False), text)
    texts = {i: text.slice(number * rows, rows) for number, i in enumerate(texts)}
    return [texts.get(i, each) for i, each in enumerate(columns)]


def _delimited(pieces: Iterable[Table], file: IO[bytes], delimiter: str) -> None:
    for number, table in enumerate(pieces):
        out, header = io.BytesIO(), [pl.Series([name]) for name in table.names]
        for columns in (header, table.columns)[bool(number) :]:
            frame = pl.DataFrame({str(i): column for i, column in enumerate(_inert(columns))})
            frame.write_csv(out, include_header=False, separator=delimiter)
        file.write(out.getbuffer())


def _typed(table: Table, quantities: Collection[str]) -> list[pl.Series]:
    """Where a file had no types, its columns of plain numbers, dates or booleans as such."""
    known = {position for name in quantities for position in table.matches(name)}

    def typed(position: int, column: pl.Series) -> pl.Series:
        if (
            column.dtype != pl.String
            or (text := column.str.strip_chars().replace("", None)).count() == 0
        ):
            return column
        if (lower := text.str.to_lowercase()).is_in(["true", "false"]).all():
            return lower == "true"
        if text.str.contains(_PLAIN_NUMBER).all():
            if position not in known and text.str.contains(_ALTERED).any():
                return column
            found = text.cast(pl.Float64 if text.str.contains("[.eE]").any() else pl.Int64)
        elif text.str.contains(r"^\d{4}-\d\d-\d\d$").all():
            found = text.str.to_date("%Y-%m-%d", strict=False)
        elif text.str.contains(r"^\d{4}-\d\d-\d\d(T\d\d:\d\d:\d\d)?$").all():
            found = text.str.replace(r"^.{10}$", "${0}T00:00:00").str.to_datetime(
                "%FT%T", strict=False
            )
        else:
            return column
        return found if found.count() == text.count() else column

    return table.columns if table.lines is None else list(starmap(typed, enumerate(table.columns)))


def _frame(table: Table, columns: list[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame({table.name(position): each for position, each in enumerate(columns)})


def _common(kinds: set[pl.DataType]) -> pl.DataType:
    if len(kinds) == 1:
        return next(iter(kinds))
    for wide, narrow in ((pl.Float64(), pl.Int64()), (pl.Datetime("us"), pl.Date())):
        if kinds == {wide, narrow}:
            return wide
    return pl.String()


def _parquet(
    pieces: Iterable[Table], file: IO[bytes], folder: Path | None, quantities: Collection[str]
) -> None:
    """A text column's type is known only at the end, so the pieces wait in a temporary `folder`."""
    kinds: defaultdict[int, set[pl.DataType]] = defaultdict(set)
    with tempfile.TemporaryDirectory(prefix=".occamgp-", dir=folder) as waiting:
        paths: list[Path] = []
        for table in pieces:
            paths.append(Path(waiting, f"{len(paths)}.parquet"))
            _write_frame(paths[-1], _frame(table, table.columns))
            for position, column in enumerate(_typed(table, quantities)):
                if column.dtype != pl.String or column.str.contains(r"\S").any():
                    kinds[position].add(column.dtype)
        for path in paths if table.lines is not None else ():
            given = pl.read_parquet(path.read_bytes()).get_columns()
            for position, column in enumerate(_typed(replace(table, columns=given), quantities)):
                if (kind := _common(kinds[position])) != pl.String:
                    blank = column.dtype == pl.String
                    given[position] = (
                        pl.Series([None] * len(column), dtype=kind) if blank else column.cast(kind)
                    )
            _write_frame(path, _frame(table, given))
        pl.scan_parquet(paths, glob=False, hive_partitioning=False).sink_parquet(file)


def _write_frame(path: Path, frame: pl.DataFrame) -> None:
    """By way of Python, whose errors say what the disk said."""
    frame.write_parquet(out := io.BytesIO(), compression="lz4")
    path.write_bytes(out.getbuffer())


def _workbook(table: Table, quantities: Collection[str]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book, out = Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet(SHEET)

    def cell(value: Any, written: Any = None) -> Any:
        if isinstance(value, float) and (zeros := re.search(r"\.\d*0$", written or "")):
            number = WriteOnlyCell(sheet, value)
            number.number_format = "0." + "0" * (len(zeros[0]) - 1)  # so that it shows as it did
            return number
        if not isinstance(value, str):
            return value
        # XML cannot hold control characters; this is how a workbook writes them.
        text = WriteOnlyCell(
            sheet, re.sub("[\0-\x08\x0b\x0c\x0e-\x1f]", lambda c: f"_x{ord(c[0]):04X}_", value)
        )
        text.data_type = "s"  # never a formula
        return text

    def storable(column: pl.Series) -> list[Any]:
        dtype = column.dtype
        native = dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean
        if dtype.is_integer() and (column.cast(pl.Float64).abs() >= 1e15).any():
            native = False  # a sheet would round them
        return (
            column if native and not getattr(dtype, "time_zone", None) else as_text(column)
        ).to_list()

    sheet.append([cell(name) for name in table.names])
    texts = (each if each.dtype == pl.String else [None] * len(each) for each in table.columns)
    columns = zip(map(storable, _typed(table, quantities)), texts, strict=True)
    for row in zip(*(map(cell, values, text) for values, text in columns), strict=True):
        sheet.append(row)
    book.save(out)
    return out.getvalue()


def check_fits(table: Table, file_name: str, added_columns: int, earlier_rows: int) -> None:
    """Refuse, before any work is done on a piece, what this kind of file cannot hold."""
    suffix = file_name.lower().removesuffix(".gz")
    ((name, count),) = Counter(map(table.name, range(len(table.names)))).most_common(1)
    if suffix.endswith(".parquet") and count > 1:
        raise InputError(
            f"Parquet cannot repeat the column name {quoted(name)}; write a .csv file."
        )
    if not suffix.endswith(".xlsx"):
        return
    texts = (column for column in table.columns if column.dtype == pl.String)
    too_long = any((column.str.len_chars() > _SHEET_CELL).any() for column in texts)
    if (
        too_long
        or earlier_rows + len(table) > _SHEET_ROWS
        or len(table.names) + added_columns > MOST_COLUMNS
    ):
        raise InputError(
            f"A sheet holds {_SHEET_ROWS:,} rows, {MOST_COLUMNS:,} columns and {_SHEET_CELL:,} "
            "characters in a cell; write a .csv or .parquet file."
        )


def write_pieces(
    pieces: Iterable[Table],
    file: IO[bytes],
    file_name: str,
    folder: Path | None,
    quantities: Collection[str],
) -> None:
    """In the format that the name's ending says; comma-separated if it says none.

    `quantities` name the columns that are known to hold amounts, and not codes.
    """
    name = file_name.lower()
    if name.endswith(".gz"):
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            write_pieces(
                pieces, cast(IO[bytes], packed), name.removesuffix(".gz"), folder, quantities
            )
    elif name.endswith(".parquet"):
        _parquet(pieces, file, folder, quantities)
    elif name.endswith(".xlsx"):
        tables = list(pieces)
        columns = [pl.concat(each) for each in zip(*(t.columns for t in tables), strict=True)]
        file.write(_workbook(replace(tables[0], columns=columns), quantities))
    else:
        _delimited(pieces, file, "\t" if name.endswith(".tsv") else ",")
