"""A file's bytes, unpacked and sent to the right reader by what they are, not by their name."""

import gzip
import io
import json
import math
import os
import shutil
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

import polars as pl

from occamgp.errors import InputError
from occamgp.policy import Policy
from occamgp.runtime.machine import Memory
from occamgp.tables.files.delimited import read_delimited
from occamgp.tables.files.grid import mention_summaries
from occamgp.tables.files.workbooks import read_workbook
from occamgp.tables.lazy import Lazy
from occamgp.tables.table import MOST_BYTES, Hints, Table, check_size, too_large
from occamgp.tables.totals import without_totals

Source = str | os.PathLike[str] | IO[bytes]
_SWELLING = 6  # the bytes held while a file is read, for each of its own


def _within_limit(
    file: IO[bytes] | gzip.GzipFile, name: str, memory: Memory | None = None
) -> bytes:
    content = io.BytesIO()
    # Seeking unpacks without keeping anything, so too large a file is refused in little memory.
    if isinstance(file, gzip.GzipFile):
        if file.seek(MOST_BYTES + 1) > MOST_BYTES:
            raise too_large(name)
        file.seek(0)
    while piece := file.read(2**24):
        content.write(piece.encode() if isinstance(piece, str) else piece)
        if content.tell() > MOST_BYTES:
            raise too_large(name)
        if memory and memory.limit < math.inf and _SWELLING * content.tell() > memory.spare + 2**27:
            remedy = "convert it to Parquet, which is streamed."
            raise memory.refusal(
                f"Reading just the start of {name}", _SWELLING * content.tell(), remedy
            )
    return content.getvalue()


def _content(source: Source, memory: Memory | None) -> tuple[bytes, str]:
    if not isinstance(source, str | os.PathLike):
        name = str(getattr(source, "name", "The file"))
        return _within_limit(source, name, memory), name
    name = os.fspath(source)
    if name == "-":
        return _within_limit(sys.stdin.buffer, "Standard input", memory), "Standard input"
    with Path(name).open("rb") as file:
        if os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise too_large(name)
        return _within_limit(file, name, memory), name


def _is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1") and b"\0" in head[:4096]


def _pandas_categories(source: Path | bytes) -> list[str]:
    """Parquet keeps categories that are numbers as plain numbers; only pandas' note tells."""
    try:
        columns = json.loads(pl.read_parquet_metadata(source)["pandas"])["columns"]
        return [each["field_name"] for each in columns if each["pandas_type"] == "categorical"]
    except Exception:  # it has no such note, or damage that reading its rows will name
        return []


def _parquet(source: Path | bytes, name: str, hints: Hints) -> Lazy:
    def renamed(given: list[str]) -> list[str]:
        # pandas stores its row labels under such a name.
        names = ["" if each.startswith("__index_level_") else each.strip() for each in given]
        return _numbered(names) if hints.number_repeats else names

    lazy = Lazy(
        pl.scan_parquet(source, glob=False, hive_partitioning=False),
        name,
        renamed,
        _pandas_categories(source),
    )
    if not lazy.rows * lazy.columns:
        raise InputError(f"{name} has no data; it needs at least one row.")
    return lazy


def lazy_file(path: Path, hints: Hints) -> Lazy | None:
    """None unless it is a Parquet file on disk."""
    if os.fspath(path) == "-" or not path.is_file():
        return None
    with path.open("rb") as file:
        return _parquet(path.resolve(), str(path), hints) if _is_parquet(file.read(4096)) else None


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


@contextmanager
def _unpacked(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    try:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{name} is a damaged gzip file; copy or compress it again.") from None


def _tables(
    file: IO[bytes], name: str, hints: Hints, expected: Collection[str], cells: float = math.inf
) -> Iterator[Table]:
    """Of a file that is unpacked. Only text comes in pieces of so many `cells`."""
    head = file.read(4096)
    file.seek(0)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{name} is an old or locked workbook; save it as .xlsx, with no password."
        )
    if head.startswith(b"PK\x03\x04"):
        tables = iter([read_workbook(_within_limit(file, name), name, hints, expected)])
    elif _is_parquet(head):
        lazy = _parquet(_within_limit(file, name), name, hints)
        check_size(name, lazy.rows, lazy.columns)
        tables = iter([lazy.block(slice(0, lazy.rows))])
    else:
        tables = read_delimited(file, name, hints, expected, cells)
    for table in tables:
        yield replace(table, names=_numbered(table.names)) if hints.number_repeats else table


def read_file(
    source: Source, hints: Hints, expected: Collection[str] = (), memory: Memory | None = None
) -> Table:
    """`expected` are column names, which help to find the header."""
    content, name = _content(source, memory)
    with _unpacked(io.BytesIO(content), name) as file:
        if isinstance(file, gzip.GzipFile):
            file = io.BytesIO(_within_limit(file, name, memory))
        (table,) = _tables(file, name, hints, expected)
    mention_summaries(table := without_totals(table))
    return table


def read_pieces(
    path: Path, hints: Hints, expected: Collection[str] = (), cells: int = Policy.block_cells
) -> Generator[Table]:
    """As `read_file`, some rows at a time and with any subtotals kept.

    Text and Parquet may be of any length.
    """
    if (lazy := lazy_file(path, hints)) is not None:
        yield from map(lazy.block, lazy.spans(cells))
        return
    with ExitStack() as stack:
        piped = os.fspath(path) == "-"
        name = "Standard input" if piped else str(path)
        file: IO[bytes] = sys.stdin.buffer if piped else stack.enter_context(path.open("rb"))
        if piped or not file.seekable():  # the encoding takes a pass of its own
            spool = stack.enter_context(tempfile.SpooledTemporaryFile(2**24))
            shutil.copyfileobj(file, spool)
            spool.seek(0)
            file = spool
        file = stack.enter_context(_unpacked(file, name))
        for table in _tables(file, name, hints, expected, cells):
            mention_summaries(table)
            yield table
