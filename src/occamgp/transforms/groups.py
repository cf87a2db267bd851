"""Finite groups that rearrange an input, for invariance that is strict."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from occamgp.errors import InputError

MOST_MEMBERS = 120


class Group(ABC):
    """Its first member changes nothing."""

    name: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def apply(self, images: Tensor, member: int) -> Tensor:
        """Images (B, C, H, W) under one member."""

    @abstractmethod
    def misfit(self, height: int, width: int) -> str | None:
        """Why it cannot act on inputs of this size, if it cannot."""


@dataclass(frozen=True)
class Moves(Group):
    """Each member mirrors left and right or does not, and then makes some quarter turns."""

    name: str
    members: tuple[tuple[bool, int], ...]

    def __len__(self) -> int:
        return len(self.members)

    def apply(self, images: Tensor, member: int) -> Tensor:
        mirrors, turns = self.members[member]
        images = images.flip(3) if mirrors else images
        return images.rot90(turns, (2, 3)).contiguous() if turns else images

    def misfit(self, height: int, width: int) -> str | None:
        if height != width and any(turns % 2 for _, turns in self.members):
            return f"needs square images, not {height} by {width}"
        if height == 1 and any(turns for _, turns in self.members):
            return "needs images, not signals"
        return None


def _moves(name: str, mirrors: Sequence[bool], turns: Sequence[int]) -> Moves:
    return Moves(name, tuple((mirror, turn) for mirror in mirrors for turn in turns))


NO_SYMMETRY = _moves("none", [False], [0])
BY_NAME = {
    group.name: group
    for group in (
        NO_SYMMETRY,
        _moves("horizontal_flip", [False, True], [0]),
        Moves("vertical_flip", ((False, 0), (True, 2))),
        _moves("half_turn", [False], [0, 2]),
        _moves("flips", [False, True], [0, 2]),
        _moves("quarter_turns", [False], range(4)),
        _moves("flips_and_turns", [False, True], range(4)),
    )
}


class Permutations(Group):
    """All the orders of a table's columns that these `orders` generate.

    Each lists every column's number once: [1, 0, 2] swaps the first two of three.
    """

    def __init__(self, *orders: Iterable[int]) -> None:
        self.orders = [np.asarray(list(o) if isinstance(o, Iterable) else o) for o in orders]
        size = self.orders[0].size if orders else 0
        for order in self.orders or [np.empty(0)]:
            whole = order.ndim == 1 and order.dtype.kind in "iu"
            if not (whole and sorted(order.tolist()) == list(range(size))):
                raise InputError(
                    "Permutations takes one or more lists, each with every column's number once, "
                    f"such as Permutations([1, 0, 2]); got {order.tolist()}."
                )
        self.name = repr(self)
        self._members = [list(range(size))]
        for member in self._members:  # which grows until it is closed
            for product in (order[member].tolist() for order in self.orders):
                self._members += [product] * (product not in self._members)
            if len(self._members) > MOST_MEMBERS:
                raise InputError(
                    f"These orders generate more than {MOST_MEMBERS} permutations; give fewer, or "
                    "sort the columns that are interchangeable before fitting."
                )

    def __len__(self) -> int:
        return len(self._members)

    def apply(self, images: Tensor, member: int) -> Tensor:
        return images[..., self._members[member]]

    def misfit(self, height: int, width: int) -> str | None:
        size = len(self._members[0])
        return None if (height, width) == (1, size) else f"needs a table of {size} columns"

    def __repr__(self) -> str:
        return f"Permutations({', '.join(str(order.tolist()) for order in self.orders)})"
