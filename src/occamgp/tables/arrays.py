"""Arrays, tensors and data frames as finite float64 arrays, or a clear refusal."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_array, column_or_1d

from occamgp.errors import InputError
from occamgp.parameters import Vector

# Beyond this, squares and their reciprocals leave the range of float64.
_LARGEST = 1e100


def _plain(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return values


def column_names(table: Any) -> list[str] | None:
    """A data frame's column names, if they are all text."""
    names = list(getattr(table, "columns", []))
    return names if names and all(isinstance(name, str) for name in names) else None


def _refuse_bad_values(array: Vector, what: str, names: list[str] | None) -> None:
    bad = ~(np.abs(array) <= _LARGEST)
    if not bad.any():
        return
    place = np.argwhere(bad)[0]
    value, where = array[tuple(place)], f"row {place[0]}"
    if array.ndim == 2:
        where += f", column {names[place[1]]!r}" if names else f", column {place[1]}"
    if np.isfinite(value):
        raise InputError(f"{what} holds {value:.3g} at {where}; rescale it to below {_LARGEST:g}.")
    found = "a missing value (NaN)" if np.isnan(value) else "an infinity"
    raise InputError(
        f"{what} holds {found} at {where} (counting from 0; {bad.sum()} bad in all); "
        "drop those rows or fill them in."
    )


def as_inputs(values: Any) -> Vector:
    """(N, D) inputs."""
    try:
        array: Vector = check_array(
            _plain(values), dtype=np.float64, order="C", ensure_all_finite=False, input_name="X"
        )
    except ValueError as error:
        raise InputError(f"X must be a numeric table of rows and columns. {error}") from None
    _refuse_bad_values(array, "X", column_names(values))
    return array


def as_targets(values: Any, rows: int) -> Vector:
    """(N,) targets for `rows` inputs; an (N, 1) column will do."""
    if values is None:
        raise InputError("This requires y to be passed, but the target y is None.")
    try:
        array = check_array(
            _plain(values), dtype=np.float64, ensure_2d=False, ensure_all_finite=False
        )
        targets: Vector = column_or_1d(array, warn=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"y must hold one number for each row of X. {error}") from None
    if len(targets) != rows:
        raise InputError(f"X has {rows} rows but y has {len(targets)}; give one target per row.")
    _refuse_bad_values(targets, "y", None)
    return targets


def spread(array: Vector, what: str) -> Vector:
    """Each column's standard deviation; for a constant column its size, or 1 if that is zero."""
    span, size = np.ptp(array, axis=0), np.abs(array).max(axis=0)
    if np.any((span > 0) & (span < 1 / _LARGEST)):
        raise InputError(f"{what} varies by less than {1 / _LARGEST:g}; rescale it.")
    return np.where(span > 0, array.std(axis=0), np.where(size > 1 / _LARGEST, size, 1.0))
