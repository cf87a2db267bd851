"""What is known of how each row was observed, beside its inputs and its target."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occamgp.errors import InputError

_Values = NDArray[np.float64]
EXPOSURE, TRIALS, CENSORED, WEIGHT = "exposure", "trials", "censored", "sample_weight"
USUAL = {EXPOSURE: 1.0, TRIALS: 1.0, CENSORED: 0.0, WEIGHT: 1.0}  # where none is given
_RULES = {
    EXPOSURE: "numbers above 0",
    TRIALS: "whole numbers from 1",
    CENSORED: "1 where the truth is above the value, -1 where it is below, and 0 where it is exact",
    WEIGHT: "numbers from 0 up",
}


def first_fault(name: str, values: _Values, needed: Any = True) -> tuple[int, str] | None:
    """The first of the `needed` rows whose value cannot be one of these, and the remedy."""
    allowed = {
        EXPOSURE: values > 0,
        TRIALS: (values >= 1) & (values == np.round(values)),
        CENSORED: np.isin(values, (-1, 0, 1)),
        WEIGHT: values >= 0,
    }
    wrong = np.flatnonzero(needed & ~(allowed[name] & (values < 1e100)))
    return (int(wrong[0]), f"give {_RULES[name]}") if len(wrong) else None


@dataclass(frozen=True, eq=False)
class Conditions:
    """The `columns` (N,) that were given, by the names above. It is false if there are none."""

    columns: dict[str, _Values] = field(default_factory=dict)

    @classmethod
    def of(cls, needed: Any, **given: Any) -> "Conditions":
        """From a caller's arguments. `needed` (N,) marks the rows that must have values."""
        found = {}
        for name, values in ((k, v) for k, v in given.items() if v is not None):
            try:
                own = np.array(values.cpu() if hasattr(values, "cpu") else values, np.float64)
                own = np.broadcast_to(own[:, 0] if own.shape[1:] == (1,) else own, len(needed))
            except (TypeError, ValueError):
                raise InputError(
                    f"{name} must be one number, or one for each of the {len(needed):,} rows."
                ) from None
            if fault := first_fault(name, own, needed):
                row, remedy = fault
                raise InputError(
                    f"{name} holds {own[row]:g} at row {row} (counting from 0); {remedy}."
                )
            found[name] = np.where(needed, own, USUAL[name])
        return cls(found)

    def __bool__(self) -> bool:
        return bool(self.columns)

    def __getitem__(self, rows: Any) -> "Conditions":
        return Conditions({name: values[rows] for name, values in self.columns.items()})

    def get(self, name: str, count: int) -> _Values:
        """(count,), whether or not it was given."""
        return np.broadcast_to(self.columns.get(name, USUAL[name]), count)

    def sizes(self, count: int) -> _Values:
        """(count,) by which an observation's mean is larger than the function's."""
        return self.get(EXPOSURE, count) * self.get(TRIALS, count)

    def counted(self, targets: _Values) -> _Values:
        """The targets (N, T), missing in the rows that have no weight."""
        if WEIGHT not in self.columns:
            return targets
        found = np.where(self.columns[WEIGHT][:, None] > 0, targets, np.nan)
        if np.isnan(found).all(axis=0).any():
            raise InputError("Every row's weight is zero; give some a weight above that.")
        return found

    def only(self, names: Iterable[str]) -> "Conditions":
        return Conditions({name: self.columns[name] for name in names if name in self.columns})

    def followed_by(self, new: "Conditions") -> "Conditions":
        for name in sorted(self.columns.keys() ^ new.columns.keys()):
            raise InputError(
                f"Give {name} for both the training rows and the new ones, or neither."
            )
        return Conditions({k: np.append(v, new.columns[k]) for k, v in self.columns.items()})
