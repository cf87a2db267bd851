"""How a fit is run, beside what it fits: shared among processes, and with a checkpoint."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from occamgp import ranks
from occamgp.auto.budget import INTERRUPTED, Budget
from occamgp.checks import switch
from occamgp.errors import InputError
from occamgp.storage.checkpoint import Checkpoint, digest
from occamgp.version import __version__


@dataclass(frozen=True)
class Running:
    checkpoint: str | os.PathLike[str] | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        switch("distributed", self.distributed)
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise InputError(f"checkpoint must be a file's path; got {self.checkpoint!r}.")

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[bool]:
        """Gives whether this process speaks for the fit."""
        with ranks.together(device) if self.distributed else nullcontext():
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
    def recorded(self, identity: bytes, budget: Budget) -> Iterator[None]:
        if self.checkpoint is None:
            yield
            return
        with Checkpoint(Path(self.checkpoint), identity) as journal:
            budget.journal = journal
            yield
            if budget.refusal != INTERRUPTED:
                journal.flush()
