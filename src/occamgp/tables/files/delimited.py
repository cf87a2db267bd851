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
from typing import IO

from occamgp.errors import InputError
from occamgp.tables.files.grid import Record, tabulate
from occamgp.tables.table import Hints, Table

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DELIMITERS = "\t;|,"  # the comma loses ties, as it is also a decimal mark
_SNIFFED_LINES = 200
_END = "\0"  # a last line, which only a quote that is never closed would swallow


def _decodes(file: IO[bytes], coding: str, name: str) -> bool | None:
    """Whether it is text in that encoding; None if it is no text in any."""
    "a".encode(coding)  # which refuses a codec that is not for text
    file.seek(0)
    decoder, lines, first = codecs.getincrementaldecoder(coding)(), 0, True
    try:
        while piece := file.read(2**22):
            text = decoder.decode(piece)
            controls = len(re.findall("[\0-\x08\x0e-\x19]", text[: 4096 * first]))
            if controls > 4 or ("\0" in text and coding != "utf-8-sig"):
                return None  # binary data, which Windows-1252 would decode all the same
            if "\0" in text:
                row = lines + text.count("\n", 0, text.index("\0")) + 1
                raise InputError(
                    f"{name}, row {row}: a NUL character, a sign of damage; remove it."
                )
            lines, first = lines + text.count("\n"), False
        decoder.decode(b"", final=True)
    except UnicodeError:
        return False
    return True


def _encoding(file: IO[bytes], name: str, hints: Hints, notices: list[str]) -> str:
    head = file.read(256)
    choices = [coding for mark, coding in _MARKS.items() if head.startswith(mark)][:1]
    if not choices and head[:64].count(0) > 2:  # UTF-16 without its mark
        choices = ["utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"]
    for coding in [hints.encoding] if hints.encoding else choices or ["utf-8-sig", "cp1252"]:
        try:
            found = _decodes(file, coding, name)
        except LookupError:
            raise InputError(f"Unknown encoding {coding!r}; name one such as cp1251.") from None
        if found is None:
            break
        if not found:
            continue
        if coding == "cp1252" and not hints.encoding:
            option = hints.option("encoding", "NAME")
            notices.append(
                f"{name} is read as Windows-1252; if its letters look wrong, use {option}."
            )
        return "utf-8-sig" if codecs.lookup(coding).name == "utf-8" else coding
    raise InputError(
        f"{name} is not a text, xlsx or Parquet file that occamgp can decode; save it as 'CSV "
        f"UTF-8', or name its encoding with {hints.option('encoding', 'NAME')}."
    )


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
    coding = _encoding(content, name, hints, notices)
    content.seek(0)
    lines = io.TextIOWrapper(content, coding, newline="")
    file = (line.removesuffix("\x1a") for line in lines)  # how DOS ended a file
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
