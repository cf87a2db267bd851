"""The columns that say how each row was observed, and targets such as <0.5."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from occamgp.conditions import USUAL, Conditions, first_fault
from occamgp.errors import InputError
from occamgp.tables.cells import Cells
from occamgp.tables.labels import holds_classes
from occamgp.tables.layout import finite_numbers
from occamgp.tables.table import Floats

_LIMIT = r"^\s*([<>≤≥])=?\s*"


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def conditions_in(cells: Cells, named: dict[str, str], needed: Any) -> tuple[Conditions, list[int]]:
    """From the column that is `named` for each, and those columns' positions."""
    found, positions = {}, []
    for name, column in named.items():
        positions.append(cells.table.find(column, cells.hints, f"Correct {flag_of(name)}."))
        flags = cells.guess(positions[-1]).values
        values = (
            flags.cast(pl.Float64).to_numpy()
            if flags.dtype == pl.Boolean
            else finite_numbers(cells, positions[-1])
        )
        if fault := first_fault(name, values, needed):
            place = cells.table.place(fault[0], positions[-1])
            raise InputError(f"{place}: this cannot be a value of {flag_of(name)}; {fault[1]}.")
        found[name] = np.where(needed, values, USUAL[name])
    return Conditions(found), positions


def without_limits(cells: Cells, position: int) -> tuple[Cells, Floats | None]:
    """If a target is numbers, some after < or >: the cells without those, and (N,) the sides."""
    table = cells.table
    if (text := table.columns[position]).dtype != pl.String:
        return cells, None
    signs = text.str.extract(_LIMIT)
    sides = signs.replace_strict({"<": -1.0, "≤": -1.0, ">": 1.0, "≥": 1.0}, default=0.0).to_numpy()
    if not sides.any():
        return cells, None
    columns = list(table.columns)
    columns[position] = text.str.replace(_LIMIT, "")
    plain = Cells(replace(table, columns=columns), cells.hints)
    if holds_classes(plain, position):
        return cells, None
    exact = (sides == 0) & ~np.isnan(finite_numbers(plain, position))
    return (plain, sides) if exact.any() else (cells, None)
