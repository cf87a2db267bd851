"""The rows of a fit, once they have been read, checked and encoded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from occamgp.conditions import Conditions
from occamgp.errors import warn
from occamgp.tables.layout import Layout
from occamgp.tables.lazy import BlockSource
from occamgp.tables.table import Floats


def _warn(notices: list[str]) -> None:
    warn(*notices)


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingTable:
    """An estimator's `fit` makes one from X and y, or takes one in place of X.

    Attributes:
        encoded, targets: (N, D) and (N, T), NaN where missing. With a `source` they are a sample.
        names: The targets'.
        classes, ranks: The labels, if the targets are places among them; and any declared order.
        known_noise, noise_columns: (N, T) any variances that were given, and a file's columns or
            the numbers that gave them.
        conditions, condition_columns: How each row was observed, and a file's columns that say.
        notices, tell: What the user should know, and how it is said once the fit is accepted.
    """

    layout: Layout
    encoded: Floats
    targets: Floats
    names: list[str]
    classes: NDArray[Any] | None = None
    ranks: list[int] | None = None
    known_noise: Floats | None = None
    noise_columns: list[str] = field(default_factory=list)
    conditions: Conditions = field(default_factory=Conditions)
    condition_columns: dict[str, str] = field(default_factory=dict)
    source: BlockSource | None = None
    notices: list[str] = field(default_factory=list)
    tell: Callable[[list[str]], None] = _warn

    def accepted(self) -> None:
        """Nothing can be refused any more."""
        self.tell(self.notices)
