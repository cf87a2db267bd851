"""The table inside a grid of cells: below any title, without empty rows and columns."""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from functools import cache

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.tables.cells import MISSING
from occamgp.tables.table import Hints, Table, check_size, counted, name_key, quoted

Record = tuple[int, list[str]]  # a row's number in the file, and its cells

_SEARCHED_ROWS, _MOST_SKIPPED_FULL_ROWS, _BATCH_CELLS = 200, 5, 500_000
_VALUE = re.compile(r"[-+(]?[.,]?\d[-+\d.,:/ eET%)]*")
_TOTAL = r"(?i)^\s*(((grand|sub)[ -]?)?totals?( ?\(.*\))?|sum):?\s*$"
_STATISTIC = r"(?i)^\s*(mean|average|avg|median|sd|std|st\.? ?dev|sem?|min|max|count|n)[.:]?\s*$"


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _find_header(head: list[Record], source: str, hints: Hints, expected: Collection[str]) -> int:
    """Of the first rows that are about as full as any, the one that looks most like names."""
    rows, wanted = [_filled(cells) for _, cells in head], set(map(name_key, expected))
    typical = sorted(map(len, rows))[3 * len(rows) // 4]
    wanted_values = any(map(_VALUE.fullmatch, wanted))  # or else numbers need no closer look
    full = [i for i, row in enumerate(rows) if 2 * len(row) > typical]

    @cache
    def likeness(i: int) -> tuple[int, bool, int]:
        keys = {name_key(cell) for cell in rows[i] if wanted_values or not _VALUE.fullmatch(cell)}
        wordy = not any(map(_VALUE.fullmatch, [*rows[i], *keys])) and keys.isdisjoint(MISSING)
        return len(wanted & keys), wordy, (len(rows[i]) + (not head[i][1][0].strip())) * wordy

    best = max(full[: _SEARCHED_ROWS if wanted else _MOST_SKIPPED_FULL_ROWS], key=likeness)
    if not likeness(best)[0]:
        best = max(full[:_MOST_SKIPPED_FULL_ROWS], key=likeness)
        numbered = rows[best] == [str(i) for i in range(len(rows[best]))]
        if all(map(_VALUE.fullmatch, rows[best])) and not numbered:
            line = head[best][0]
            raise InputError(
                f"{source}, row {line}: there are only values where column names should be. Add a "
                "header row or, if these are the names, say "
                f"{hints.option('header_row', str(line))}."
            )
    return best


def _is_note(cells: list[str], *, ragged: bool) -> bool:
    filled = _filled(cells)
    if len(filled) > 1 or not cells[0].strip() or _VALUE.fullmatch(filled[0]):
        return False
    return len(filled[0].split()) > 2 or filled[0][0] == "#" or (not ragged and len(cells) == 1)


def _footer(rows: list[Record], *, ragged: bool) -> int:
    """How many of the last rows are notes, totals or other statistics of the rest."""
    labels = [_filled(cells)[0] for _, cells in rows]
    end = len(rows)
    while end > 1 and _is_note(rows[end - 1][1], ragged=ragged):
        end -= 1
    start = end
    while start > 1 and any(re.match(each, labels[start - 1]) for each in (_TOTAL, _STATISTIC)):
        if labels.count(labels[start - 1]) > 1:
            break  # just a category of that name
        start -= 1
    # A lone "max", or "min" and "max", may as well be the names of cases.
    block = labels[start:end]
    clear = any(re.match(_TOTAL, label) or re.match("(?i)s[dt]", label) for label in block)
    return len(rows) - (start if clear else end)


def mention_summaries(table: Table) -> None:
    """Rows that are labelled as totals or means, and are read as data all the same."""
    if (labels := table.columns[0]).dtype != pl.String or table.lines is None:
        return
    suspects = labels.str.contains(_TOTAL)
    suspects[-1] = bool(suspects[-1] or re.match(r"(?i)\s*(mean|average)\W*$", labels[-1]))
    if len(rows := suspects.arg_true()):
        table.notices.append(
            f"{table.place(rows[0], 0)}: {quoted(labels[rows[0]])} is read as data "
            f"({counted(len(rows), 'such row')}). If it sums up other rows, remove it."
        )


class _Body:
    """Collects the rows below a header into columns of text."""

    def __init__(self, source: str, header: Record, *, ragged: bool) -> None:
        self._source, self._header, self._ragged = source, header, ragged
        self._width = len(header[1])
        self._named = max(i + 1 for i, name in enumerate(header[1]) if name.strip())
        self.columns = [pl.Series(dtype=pl.String) for _ in range(self._width)]
        self.lines: list[int] = []

    def _fit(self, line: int, cells: list[str]) -> list[str]:
        """A text row of the wrong length may have shifted; a sheet's cells cannot."""
        last = self._width if self._ragged else self._named
        if "".join(cells[last:]).strip() or (len(cells) < self._named and not self._ragged):
            raise InputError(
                f"{self._source}, row {line}: {counted(len(cells), 'cell')}, but the header in row "
                f"{self._header[0]} names {self._named}. Name every column, fill every row, and "
                "quote any cell that holds the separator."
            )
        return (cells + [""] * self._width)[: self._width]

    def extend(self, records: list[Record]) -> None:
        exact = self._named if self._named == self._width else -1
        rows = [cells if len(cells) == exact else self._fit(line, cells) for line, cells in records]
        self.lines += [line for line, _ in records]
        check_size(self._source, len(self.lines), self._width)
        for column, cells in zip(self.columns, zip(*rows, strict=True), strict=False):
            column.append(pl.Series(cells, dtype=pl.String))


def tabulate(
    records: Iterator[Record],
    source: str,
    hints: Hints,
    expected: Collection[str],
    *,
    delimiter: str | None,
    cells: float = math.inf,
) -> Iterator[Table]:
    """In pieces of about so many `cells`. A sheet has no `delimiter`: its rows are ragged."""
    ragged, empty, notices = delimiter is None, list[int](), []

    def with_content() -> Iterator[Record]:
        for line, cells in records:
            if "".join(cells).strip():
                yield line, cells
            else:
                empty.append(line)

    rest = itertools.dropwhile(lambda record: record[0] < (hints.header_row or 0), with_content())
    head = list(itertools.islice(rest, 1))
    check_size(source, 0, len(_filled(head[0][1])) if head else 0)
    head += itertools.islice(rest, _SEARCHED_ROWS)
    start = _find_header(head, source, hints, expected) if head and not hints.header_row else 0
    if len(head) < start + 2:
        raise InputError(f"{source} has no data; it needs a header row and at least one row below.")
    line, names = head[start][0], [name.strip() for name in head[start][1]]
    if ragged:
        names += [""] * (max(len(cells) for _, cells in head) - len(names))
    if start:
        notices.append(
            f"{source}: the header is row {line}, below {counted(start, 'row')} of title or notes."
        )
    check_size(source, 0, len(names))

    body, batch = _Body(source, (line, names), ragged=ragged), head[start + 1 :]
    kept: list[int] = []

    def piece() -> Table:
        if skipped := [number for number in empty if line < number < body.lines[-1]]:
            notices.append(
                f"{source}: skipped {counted(len(skipped), 'empty row')}, from row {skipped[0]}."
            )
        used = [
            i for i, name in enumerate(names) if name or body.columns[i].str.contains(r"\S").any()
        ]
        kept[:] = kept or used
        for late in set(used) - set(kept):
            row = body.lines[body.columns[late].str.contains(r"\S").arg_true()[0]]
            raise InputError(
                f"{source}, row {row}: column {late + 1} has a cell, but no name and no cells far "
                "above; name the column, or empty it."
            )
        table = Table(
            source=source,
            names=[names[i] for i in kept],
            columns=[body.columns[i].rechunk() for i in kept],
            lines=np.array(body.lines),
            header_line=line,
            delimiter=delimiter or ",",
            notices=notices.copy(),
        )
        empty[:], notices[:] = [number for number in empty if number > body.lines[-1]], []
        return table

    size = max(20, int(min(_BATCH_CELLS, cells)) // len(names))
    while more := list(itertools.islice(rest, size)):
        body.extend(batch[:-10])  # the last few may yet prove to be notes
        batch = batch[-10:] + more
        if len(body.lines) * len(names) >= cells:
            yield piece()
            body = _Body(source, (line, names), ragged=ragged)
    if len(_filled(names)) > 1 and (count := _footer(batch, ragged=ragged)):
        batch, (first, last) = batch[:-count], batch[-count]
        notices.append(
            f"{source}: skipped {counted(count, 'row')} of totals or notes, from row {first} "
            f"({quoted(_filled(last)[0])})."
        )
    body.extend(batch)
    yield piece()
