"""Inputs, outputs and targets that come as several tensors, as in a dict or a tuple."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

IGNORED = -100  # the label that PyTorch's losses leave out


@dataclass(frozen=True, eq=False)
class Several:
    """Tensors that all have the rows first. It does what one such tensor does with its rows."""

    parts: tuple[Tensor, ...]
    names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, rows: Any) -> "Several":
        return mapped(self, lambda part: part[rows])

    def split(self, size: int) -> list["Several"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    @property
    def plain(self) -> Any:
        """As the user has them."""
        return self.parts if self.names is None else dict(zip(self.names, self.parts, strict=True))


Rows = Tensor | Several
Alike = TypeVar("Alike", bound=Rows)


def parts_of(rows: Rows) -> tuple[Tensor, ...]:
    return rows.parts if isinstance(rows, Several) else (rows,)


def like(rows: Alike, parts: Sequence[Tensor]) -> Alike:
    found: Any = Several(tuple(parts), rows.names) if isinstance(rows, Several) else parts[0]
    return found  # type: ignore[no-any-return]


def mapped(rows: Alike, change: Callable[[Tensor], Tensor]) -> Alike:
    return like(rows, [change(part) for part in parts_of(rows)])


def shapes_of(rows: Rows) -> list[tuple[int, ...]]:
    """Of one row."""
    return [tuple(part.shape[1:]) for part in parts_of(rows)]


def in_words(rows: Rows) -> str:
    return ", ".join(f"{tuple(part.shape)} and type {part.dtype}" for part in parts_of(rows))


def joined(each: Sequence[Alike]) -> Alike:
    return like(each[0], [torch.cat(parts) for parts in zip(*map(parts_of, each), strict=True)])


def flat(rows: Rows) -> Tensor:
    """(B, W) all their numbers, side by side."""
    lines = [part.reshape(len(part), -1) for part in parts_of(rows)]
    return torch.cat(lines, dim=1) if lines[1:] else lines[0]


def as_rows(given: Any) -> Rows | None:
    """None unless it is a tensor, or holds some. A dict's other values, such as texts, go."""
    if isinstance(given, Mapping):
        named = {str(k): v for k, v in given.items() if isinstance(v, Tensor) and v.ndim}
        return Several(tuple(named.values()), tuple(named)) if named else None
    if isinstance(given, tuple | list) and given:
        whole = all(isinstance(each, Tensor) and each.ndim for each in given)
        return (Several(tuple(given)) if given[1:] else given[0]) if whole else None
    return (
        given if isinstance(given, Several) or (isinstance(given, Tensor) and given.ndim) else None
    )
