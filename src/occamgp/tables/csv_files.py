"""Numeric CSV files with a header row, plain or gzipped."""

import csv
import difflib
import gzip
import io
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occamgp.errors import InputError


@dataclass(frozen=True)
class Table:
    """A file's cells as text. `lines` holds the line on which each row ends."""

    source: str
    names: list[str]
    rows: list[list[str]]
    lines: list[int]

    def position(self, name: str, remedy: str) -> int:
        """The column with this name or, failing that, the only one with it in another case."""
        if name in self.names:
            return self.names.index(name)
        alike = [i for i, known in enumerate(self.names) if known.casefold() == name.casefold()]
        if len(alike) == 1:
            return alike[0]
        folded = {known.casefold(): known for known in self.names}
        closest = difflib.get_close_matches(name.casefold(), list(folded), n=1, cutoff=0.0)
        shown = ", ".join(map(_quoted, self.names[:8])) + (", ..." if len(self.names) > 8 else "")
        raise InputError(
            f"{self.source} has no column {name!r}; the closest is {_quoted(folded[closest[0]])} "
            f"(of {shown}). {remedy}"
        )

    def numbers(self, positions: Sequence[int]) -> NDArray[np.float64]:
        """(rows, len(positions)) finite values."""
        values = np.array([[_number(row[i]) for i in positions] for row in self.rows])
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            cell = self.rows[row][positions[column]].strip()
            found = f"holds {_quoted(cell)}" if cell else "is empty"
            if np.isinf(values[row, column]):
                found += ", an infinity"
            raise InputError(
                f"{self.source}, line {self.lines[row]}: column "
                f"{_quoted(self.names[positions[column]])} {found}. Each cell must be a finite "
                "number such as 1234.5; correct it, or remove the row or the column."
            )
        return values


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _number(cell: str) -> float:
    try:
        return math.nan if "_" in cell else float(cell)  # Python would read 1_2 as 12
    except ValueError:
        return math.nan


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged gzip file; copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'.")
    return text


def read_table(path: Path) -> Table:
    """Read a comma-, semicolon- or tab-separated file. Blank lines are no rows."""
    text = _text(path)
    first = next((line for line in io.StringIO(text, newline=None) if line.strip()), "")
    unquoted = "".join(first.split('"')[::2])
    delimiter = next((mark for mark in "\t;" if unquoted.count(mark) > unquoted.count(",")), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, lines = [], []
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append(row)
                lines.append(reader.line_num)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    if len(rows) < 2:
        raise InputError(f"{path} has no data; it needs a header row and at least one row below.")
    names = [name.strip() for name in rows[0]]
    while not names[-1]:  # spreadsheets save empty columns on the right
        names.pop()
    for row, line in zip(rows, lines, strict=True):
        if len(row) < len(names) or any(cell.strip() for cell in row[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells, but the header on line {lines[0]} names "
                f"{len(names)}. The first line must name every column, and each row fill them all."
            )
        del row[len(names) :]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} has {count} columns named {_quoted(name)}; rename all but one.")
    return Table(str(path), names, rows[1:], lines[1:])


def _inert(cell: str) -> str:
    """Keep a spreadsheet from running text as a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) and not math.isfinite(_number(cell))
    return "'" + cell if risky else cell


def format_table(rows: Iterable[Sequence[str]]) -> str:
    out = io.StringIO()
    plain = csv.writer(out, lineterminator="\n")
    quoted = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        # The writer quotes only its own line ending, and a bare carriage return starts a row too.
        writer = quoted if any("\r" in cell for cell in row) else plain
        writer.writerow(map(_inert, row))
    return out.getvalue()
