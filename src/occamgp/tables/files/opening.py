"""A file's bytes, unpacked and sent to the right reader by what they are, not by their name."""

import gzip
import io
import os
import sys
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO

import polars as pl

from occamgp.errors import InputError
from occamgp.tables.files.delimited import read_delimited
from occamgp.tables.files.workbooks import read_workbook
from occamgp.tables.frames import typed_table
from occamgp.tables.table import MOST_BYTES, Hints, Table, check_size, too_large

Source = str | os.PathLike[str] | IO[bytes]


def _within_limit(file: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    content = io.BytesIO()
    while piece := file.read(2**24):
        content.write(piece.encode() if isinstance(piece, str) else piece)
        if content.tell() > MOST_BYTES:
            raise too_large(name)
    return content.getvalue()


def _content(source: Source) -> tuple[bytes, str]:
    if not isinstance(source, str | os.PathLike):
        name = str(getattr(source, "name", "The file"))
        return _within_limit(source, name), name
    name = os.fspath(source)
    if name == "-":
        return _within_limit(sys.stdin.buffer, "Standard input"), "Standard input"
    with Path(name).open("rb") as file:
        if os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise too_large(name)
        return _within_limit(file, name), name


def _read_parquet(content: bytes, name: str) -> Table:
    try:
        lazy = pl.scan_parquet(content)
        rows = lazy.select(pl.len()).collect().item()
        check_size(name, rows, len(lazy.collect_schema()))
        frame = lazy.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise InputError(f"{name} is a damaged Parquet file; copy or write it again.") from None
    if frame.is_empty():
        raise InputError(f"{name} has no data; it needs at least one row.")
    # pandas stores its row labels under such a name.
    names = ["" if each.startswith("__index_level_") else each.strip() for each in frame.columns]
    return typed_table(name, names, frame.get_columns())


def _numbered(names: list[str]) -> list[str]:
    taken, seen, out = set(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        if name and seen[name] > 1:
            while f"{name}_{seen[name]}" in taken:
                seen[name] += 1
            name = f"{name}_{seen[name]}"
            taken.add(name)
        out.append(name)
    return out


def read_file(source: Source, hints: Hints, expected: Collection[str] = ()) -> Table:
    """`expected` are column names, which help to find the header."""
    content, name = _content(source)
    if content.startswith(b"\x1f\x8b"):
        try:
            content = _within_limit(gzip.GzipFile(fileobj=io.BytesIO(content)), name)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{name} is a damaged gzip file; copy or compress it again.") from None
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{name} is an old or locked workbook; save it as .xlsx, with no password."
        )
    if content.startswith(b"PK\x03\x04"):
        table = read_workbook(content, name, hints, expected)
    elif content.startswith(b"PAR1") and b"\0" in content[:4096]:
        table = _read_parquet(content, name)
    else:
        table = read_delimited(content, name, hints, expected)
    return replace(table, names=_numbered(table.names)) if hints.number_repeats else table
