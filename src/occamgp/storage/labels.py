"""Classes' labels, of any usual type, in JSON."""

from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occamgp.errors import InputError

# For labels that JSON lacks: the type, and how it is written and read. Subclasses come first.
_KINDS: dict[str, tuple[type, Any, Any]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
}


def _written(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, str | int | float):
        return label
    for name, (kind, write, _) in _KINDS.items():
        if isinstance(label, kind):
            return [name, write(label)]
    if type(label).__name__ == "Interval":  # as pandas.cut gives
        return ["interval", [_written(label.left), _written(label.right), label.closed, str(label)]]
    raise InputError(
        f"A model file cannot hold labels of the type {type(label).__name__}; fit with text or "
        "numbers for them, or pickle the estimator."
    )


def _read(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    if stored[0] != "interval":
        return _KINDS[stored[0]][2](stored[1])
    *ends, closed, text = stored[1]
    try:
        import pandas
    except ModuleNotFoundError:
        return text
    ends = [pandas.Timestamp(_read(end)) if isinstance(end, list) else end for end in ends]
    return pandas.Interval(*ends, closed)


def describe(classes: NDArray[Any]) -> dict[str, Any]:
    values = classes.view(np.int64) if classes.dtype.kind in "Mm" else classes
    return {"dtype": classes.dtype.str, "values": [_written(each) for each in values]}


def restore(stored: dict[str, Any]) -> NDArray[Any]:
    return np.array([_read(each) for each in stored["values"]], dtype=stored["dtype"])
