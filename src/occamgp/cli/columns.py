"""The columns that a command's options name."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from occamgp.errors import InputError
from occamgp.tables.cells import Cells
from occamgp.tables.layout import finite_numbers
from occamgp.tables.table import Floats, Table


def tell(notices: Iterable[str]) -> None:
    for notice in dict.fromkeys(notices):
        print("occamgp: note: " + " ".join(notice.split()), file=sys.stderr)


def possible_names(values: Iterable[str]) -> list[str]:
    """All that these options might name, before the file can say."""
    return [name for value in values for name in (value, *value.split(","))]


def names_in(table: Table, values: Iterable[str]) -> list[str]:
    """An option's value is one name if a column has it, and else a list with commas."""
    return [
        name.strip()
        for value in values
        for name in ([value] if table.matches(value) else value.split(","))
        if name.strip()
    ]


def is_number(text: str) -> bool:
    try:
        return not math.isnan(float(text))
    except ValueError:
        return False


def known_noise(cells: Cells, given: list[str], needed: np.ndarray) -> tuple[Floats, list[int]]:
    """Variances in the shape (N, T) of `needed`, from columns or numbers, and those columns."""
    table, (rows, targets) = cells.table, needed.shape
    if len(given) not in (1, targets):
        raise InputError(f"Give --noise-variance once, or once for each of the {targets} targets.")
    noise, positions = np.empty((rows, targets)), []
    for index, name in enumerate(given * (targets // len(given))):
        if is_number(name) and not table.matches(name):
            if not 0 <= float(name) < math.inf:
                raise InputError(f"--noise-variance must be finite and from 0 up; got {name}.")
            noise[:, index] = float(name)
            continue
        positions.append(table.find(name, cells.hints, "Correct --noise-variance."))
        noise[:, index] = finite_numbers(cells, positions[-1])
        for row in np.flatnonzero(needed[:, index] & ~(noise[:, index] >= 0))[:1].tolist():
            raise InputError(
                f"{table.place(row, positions[-1])}: a known noise variance is missing or "
                "negative; fill it in, in the target's units squared."
            )
    return noise, positions
