"""What the machine offers a fit: memory, in bytes, and other processes."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import psutil

from occamgp.errors import InputError
from occamgp.policy import Policy

_LEAST_LIMIT = 1e9


def launched() -> tuple[int, int]:
    """This process's rank and the number of ranks, as a launcher such as torchrun has set them."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _group_limits(root: Path) -> Iterator[int]:
    """Those of this process's control groups and of all above them, as under Docker or SLURM."""
    groups = ["/"]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            groups += [group] * (not controllers or "memory" in controllers.split(","))
    for level in (each for own in map(Path, groups) for each in (own, *own.parents)):
        # Version 2, and then version 1. A group without a limit says "max".
        for name in (f".{level}/memory.max", f"memory{level}/memory.limit_in_bytes"):
            with suppress(ValueError, OSError):
                yield int((root / "sys/fs/cgroup" / name).read_text())


def installed(root: Path = Path("/")) -> float:
    """The machine's memory, or less if a container or a batch job has a limit."""
    return float(min([psutil.virtual_memory().total, *_group_limits(root)]))


def in_words(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e10 else f"{size / 1e9:.2g} GB"


def columns_held(inputs: int, gappy: int = 0, *, curves: bool) -> int:
    """With a flag and a noise for each input that is `gappy`, and the terms of noise `curves`."""
    return inputs + 2 * gappy + curves * min(8 * inputs, max(96, inputs))


def _per_row(inputs: int, targets: int) -> float:
    """The copies of a table that a fit keeps, and its vectors."""
    return 8.0 * ((5 + 3 * targets) * inputs + 24 + 12 * targets)


@dataclass(frozen=True)
class Memory:
    """What a fit's process may hold. `limit` is the user's, and infinite if there is none."""

    limit: float
    policy: Policy

    @classmethod
    def of(cls, given: object, policy: Policy) -> "Memory":
        """From a number of bytes, a text such as "4GB", or None."""
        if given is None:
            return cls(math.inf, policy)
        size = float(given) if isinstance(given, Real) else math.nan
        text = given.strip().lower() if isinstance(given, str) else ""
        if found := re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text):
            size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if not size >= _LEAST_LIMIT:
            raise InputError(
                "The memory limit must be a size such as '4GB', or a number of bytes, and at least "
                f"{in_words(_LEAST_LIMIT)}, as the libraries take over half that; got {given!r}."
            )
        return cls(size, policy)

    @property
    def spare(self) -> float:
        """For a table."""
        return (
            min(self.limit, 0.8 * installed()) - self.policy.library_bytes - self.policy.least_room
        )

    def holds(self, rows: int, inputs: int, targets: int) -> bool:
        # Without a limit, a small table is worth trying on any machine.
        spare = self.spare if self.limit < math.inf else max(self.spare, self.policy.least_room)
        return rows * _per_row(inputs, targets) <= spare

    def refusal(self, what: str, needed: float, remedy: str) -> InputError:
        """`needed` is beside the libraries and the least room."""
        most = min(self.limit, 0.8 * installed())
        whose = "the memory limit is" if most == self.limit else "this machine can spare"
        needed += self.policy.library_bytes + self.policy.least_room
        return InputError(
            f"{what} needs {in_words(needed)}, and {whose} {in_words(most)}; {remedy}"
        )

    def too_long(self, rows: int, inputs: int, targets: int, remedy: str) -> InputError:
        what = f"Holding {rows:,} rows of {inputs:,} numbers"
        return self.refusal(what, rows * _per_row(inputs, targets), remedy)

    def room_beside(self, rows: int, inputs: int, targets: int) -> float:
        """What the user's limit leaves for algebra. The machine's size changes no answer."""
        if not self.holds(rows, inputs, targets):
            remedy = "stream them from a Parquet file or a memory-mapped array, or keep fewer."
            raise self.too_long(rows, inputs, targets, remedy)
        return self.limit - self.policy.library_bytes - rows * _per_row(inputs, targets)

    def sample_size(self, rows: int, inputs: int, targets: int) -> int:
        """Of a table that is streamed."""
        least, most = self.policy.streamed_sample
        if not self.holds(fewest := min(rows, least), inputs, targets):
            raise self.too_long(
                fewest, inputs, targets, "even a sample is too large, so keep fewer."
            )
        affordable = min(self.spare / 2 / _per_row(inputs, targets), most)
        return min(rows, max(fewest, int(affordable)))
