"""The limits on a fit, and what has been spent of them."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from occamgp.policy import Policy
from occamgp.runtime import ranks

_AFTER_INTERRUPT = 3e11
_TRAINING_SHARES = 0.25, 0.6  # the least and the most of a time limit

TOLERANCE, BOUNDED_EFFORT, TIME_LIMIT, INTERRUPTED = (
    "tolerance",
    "effort",
    "time_limit",
    "interrupted",
)


@dataclass(frozen=True)
class Progress:
    """What the fit is doing, and the value that it is maximising, in nats."""

    stage: str
    value: float | None = None


Record = dict[str, NDArray[Any]]


class Journal(Protocol):
    def recalled(self, key: Sequence[object], compute: Callable[[], Record]) -> Record:
        """The next record if it has this key, or else a new one. That may grow until the next."""

    def discard(self) -> None:
        """Keep no record of the last step."""


class Budget:
    """Counts work, and refuses what would pass the effort bound or the time limit.

    Attributes:
        effort: The work allowed for training. Every rank that shares a fit adds as much.
        journal: Where the long steps are recorded, if anywhere; see `occamgp.inference.journal`.
        reserve: The final work for which training must leave time.
        refusal: Why work was last refused, or None.
        trace, brackets: A record of (work spent, value) for training's steps, and of
            (work spent, lower, upper) for the evidence.
    """

    def __init__(
        self,
        time_limit: float | None = None,
        listener: Callable[[Progress], None] | None = None,
        journal: Journal | None = None,
        effort: float = Policy.effort,
    ) -> None:
        self.spent, self.journal, self.effort = 0.0, journal, effort
        self.refusal: str | None = None
        self.reserve = 0.0
        self._time_limit = time_limit
        self._started = time.perf_counter() if time_limit is not None else math.nan
        self._listener = listener
        self._interrupted_at = math.inf
        self.trace: list[tuple[float, float]] = []
        self.brackets: list[tuple[float, float, float]] = []

    def spend(self, work: float) -> None:
        self.spent += work

    def allows(self, work: float, *, final: bool = False) -> bool:
        """Whether `work` fits. Work that is `final` may use what training must leave over."""
        if self.spent + work > self._interrupted_at + _AFTER_INTERRUPT:
            return False
        if not self.has_time_for(work, final=final):
            return False
        if self.spent + work > self.effort * ranks.count() * (2 if final else 1):
            return self._refuse(BOUNDED_EFFORT)
        return True

    def has_time_for(self, work: float, *, final: bool = True) -> bool:
        """Within any time limit, of which training must leave a share, and the `reserve`."""
        if self._time_limit is None:
            return True
        elapsed = time.perf_counter() - self._started
        # The pace so far, leaning on a typical one until there is work to measure it by.
        pace, limit = (
            (min(elapsed, self.spent / 1e10) + 0.5) / (self.spent + 5e10),
            self._time_limit,
        )
        share = np.clip(1 - self.reserve * pace / (limit + 1e-9), *_TRAINING_SHARES)
        late = ranks.agreed_number(elapsed + work * pace > limit * (1.0 if final else share))
        return not late or self._refuse(TIME_LIMIT)

    def take(self, work: float, *, final: bool = False) -> bool:
        """Spend `work` if it is allowed."""
        allowed = self.allows(work, final=final)
        self.spent += work if allowed else 0.0
        return allowed

    def _refuse(self, reason: str) -> bool:
        if self.refusal in (None, BOUNDED_EFFORT):
            self.refusal = reason
        return False

    def stop_reason(self, *, finished: bool) -> str:
        """`finished` says that training converged, and that the bound is within the tolerance."""
        if self.refusal not in (None, BOUNDED_EFFORT):
            return str(self.refusal)
        return TOLERANCE if finished else BOUNDED_EFFORT

    def interrupt(self) -> None:
        """Leave only a few seconds' work, for turning the best state so far into a model."""
        self.refusal, self._interrupted_at, self.journal = INTERRUPTED, self.spent, None

    def share(self, parts: int, effort: float | None = None) -> "Budget":
        """A fresh budget for one of the `parts` fits that are left, with its share of the time."""
        seconds = None
        if self._time_limit is not None:
            seconds = (self._time_limit - (time.perf_counter() - self._started)) / parts
        return Budget(seconds, self._listener, self.journal, effort or self.effort)

    def report(self, stage: str, value: float | None = None) -> None:
        if value is not None and math.isfinite(value):
            self.trace.append((self.spent, value))
        if self._listener is not None:
            self._listener(Progress(stage, value))

    def record_bracket(self, lower: float, upper: float) -> None:
        if math.isfinite(lower + upper):
            self.brackets.append((self.spent, lower, upper))
