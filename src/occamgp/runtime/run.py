"""What a fit runs with, beside the rows and the models that it is of."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self, TypeVar

import torch

from occamgp import checks
from occamgp.errors import InputError
from occamgp.policy import Policy
from occamgp.runtime import ranks
from occamgp.runtime.budget import INTERRUPTED, Budget
from occamgp.runtime.checkpoint import Checkpoint, digest
from occamgp.version import __version__


@dataclass(frozen=True, kw_only=True)
class Run:
    """Attributes:
    budget: The work and time that it may take. Progress is reported through it.
    tolerance: In nats per row.
    room: The bytes that a memory limit leaves for the algebra.
    checkpoint: A file that records the work, and from which the same fit resumes.
    distributed: Whether the ranks of torch.distributed share the work.
    """

    budget: Budget = field(default_factory=Budget)
    policy: Policy = field(default_factory=Policy)
    tolerance: float = 0.05
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    room: float = math.inf
    checkpoint: str | os.PathLike[str] | None = None
    distributed: bool = False

    def allowed(self, rows: int) -> float:
        """The nats by which the lower bound may sit below the estimate."""
        return self.tolerance * rows

    def gain(self, rows: int) -> float:
        """The nats that a step on a bound must promise to be worth taking."""
        return max(0.02, min(self.tolerance, 0.5) * rows / 100)

    def allow_for(self, rows: int) -> None:
        """Raise the budget's effort, if a bound on so many rows is due more."""
        if rows > self.policy.effort_rows[0]:
            self.budget.effort = self.policy.effort_for(rows)

    def share(self, parts: int, effort: float | None = None) -> Self:
        """With a fresh budget, for one of the `parts` that are left."""
        return replace(self, budget=self.budget.share(parts, effort))

    def __post_init__(self) -> None:
        checks.switch("distributed", self.distributed)
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise InputError(f"checkpoint must be a file's path; got {self.checkpoint!r}.")

    @contextmanager
    def joined(self) -> Iterator[bool]:
        """Gives whether this process speaks for the fit."""
        with ranks.together(self.device) if self.distributed else nullcontext():
            yield (together := ranks.current()) is None or together.rank == 0

    def agree_on(self, parts: Callable[[], list[object]]) -> bytes:
        """The digest of all that the answer depends on, which must be that of every rank."""
        if self.checkpoint is None and ranks.count() == 1:
            return b""
        identity = digest([__version__, *parts()])
        if not ranks.all_say(identity.hex()):
            raise InputError(
                "The ranks were given different rows or options; give each one the whole table, "
                "the same options and a whole number as random_state."
            )
        return identity

    @contextmanager
    def recorded(self, identity: bytes) -> Iterator[None]:
        if self.checkpoint is None:
            yield
            return
        with Checkpoint(Path(self.checkpoint), identity) as journal:
            self.budget.journal = journal
            yield
            if self.budget.refusal != INTERRUPTED:
                journal.flush()


Fitted = TypeVar("Fitted", covariant=True)


class Interruptible(Protocol[Fitted]):
    def fit(self, run: Run) -> Fitted: ...

    def best_so_far(self, run: Run) -> Fitted:
        """After an interrupt: what a few seconds' work can make of the state that was reached."""


def fit_all(
    fits: Sequence[Interruptible[Fitted]], run: Run
) -> tuple[list[Fitted], KeyboardInterrupt | None]:
    """They share a time limit. After Ctrl-C, each that is left gets a quick model."""
    models, interrupt = [], None
    for number, each in enumerate(fits):
        own = run.share(len(fits) - number)
        if interrupt is None:
            try:
                models.append(each.fit(own))
                continue
            except KeyboardInterrupt as error:
                interrupt = error
                ranks.part()
                run.budget.interrupt()
        own.budget.interrupt()
        models.append(each.best_so_far(own))
    return models, interrupt
