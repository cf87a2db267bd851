"""The frame of every summary, and the words that several kinds of model share."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from occamgp.numerals import rounded
from occamgp.tables import layout as kinds
from occamgp.tables.layout import Layout

Lines = Iterator[tuple[str, str]]

_UNITS = {kinds.DATE: " days", kinds.ZONED_DATE: " days", kinds.TIME: " hours"}
_LABEL, _WIDTH, _MOST_LISTED = 14, 100, 60


def units_of(layout: Layout, column: int) -> str:
    """Of a kernel's input, with a leading space; empty if they are the user's own."""
    return _UNITS.get(layout.columns[column].kind, "") if column < len(layout.columns) else ""


def length_in_words(value: float, units: str) -> str:
    """With `units_of` its input, or for a short time with smaller ones."""
    if units == " days" and value < 1.5:
        value, units = 24 * value, " hours"
    if units == " hours" and value < 0.1:
        value, units = 3600 * value, " seconds"
    return rounded(value, 4) + units


def printable(name: str) -> str:
    return name if name and name.isprintable() else repr(name)


def in_lines(label: str, items: list[str]) -> Lines:
    """Items that are never split across lines."""
    if len(items) > _MOST_LISTED:
        items = [*items[:_MOST_LISTED], f"and {len(items) - _MOST_LISTED:,} more"]
    line: list[str] = []
    for item in items:
        if line and len(", ".join([*line, item])) >= _WIDTH - _LABEL:
            yield label, ", ".join(line) + ","
            label, line = "", []
        line.append(item)
    if line:
        yield label, ", ".join(line)


def column_lines(layout: Layout) -> Lines:
    columns = [(printable(column.name), column) for column in layout.columns]
    levels = [f"{name} ({len(c.categories):,})" for name, c in columns if c.kind == kinds.CATEGORY]
    yield from in_lines("Categories", levels)
    yield from in_lines("Dates, times", [name for name, c in columns if c.kind in _UNITS])
    yield from in_lines("Left out", [f"{name} ({c.reason})" for name, c in columns if c.reason])


def class_lines(labels: Iterable[object], counts: Iterable[int]) -> Lines:
    pairs = zip(labels, counts, strict=True)
    return in_lines("Classes", [f"{printable(str(label))} ({count:,})" for label, count in pairs])


def aligned(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<{_LABEL - 1}} {words}" for label, words in lines)


def wrapped(lines: Iterable[tuple[str, str]]) -> Lines:
    for label, words in lines:
        parts = textwrap.wrap(
            words, _WIDTH - _LABEL, break_long_words=False, break_on_hyphens=False
        )
        yield from zip_longest([label], parts, fillvalue="")


@dataclass(frozen=True, kw_only=True)
class Section:
    """All that is said of one target. A line is a label, or nothing to go on, and its words.

    Attributes:
        model: A sentence, with which a report opens.
        lines: What the person with the table needs, in its own units.
        evidence: The words of one more such line, which the `details` give in full.
        details: The model, the method and the numerics.
    """

    title: str
    model: str
    lines: list[tuple[str, str]]
    evidence: str | None
    details: list[tuple[str, str]]
    warnings: list[str]

    @property
    def overview(self) -> list[tuple[str, str]]:
        return self.lines + ([] if self.evidence is None else [("Evidence", self.evidence)])

    def text(self, *, details: bool) -> str:
        """For a terminal. The full form is for searching too, so it breaks no sentence."""
        warnings = [("Warning", each) for each in self.warnings]
        if details:
            return aligned([*self.lines, *self.details, *warnings])
        return aligned(wrapped([*self.overview, *warnings]))
