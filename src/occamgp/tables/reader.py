"""The public reader."""

import os
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import polars as pl

from occamgp.errors import warn
from occamgp.tables import categories
from occamgp.tables.cells import Cells
from occamgp.tables.files import read_file
from occamgp.tables.table import Hints, as_text


def _several(values: Any) -> list[str]:
    return [str(each) for each in ([values] if isinstance(values, str | int | float) else values)]


def _has_case_variants(cells: Cells, position: int) -> bool:
    text = cells.plain(position)
    return (
        text.dtype == pl.String
        and not text.str.contains(r"^\W*\d").any()
        and bool(categories.case_variants(text))
    )


def read_table(
    source: str | os.PathLike[str] | IO[bytes],
    *,
    sheet: str | None = None,
    header_row: int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    missing: str | Iterable[str] = (),
    not_missing: str | Iterable[str] = (),
    categorical: str | Iterable[str] = (),
    number_repeats: bool = False,
) -> pl.DataFrame:
    """Read a CSV, TSV, Parquet or xlsx file as the command line does, into typed columns.

    Where the file is ambiguous, the error names the option that settles it. Whatever is skipped
    or assumed is reported as a warning.

    Args:
        source: A path, "-" for standard input, or a binary file. It may be gzipped.
        sheet: The name of the workbook's sheet; by default the first that holds a table.
        header_row: The row that names the columns, counted from 1.
        encoding: Of a text file that is not UTF-8, UTF-16 or Windows-1252.
        decimal: "point" or "comma".
        dates: "dmy", "mdy" or "ymd": the order in dates such as 01/02/03.
        missing: Further spellings of a missing value, such as "n.d." or "-999".
        not_missing: Usual spellings of one, such as "None", that are values here.
        categorical: Columns to read as categories, whatever they hold.
        number_repeats: Whether to keep columns with a repeated name, as name_2 and so on.
    """
    hints = Hints(
        caller="reader",
        sheet=sheet,
        header_row=header_row,
        encoding=encoding,
        decimal=decimal,
        dates=dates,
        missing=tuple(_several(missing)),
        not_missing=tuple(_several(not_missing)),
        number_repeats=number_repeats,
    )
    table = read_file(source, hints)
    cells = Cells(table, hints)
    chosen = {table.find(name, hints) for name in _several(categorical)} | table.declared
    genuine = [word.strip().lower() for word in hints.not_missing]
    columns = []
    for position in range(len(table.names)):
        table.find(table.name(position), hints)  # refuses a repeated name
        given = table.columns[position]
        # Only a fit's targets can say whether AA and Aa are one category, so they stay text.
        if position in chosen and not _has_case_variants(cells, position):
            text = as_text(cells.labels(position))
            found = categories.found_in(cells, position, text).values()
            values = text.replace({way: ways[0] for ways in found for way in ways})
            values = values.cast(pl.Categorical)
        else:
            values = cells.guess(position).values
            cells.mention_missing_words(position, values)
            values = (
                values.cast(given.dtype) if given.dtype in (pl.Categorical, pl.Enum) else values
            )
        if values.dtype == pl.String and values.str.to_lowercase().is_in(genuine).any():
            values = values.cast(pl.Categorical)  # so that a fit keeps those words
        if values.dtype.is_numeric():
            floats = values.cast(pl.Float64).to_numpy()
            if given.dtype == pl.String and not (np.abs(np.modf(floats)[0]) > 0).any():
                # Whole numbers stay so: a long identifier would lose digits as a float.
                whole = cells.plain(position).cast(pl.Int64, strict=False)
                values = whole if whole.cast(pl.Float64).equals(values) else values
            if (codes := cells.codes_for_gaps(position, floats, cells.usual_range(floats))).any():
                values = values.clone().scatter(codes.nonzero()[0], None)
        # The first unnamed column keeps its empty name, by which a fit knows to leave it out.
        unnamed = not table.names[position] and table.names.index("") == position
        columns.append(values.alias("" if unnamed else table.name(position)))
    warn(*table.notices)
    return pl.DataFrame({column.name: column for column in columns})
