"""The X, y and noise that Python callers pass, checked."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_array

from occamgp.errors import InputError, warn
from occamgp.tables.cells import Cells
from occamgp.tables.frames import as_table
from occamgp.tables.layout import LARGEST, finite_numbers, target_numbers
from occamgp.tables.table import Floats, Hints, Table, check_size


def _plain(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    if isinstance(values, list | tuple):
        try:
            array = np.asarray(values)
        except ValueError:
            return values  # ragged, which check_array will explain
        # NumPy would turn the numbers beside any text into text too.
        return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array
    return values


def refuse_bad_values(array: Floats, what: str, *, allow_missing: bool = False) -> None:
    bad = np.abs(array) > LARGEST if allow_missing else ~(np.abs(array) <= LARGEST)
    if not bad.any():
        return
    place = np.argwhere(bad)[0]
    value, where = array[tuple(place)], f"row {place[0]}"
    if array.ndim == 2 and array.shape[1] > 1:
        where += f", column {place[1]}"
    if np.isfinite(value):
        raise InputError(f"{what} holds {value:.3g} at {where}; rescale it to below {LARGEST:g}.")
    found = "a missing value (NaN)" if np.isnan(value) else "an infinity"
    raise InputError(
        f"{what} holds {found} at {where} (counting from 0; {bad.sum()} bad in all); "
        "drop those rows or correct them."
    )


def _table_unless_numeric(values: Any, source: str) -> Table | None:
    numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biufc"
    return None if numeric else as_table(values, source)


def as_inputs(values: Any) -> Table | Floats:
    """A table if X is a frame or holds more than numbers; else (N, D), NaN where missing."""
    if type(values) is dict:  # a sparse matrix can be a subclass
        raise InputError("X must be a table of rows and columns; make a frame of the dict.")
    values = _plain(values)
    if (table := _table_unless_numeric(values, "X")) is not None:
        return table
    try:
        array: Floats = check_array(
            values, dtype=np.float64, order="C", ensure_all_finite=False, input_name="X"
        )
    except ValueError as error:
        hint = " For one row of a frame, use iloc[[i]]." * hasattr(values, "iloc")
        raise InputError(f"X must be a table of rows and columns.{hint} {error}") from None
    check_size("X", *array.shape)
    refuse_bad_values(array, "X", allow_missing=True)
    return array


def all_numbers(table: Table | Floats) -> Floats:
    if not isinstance(table, Table):
        return table
    cells = Cells(table, Hints())
    return np.column_stack([finite_numbers(cells, i) for i in range(len(table.columns))])


def _targets_in(table: Table, earlier: Floats | None) -> Floats:
    cells, count = Cells(table, Hints()), len(table.columns)
    before = [None] * count if earlier is None or earlier.shape[1] != count else earlier.T
    found = np.column_stack([target_numbers(cells, *each) for each in enumerate(before)])
    warn(*table.notices)
    return found


def as_targets(values: Any, rows: int, earlier: Floats | None = None) -> tuple[Floats, list[str]]:
    """(N, T) targets for `rows` inputs, NaN where missing, and their names.

    The `earlier` targets (n, T) of the same model help to tell a code for a gap.
    """
    if values is None:
        raise InputError("This requires y to be passed, but the target y is None.")
    name = None if isinstance(values, Table) else getattr(values, "name", None)
    values = _plain(values.to_frame() if hasattr(values, "to_frame") else values)
    if isinstance(values, np.ndarray) and values.ndim == 1:
        values = values[:, None]
    table = _table_unless_numeric(values, "y")
    if table is not None:
        targets = _targets_in(table, earlier)
    else:
        try:
            targets = check_array(
                values, dtype=np.float64, ensure_2d=False, ensure_all_finite=False
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"y must hold one number for each row of X. {error}") from None
        targets = targets.reshape(len(targets), -1)
    if len(targets) != rows:
        raise InputError(f"X has {rows} rows but y has {len(targets)}; give one target per row.")
    refuse_bad_values(targets, "y", allow_missing=True)
    if table is not None and table.named and all(table.names):
        return targets, table.names
    count = targets.shape[1]
    return targets, [str(name or "y")] if count == 1 else [f"y{i}" for i in range(count)]


def finite_rows(X: Any, y: Any, name: str) -> tuple[Floats, Floats]:
    """Numbers (N, D) and (N,) without gaps. `name` is that of X."""
    inputs = all_numbers(as_inputs(X))
    columns, _ = as_targets(y, len(inputs))
    if columns.shape[1] > 1:
        raise InputError(
            f"y must hold one number for each row of {name}; give one target at a time."
        )
    refuse_bad_values(inputs, name)
    refuse_bad_values(columns, "y")
    return inputs, columns[:, 0]


def as_one_target(values: Any, rows: int, classifier: str) -> tuple[str, Floats]:
    """Its name and its numbers (N,). For text, the error names the `classifier`."""
    try:
        targets, names = as_targets(values, rows)
    except InputError:
        if np.asarray(values, dtype=object).ndim and any(isinstance(each, str) for each in values):
            raise InputError(
                f"y holds text; give numbers, or use {classifier} for classes."
            ) from None
        raise
    if targets.shape[1] > 1:
        raise InputError(f"y has {targets.shape[1]} columns; fit one target at a time.")
    return names[0], targets[:, 0]


def in_order(values: Any, names: list[str]) -> Any:
    """A frame whose columns are the targets' in another order, put in theirs."""
    given = list(getattr(values, "columns", []))
    if given and sorted(map(str, given)) == sorted(names):
        return values[sorted(given, key=lambda name: names.index(str(name)))]
    return values


def as_noise(values: Any, needed: np.ndarray) -> Floats:
    """Noise variances in the shape (N, T) of `needed`, which says where one must be given."""
    rows, targets = needed.shape
    try:
        noise = np.asarray(_plain(values), dtype=np.float64)
    except (TypeError, ValueError):
        noise = np.empty(0)
    if noise.shape not in ((), (rows,), (rows, 1), (rows, targets), (1, targets)):
        several = f", or shape ({rows}, {targets}) or (1, {targets})" if targets > 1 else ""
        raise InputError(
            f"noise_variance must be one number, or one for each of the {rows} rows{several}; got "
            f"shape {noise.shape}. Under cross-validation, pass it among the fit's params."
        )
    noise = np.broadcast_to(noise[:, None] if noise.ndim == 1 else noise, needed.shape)
    for row, target in np.argwhere(needed & ~((noise >= 0) & (noise <= LARGEST**2)))[:1]:
        raise InputError(
            f"noise_variance holds {noise[row, target]:g} at row {row} (counting from 0); give "
            "finite variances from 0 up, in y's units squared."
        )
    return noise
