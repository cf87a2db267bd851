"""Targets that are classes, from a caller's y or from a file's column."""

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from occamgp.errors import InputError, warn
from occamgp.tables import categories, numbers
from occamgp.tables.cells import Cells
from occamgp.tables.learning import mostly_measurements
from occamgp.tables.table import Floats, as_text, counted, quoted

MOST_CLASSES = 1000
_FEW_AMOUNTS = 10  # such as 1st and 2nd, or 5 mg and 10 mg, which may well be classes
_FEW_CLASSES = 20  # which may well have one row each


@dataclass(frozen=True, eq=False)
class Labels:
    """`codes` (N,) are places in the sorted `classes`, and NaN where a label is missing."""

    name: str
    classes: NDArray[Any]
    codes: Floats

    @property
    def counts(self) -> NDArray[np.intp]:
        present = self.codes[~np.isnan(self.codes)].astype(np.intp)
        return np.bincount(present, minlength=len(self.classes))


def _checked(labels: Labels, *, fractional: bool) -> Labels:
    count, name, rows = len(labels.classes), quoted(labels.name), int(labels.counts.sum())
    if count == 0:
        raise InputError(f"Target {name} is missing (NaN) in every row; give it values.")
    if count == 1:
        raise InputError(
            f"Target {name} has only one class, {quoted(str(labels.classes[0]))}, so there is "
            "nothing to tell apart; add rows of another class."
        )
    if fractional and (2 * count > rows or count > _FEW_CLASSES):
        raise InputError(
            f"Unknown label type: target {name} has {count:,} values with fractions, so it looks "
            "continuous; use regression, or group the values into classes."
        )
    if count > MOST_CLASSES or (count > _FEW_CLASSES and 2 * np.sum(labels.counts == 1) > rows):
        why = (
            f"the limit is {MOST_CLASSES:,}" if count > MOST_CLASSES else "most rows have their own"
        )
        raise InputError(
            f"Target {name} has {count:,} classes in {counted(rows, 'row')}, and {why}; group "
            "them, or use regression if they are amounts."
        )
    return labels


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _of_objects(values: list[Any]) -> tuple[NDArray[Any], Floats]:
    distinct = list(dict.fromkeys(values))
    try:
        distinct.sort()
    except TypeError:  # of several kinds
        distinct.sort(key=lambda value: (type(value).__name__, str(value)))
    places = {value: float(place) for place, value in enumerate(distinct)}
    classes = np.fromiter(distinct, object, len(distinct))
    if len({type(value) for value in distinct}) == 1 and isinstance(distinct[0], int | float):
        classes = np.array(distinct)  # they were objects only for the gaps among them
    return classes, np.array([places[value] for value in values])


def _as_array(y: Any) -> NDArray[Any]:
    if hasattr(y, "detach"):
        return np.asarray(y.detach().cpu().numpy())
    if len(getattr(y, "columns", ())) == 1 and hasattr(y, "shape"):
        return _as_array(y[next(iter(y.columns))])[:, None]
    # NumPy would make floats of whole numbers that have gaps.
    if isinstance(y, pl.Series) and y.has_nulls():
        y = y.to_list()
    elif hasattr(y, "to_pylist"):  # Arrow's
        y = y.to_pylist()
    elif isinstance(y, np.ma.MaskedArray):
        y = y.tolist()
    elif hasattr(y, "isna") and not isinstance(getattr(y, "dtype", np.dtype(float)), np.dtype):
        y = np.asarray(y.astype(object)) if y.isna().any() else y
    try:
        array = np.asarray(y)
    except ValueError:
        raise InputError("y must hold one label for each row of X.") from None
    # NumPy would turn into text the numbers or a NaN beside any text, and an enumeration's members.
    altered = isinstance(y, list | tuple) and array.ndim == 1 and array.dtype.kind in "US"
    if altered and {type(each) for each in y} not in ({str}, {np.str_}):
        return np.fromiter(y, object, len(y))
    return array


def declared_ranks(y: Any, classes: NDArray[Any]) -> list[int] | None:
    """Each class's place in the order that y declares, if it declares one."""
    kind = getattr(y, "dtype", None)
    if not (getattr(kind, "ordered", False) or isinstance(kind, pl.Enum)):
        return None
    present = set(classes.tolist())
    declared = [each for each in getattr(kind, "categories", ()) if each in present]
    return list(map(declared.index, classes.tolist()))


def warn_of_column() -> None:
    """As scikit-learn's estimators of one target do."""
    from sklearn.exceptions import DataConversionWarning  # slow to import, for the command line

    message = "A column-vector y was passed when a 1d array was expected; it is read as one."
    warn(message, category=DataConversionWarning)


def label_array(y: Any, rows: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A caller's labels (rows,), and which are present. Only None and NaN are missing."""
    if y is None:
        raise InputError("This requires y to be passed, but the target y is None.")
    values = _as_array(y)
    if values.ndim == 2 and values.shape[1] == 1:
        warn_of_column()
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(
            f"y must hold one label for each row of X, but has shape {values.shape}; give the "
            "labels themselves, not one-hot codes, and one target at a time."
        )
    if len(values) != rows:
        raise InputError(f"X has {rows} rows but y has {len(values)}; give one label per row.")
    if values.dtype.kind != "O":
        return values, np.asarray(values == values)
    if not all(isinstance(value, Hashable) for value in values):
        raise InputError("Each label must be one value, such as a text or a number.")
    return values, ~np.array([_is_missing(value) for value in values])


def as_labels(y: Any, rows: int) -> Labels:
    (values, present), codes = label_array(y, rows), np.full(rows, np.nan)
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if values.dtype.kind == "O":
        classes, codes[present] = _of_objects(values[present].tolist())
    else:
        classes, codes[present] = np.unique(values[present], return_inverse=True)
    if classes.dtype.kind == "c" or (classes.dtype.kind == "f" and np.isinf(classes).any()):
        raise InputError("Unknown label type: y holds an infinity or a complex number; correct it.")
    fractional = classes.dtype.kind == "f" and bool(np.any(classes != np.round(classes)))
    return _checked(Labels(str(names[0] or "y"), classes, codes), fractional=fractional)


def holds_classes(cells: Cells, position: int) -> bool:
    """Whether a column is text or truth values, and not mostly numbers, dates or amounts."""
    if position in cells.table.declared:
        return True
    try:
        reading = cells.guess(position)
    except InputError:  # numbers or dates with a fault, which reading them as such will name
        return False
    values, unit = reading.values, reading.notation.unit
    if unit and not numbers.are_symbols(pl.Series([unit]))[0]:
        return values.n_unique() <= min(_FEW_AMOUNTS, len(values) // 2)
    if values.dtype == pl.String and values.n_unique() > _FEW_AMOUNTS:
        return not mostly_measurements(values)
    return bool(values.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Boolean))


def labels_in(cells: Cells, position: int) -> Labels:
    """A file's column. Spellings merge as those of a category do, and the commonest is kept."""
    name, text = cells.table.name(position), as_text(cells.labels(position))
    # Merging must leave something to tell apart, as it does not for the genotypes AA, Aa and aa.
    merged = categories.spellings(text)
    found = categories.found_in(cells, position, text, merged if len(merged) == 1 else ())
    uses = Counter(text)
    whole = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", key) for key in found)
    keys = sorted(found, key=int) if whole else list(found)
    classes = np.array(
        [int(key) for key in keys]
        if whole
        else [max(found[key], key=uses.__getitem__) for key in keys]
    )
    fractional = any(re.fullmatch(r"-?\d*[.,]\d+", key) for key in keys)
    return _checked(Labels(name, classes, categories.encode(text, keys)), fractional=fractional)
