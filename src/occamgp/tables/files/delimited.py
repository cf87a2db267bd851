"""CSV and its relatives: the encoding, the delimiter and the quotes."""

import codecs
import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import chardet

from occamgp.errors import InputError
from occamgp.tables.files.grid import Record, tabulate
from occamgp.tables.table import Hints, Table

_ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "cp1252",
    *(f"utf-{bits}{end}" for bits in (16, 32) for end in ("", "-le", "-be")),
)
# Cells may hold barcodes' separators, escapes, or marks for lost letters, and are still text.
_WITHOUT_CONTROLS = bytes.maketrans(bytes(range(0x1A, 0x20)), b" " * 6)
_SAMPLE_BYTES, _LONGEST_LINE = 2**20, 2**26
_DELIMITERS = "\t;|,"  # the comma loses ties, as it is also a decimal mark
_SNIFFED_LINES = 200
_END = "\0"  # a last line, which only a quote that is never closed would swallow


def _not_text(name: str, hints: Hints) -> InputError:
    return InputError(
        f"{name} is not a text, xlsx or Parquet file that occamgp can decode; save it as 'CSV "
        f"UTF-8', or name its encoding with {hints.option('encoding', 'NAME')}."
    )


def _encoding(file: IO[bytes], name: str, hints: Hints, notices: list[str]) -> str:
    # A long file's first letter that is not ASCII may come late.
    blocks = iter(partial(file.read, _SAMPLE_BYTES), b"")
    sample = first = next(blocks, b"")
    if first.isascii():
        sample = next((block for block in blocks if not block.isascii()), first)
    sample = sample.translate(_WITHOUT_CONTROLS)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=_SAMPLE_BYTES)
    if (coding := found["encoding"]) is None:
        raise _not_text(name, hints)
    if codecs.lookup(coding).name == "cp1252" and not sample.isascii():
        option = hints.option("encoding", "NAME")
        notices.append(f"{name} is read as Windows-1252; if its letters look wrong, use {option}.")
    return coding


def _lines(file: IO[bytes], coding: str, name: str, hints: Hints) -> Iterator[str]:
    file.seek(0)
    try:
        text = io.TextIOWrapper(file, coding, newline="")
        for row, line in enumerate(iter(partial(text.readline, _LONGEST_LINE), ""), start=1):
            if "\0" in line:
                raise InputError(
                    f"{name}, row {row}: a NUL character, a sign of damage; remove it."
                )
            if len(line) == _LONGEST_LINE:
                raise InputError(
                    f"{name}, row {row} is over the limit of {_LONGEST_LINE:,} characters; check "
                    "that this is a table, with a line for each row."
                )
            # A byte-order mark, and how DOS ended a file.
            yield line.removeprefix("\ufeff").removesuffix("\x1a")
    except LookupError:
        raise InputError(f"Unknown encoding {coding!r}; name one such as cp1251.") from None
    except UnicodeError:
        raise _not_text(name, hints) from None


def _rows(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    found: list[list[str]] = []
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            found += [row] if "".join(row).strip() else []
    return found


def _sniff(lines: list[str]) -> str:
    """The delimiter that splits the most lines into equally many cells, the header among them."""

    def agreement(delimiter: str) -> int:
        widths = Counter(len(row) for row in _rows(lines, delimiter))
        lone = widths.pop(1, 0)
        best = max(widths.values(), default=0)
        return best if best >= min(lone, 2) else 0

    cells = [line.strip() for line in lines if line.strip()]
    if not any(mark in "".join(cells[:1]) for mark in _DELIMITERS) and all(
        re.fullmatch(r'"?[-+\d., ]+"?', cell) for cell in cells[1:]
    ):
        return "\t"  # one column, in which a comma is part of a number
    return max(_DELIMITERS, key=agreement) if any(map(agreement, _DELIMITERS)) else ","


def _records(lines: Iterator[str], name: str, delimiter: str, *, padded: bool) -> Iterator[Record]:
    pieces: list[str] = []

    def remembered() -> Iterator[str]:
        for line in itertools.chain(lines, [_END]):
            pieces.append(line)
            yield line

    def reader(lines: Iterable[str], *, strict: bool) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=strict)

    line = 1
    try:
        for row in reader(remembered(), strict=False):
            if len(pieces) > 1:  # a stray quote must not make several rows one
                list(reader(pieces, strict=True))
                # Nor must two ditto marks, which leave every line with the usual separators.
                whole = all(piece.count(delimiter) == len(row) - 1 for piece in pieces)
                if whole and any(re.match(f"[{re.escape(delimiter)}\\r\\n]", cell) for cell in row):
                    raise csv.Error
            if pieces == [_END]:
                return
            yield line, row
            line += len(pieces)
            pieces.clear()
    except csv.Error:
        raise InputError(
            f"{name}, row {line}: a quote is not closed (or is a ditto mark), or a cell is over "
            f"{csv.field_size_limit():,} characters. Correct it there."
        ) from None


def read_delimited(
    content: IO[bytes], name: str, hints: Hints, expected: Collection[str], cells: float = math.inf
) -> Iterator[Table]:
    """In pieces of about so many `cells`. The file must be able to seek."""
    notices: list[str] = []
    file = _lines(content, hints.encoding or _encoding(content, name, hints, notices), name, hints)
    head = list(itertools.islice(file, _SNIFFED_LINES + (hints.header_row or 0)))
    if stated := re.fullmatch(r'"?sep=([^\r\n"])"?\s*', "".join(head[:1])):
        delimiter, head[0] = stated[1], "\n"
    else:
        delimiter = _sniff(head[(hints.header_row or 1) - 1 :])
    padded = bool(re.search(f'(^|{re.escape(delimiter)}) +"', "".join(head), re.MULTILINE))
    records = _records(itertools.chain(head, file), name, delimiter, padded=padded)
    for table in tabulate(records, name, hints, expected, delimiter=delimiter, cells=cells):
        table.notices[:0], notices = notices, []
        yield table
