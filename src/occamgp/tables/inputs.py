"""A Python caller's X as encoded columns."""

import math
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from occamgp.errors import InputError, warn
from occamgp.tables import categories
from occamgp.tables.arrays import all_numbers, as_inputs
from occamgp.tables.cells import Cells
from occamgp.tables.frames import as_table
from occamgp.tables.layout import CATEGORY, LARGEST, UNUSED, Layout
from occamgp.tables.learning import Purpose, learn_layout
from occamgp.tables.table import Floats, Hints, Table, as_text, quoted
from occamgp.tables.totals import total_rows


def _tabled(inputs: Table | Floats) -> Table:
    table = inputs if isinstance(inputs, Table) else as_table(inputs, "X")
    assert table is not None
    return table


def _position(table: Table, column: Any, option: str = "categorical") -> int:
    if isinstance(column, str):
        return table.find(column, Hints(), f"Correct the name in {option}.")
    if (
        isinstance(column, bool)
        or not isinstance(column, Integral)
        or int(column) not in range(len(table.names))
    ):
        raise InputError(
            f"{option} takes column names, or positions from 0 to {len(table.names) - 1}; got "
            f"{column!r}."
        )
    return int(column)


def position_in(layout: Layout, column: Any) -> int:
    """Of an input, given by its name or its position."""
    return _position(Table(source="The model", names=layout.names, columns=[]), column, "bounds")


def without_totals(inputs: Table | Floats, targets: Floats) -> Floats:
    """The `targets` (N, T), missing in those rows of a frame that add up the rows above."""
    if isinstance(inputs, Table) and inputs.named and (rows := total_rows(inputs, targets)):
        targets = targets.copy()
        targets[rows] = np.nan
    return targets


def learn(
    inputs: Table | Floats, categorical: Any, purpose: Purpose
) -> tuple[Layout, Floats, list[str]]:
    """The layout of the `inputs`, they encoded by it, and what the user should be told."""
    if categorical is None and not isinstance(inputs, Table):
        return Layout.of_numbers(inputs.shape[1]), inputs, []
    table = _tabled(inputs)
    several = isinstance(categorical, Iterable) and not isinstance(categorical, str)
    named = categorical if several else [] if categorical is None else [categorical]
    chosen, positions = {_position(table, column) for column in named}, range(len(table.names))
    return *learn_layout(Cells(table, Hints()), positions, chosen, purpose), table.notices


def _check_count(layout: Layout, count: int, estimator: str = "GPRegressor") -> None:
    if count != len(layout.columns):
        raise InputError(
            f"X has {count} features, but {estimator} is expecting {len(layout.columns)} features "
            "as input; give the columns that it was fitted on."
        )


def encode_tensor(layout: Layout, X: Tensor) -> Tensor:
    """X (n, D) encoded by position, with its gradient kept. Dates are given in days since 1970."""
    values = all_numbers(as_inputs(X))
    _check_count(layout, values.shape[1])
    encoded = X.to(torch.float64, copy=True)
    for position, column in enumerate(layout.columns):
        if column.kind == UNUSED:
            encoded[:, position] = 0.0
        elif column.west is not None:
            own = values[:, position]
            encoded[:, position] += encoded.new_tensor(column.wrapped(own) - own)
        elif column.kind == CATEGORY:
            if not all(re.fullmatch(r"-?[.\d]+|true|false", each) for each in column.categories):
                raise InputError(
                    f"The categories of {quoted(column.name)} are text, which a tensor cannot "
                    "hold; fit the model with numbers for them, named in categorical."
                )
            text = as_text(pl.Series(values[:, position], nan_to_null=True))
            encoded[:, position] = encoded.new_tensor(categories.encode(text, column.categories))
    return encoded


def plain_row(layout: Layout, X: Any) -> Floats | None:
    """X (1, D), if it is one row of floats that `encode` would pass as it is, with no gap."""
    if isinstance(X, Tensor) and len(X.shape) == 2 and X.shape[0] == 1:
        X = X.detach().cpu().double().numpy()
    if type(X) is not np.ndarray or X.shape != (1, len(layout.columns)) or X.dtype.kind != "f":
        return None
    usable = layout.is_plain and not layout.named and math.hypot(*X[0].tolist()) < LARGEST
    return X.astype(np.float64) if usable else None


def encode(layout: Layout, X: Any, estimator: str = "GPRegressor") -> Floats:
    """Columns go by name if both X and the training data have names, and else by position."""
    inputs = as_inputs(X)
    named = isinstance(inputs, Table) and inputs.named
    count = len(inputs.names) if isinstance(inputs, Table) else inputs.shape[1]
    if not (named and layout.named):
        _check_count(layout, count, estimator)
    if named != layout.named:
        warn(
            f"Only the {'new' if named else 'training'} X has column names, so its columns are "
            "matched by position."
        )
    if not isinstance(inputs, Table) and layout.is_plain:
        return inputs
    cells = Cells(_tabled(inputs), layout.completing(Hints()))
    by_name = named and layout.named
    encoded = layout.encode(cells, layout.positions_in(cells) if by_name else range(count))
    warn(*cells.table.notices)
    return encoded
