"""pandas and Polars frames, and arrays of objects, as tables."""

import math
from collections.abc import Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.tables.table import Table, as_text, check_size, duration_text, quoted
from occamgp.tables.zones import MOST_CHECKED, zone_of


def cell_text(value: Any) -> str | None:
    """A Python value as text that reads back to it."""
    if isinstance(value, np.timedelta64):
        return as_text(_from_array(np.array([value])))[0]  # type: ignore[no-any-return]
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]").item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, Real | Decimal):
        return None if math.isnan(value) else str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return duration_text(value, getattr(value, "nanoseconds", 0))
    if isinstance(value, dict | list | set | tuple | np.ndarray | complex):
        raise TypeError(
            f"Each cell of this argument must be a string, a number or a date; got a "
            f"{type(value).__name__}. Leave its column out."
        )
    return str(value)


def _from_array(values: np.ndarray) -> pl.Series:
    if values.dtype.kind in "biu":
        return pl.Series(values)
    if values.dtype.kind in "Mm":
        unit = "ns" if np.datetime_data(values.dtype)[0] in ("ns", "ps", "fs", "as") else "us"
        found = values.astype(f"{values.dtype.kind}8[{unit}]")
        if unit == "ns" and np.any((found != values) & ~np.isnat(values)):
            raise InputError("Times are read to the nanosecond; give finer ones as numbers.")
        return pl.Series(found)
    if values.dtype.kind == "f" or all(type(value) in (int, float) for value in values):
        return pl.Series(values.astype(np.float64))
    cells = [value if type(value) is str else cell_text(value) for value in values]
    return pl.Series(cells, dtype=pl.String)


def _from_pandas(column: Any) -> pl.Series:
    """By way of NumPy, since Polars' own conversion needs PyArrow."""
    dtype = column.dtype
    if dtype.name == "category":
        levels = [cell_text(level) for level in column.cat.categories]
        cells = np.array([*levels, None], dtype=object)[column.cat.codes.to_numpy()]
        return pl.Series(cells.tolist(), dtype=pl.String).cast(pl.Categorical)
    if getattr(dtype, "tz", None) is not None:
        some = column.dropna().iloc[:: 1 + len(column) // MOST_CHECKED]
        zone = zone_of([each.to_pydatetime(warn=False) for each in some])
        found = _from_array(column.dt.tz_convert(None).to_numpy())
        return found.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    if isinstance(dtype, np.dtype):
        return _from_array(column.to_numpy())
    if dtype.kind == "f":
        return pl.Series(column.to_numpy(dtype=np.float64, na_value=np.nan))
    cells = column.to_numpy(dtype=object, na_value=None)
    if dtype.kind in "iu":
        return pl.Series(cells.tolist(), dtype=pl.Int64 if dtype.kind == "i" else pl.UInt64)
    return _from_array(cells)


def _any_from_pandas(column: Any) -> pl.Series:
    try:
        return _from_pandas(column)
    except TypeError:  # cells that are collections; a list column is left out with a notice
        return pl.Series([[str(cell)] for cell in column])


def typed_table(
    source: str,
    names: list[str],
    columns: list[pl.Series],
    *,
    named: bool = True,
    declared: Iterable[int] = (),
) -> Table:
    """Another library's own column type, such as pandas' periods, gives what is stored for it."""
    table = Table(
        source=source, names=names, columns=columns, named=named, declared=frozenset(declared)
    )
    for position, column in enumerate(columns):
        if hasattr(column.dtype, "ext_storage"):
            columns[position] = column.ext.storage()
            table.notices.append(
                f"Column {quoted(table.name(position))} has a type that only its maker knows, and "
                f"is read as the {columns[position].dtype.base_type()} values stored for it."
            )
    return table


def as_table(values: Any, source: str) -> Table | None:
    """A frame or a 2-D array that is not all numbers; None for anything else."""
    if isinstance(values, Table):
        return values
    if isinstance(values, pl.LazyFrame):
        values = values.collect()
    types: list[Any] = []
    if isinstance(values, np.ndarray) and values.ndim == 2:
        names: list[Any] = list(range(values.shape[1]))
        columns = [_from_array(column) for column in values.T]
    elif hasattr(values, "iloc") and values.ndim == 2:
        names, types = list(values.columns), [getattr(t, "pyarrow_dtype", t) for t in values.dtypes]
        columns = [_any_from_pandas(column) for _, column in values.items()]
    elif isinstance(values, pl.DataFrame) or hasattr(values, "column_names"):  # or Arrow's
        frame = pl.DataFrame(values)
        names, columns = frame.columns, frame.get_columns()
        types = getattr(getattr(values, "schema", None), "types", [])
    else:
        return None
    if not columns or not len(columns[0]):
        raise InputError(f"{source} is empty; it needs at least one row and one column.")
    check_size(source, len(columns[0]), len(columns))
    named = names != list(range(len(names)))
    names = [str(name) if named else f"x{name}" for name in names]
    # Polars unpacks one of Arrow's dictionaries unless it holds text.
    declared = [position for position, kind in enumerate(types) if hasattr(kind, "index_type")]
    return typed_table(source, names, columns, named=named, declared=declared)
