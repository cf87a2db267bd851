"""Categories as whole-number codes. Only whether two codes are equal means anything."""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache

import numpy as np
import polars as pl

from occamgp.tables.cells import TRUTH, Cells
from occamgp.tables.table import FEW_CELLS, Floats, folded, listed, quoted, tally, tidied

_FEW_VALUES, _SENTENCE_WORDS, _MANY_SENTENCES = 10, 5, 50
_SHORT_TRUTH = TRUTH | {"y": True, "t": True, "n": False, "f": False}


@lru_cache(maxsize=4096)
def key(text: str, *, keep_case: bool = False) -> str:
    """One spelling for a category. pandas writes the code 3 as 3.0 if its column has gaps."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", tidied(text) if keep_case else folded(text))


def _meaning(text: str, words: dict[str, bool]) -> str:
    """Equal for 01 and 1, and for yes, TRUE and 1: a spreadsheet turns one into another."""
    text = text.casefold()
    try:
        return repr(float(words.get(text, text.replace(",", "."))))
    except ValueError:
        return text


def spellings(
    text: pl.Series, apart: Callable[[str], bool] = lambda _: False
) -> dict[str, list[str]]:
    """Each category's key, in sorted order, and the ways in which it is written.

    `apart` says of a key whether its spellings in different letter cases are different categories.
    """
    found: dict[str, list[str]] = {}
    for cell in tally(text):
        found.setdefault(key(cell, keep_case=apart(key(cell))), []).append(cell)
    return dict(sorted(found.items()))


def case_variants(text: pl.Series) -> dict[str, list[str]]:
    """Those `spellings` that differ in their letter case."""
    found = spellings(text).items()
    return {name: ways for name, ways in found if len({tidied(way) for way in ways}) > 1}


def look_alikes(categories: list[str]) -> list[str]:
    """Two that differ only by a final full stop or the like, which may be a slip."""
    known = set(categories)
    pairs = ([each.rstrip(".,;:"), each] for each in categories if each.endswith(tuple(".,;:")))
    return next((pair for pair in pairs if pair[0] in known), [])


def found_in(
    cells: Cells, position: int, text: pl.Series, apart: Collection[str] = ()
) -> dict[str, list[str]]:
    """The `spellings` of a column's `text`, with notices of those that merge or may be slips."""
    table, name = cells.table, quoted(cells.table.name(position))
    # Levels that a frame declares are meant as they are.
    declared = table.columns[position].dtype in (pl.Categorical, pl.Enum)
    found = spellings(text, lambda each: declared or each in apart)
    if told := [each for each in found if folded(each) in apart]:
        table.notices.append(f"In column {name}, {listed(told)} are different categories.")
    for ways in [ways for ways in found.values() if len(ways) > 1][:1]:
        table.notices.append(
            f"In column {name}, spellings such as {listed(ways, 3)} are one category."
        )
    cells.mention_missing_words(position, text)
    if alike := look_alikes(list(found)):
        table.notices.append(f"In column {name}, {listed(alike)} are two categories.")
    return found


def why_no_category(text: pl.Series) -> str | None:
    """What the column is instead, if its values repeat too little to learn from."""
    counts = Counter[str]()
    for cell, count in tally(text).items():
        counts[cell.lower()] += count
    distinct, rows, alone = len(counts), counts.total(), list(counts.values()).count(1)
    some = list(itertools.islice(counts.items(), 1000))
    words = sum(len(cell.split()) * count for cell, count in some) / sum(n for _, n in some)
    rare = alone == rows > 2 or (distinct > _FEW_VALUES and 2 * alone > rows)
    if words >= _SENTENCE_WORDS and (rare or distinct > _MANY_SENTENCES):
        return "free text"
    return "an identifier" if rare else None


def coder(categories: list[str]) -> Callable[[str], int]:
    """From a cell to its code. A new category gets a negative one of its own, below -1."""
    codes = {category: code for code, category in enumerate(categories)}
    words = _SHORT_TRUTH if {*map(str.casefold, codes)} <= {*_SHORT_TRUTH, "0", "1"} else {}
    by_meaning: dict[str, int | None] = {}
    for category, code in codes.items():
        meaning = _meaning(category, words)
        by_meaning[meaning] = None if meaning in by_meaning else code

    def code_of(cell: str) -> int:
        plain = key(cell)
        found = codes.get(key(cell, keep_case=True), codes.get(plain))
        found = by_meaning.get(_meaning(plain, words)) if found is None else found
        return -2 - zlib.crc32(plain.encode(errors="replace")) if found is None else found

    return code_of


def encode(text: pl.Series, categories: list[str]) -> Floats:
    """(N,) codes, NaN where a cell is missing."""
    code_of = coder(categories)
    codes = {cell: float(code_of(cell)) for cell in tally(text)}
    if len(text) <= FEW_CELLS or not codes:
        return np.array([codes.get(cell, np.nan) for cell in text.to_list()])
    return text.replace_strict(codes, return_dtype=pl.Float64).to_numpy()
