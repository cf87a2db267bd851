"""The kernel interface, and kernels made of other kernels."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.runtime.threads import chunks


class Kernel(nn.Module):
    """The base of all covariance functions, and a torch module.

    Calling `k(a, b)` or `k(a)` gives the covariance matrix: an array from arrays, and a
    differentiable tensor from tensors. `k1 + k2` and `k1 * k2` are kernels too; index one for its
    parts. A built-in kernel gives its values back as attributes.

    A subclass defines `forward(a, b)` from (A, D) and (B, D) to (A, B), and may define `diag(a)`.
    Fitting learns each `nn.Parameter`, except those with `requires_grad=False`.
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Covariances (A, B) between the rows of a (A, D) and b (B, D), all float64."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(a, b).")

    def diag(self, a: Tensor) -> Tensor:
        """Variances (A,) of the rows of a (A, D). Override it if there is a quicker way."""
        return torch.cat([self.forward(a[rows], a[rows]).diagonal() for rows in chunks(len(a), 64)])

    def __call__(self, a: Any, b: Any = None) -> Any:
        b = a if b is None else b
        left, right = _as_points(a), _as_points(b)
        if left.shape[-1] != right.shape[-1]:
            raise InputError(
                f"The two sets of points have {left.shape[-1]} and {right.shape[-1]} columns; "
                "give both the same columns."
            )
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return super().__call__(left, right)
        with torch.no_grad():
            return super().__call__(left, right).numpy()

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum([self, other]) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product([self, other]) if isinstance(other, Kernel) else NotImplemented

    def on(self, columns: int | Iterable[int]) -> "Kernel":
        """This kernel applied to the given input columns only, counted from 0."""
        return Columns(self, columns)


def _as_points(values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values, dtype=np.float64, order="C"))
    if values.ndim == 0:
        raise InputError("A kernel takes points of shape (rows, columns), not one number.")
    points: Tensor = values.to(torch.float64)
    return points[:, None] if points.ndim == 1 else points


class Combination(Kernel):
    """Kernels joined entry by entry. `kernel[i]` is the i-th of them."""

    join: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    def __init__(self, parts: Iterable[Kernel]) -> None:
        super().__init__()
        self.parts = nn.ModuleList()
        for part in parts:
            nested = isinstance(part, Combination) and type(part) is type(self)
            self.parts.extend(part.children_in_order() if nested else [part])  # type: ignore[operator]

    def children_in_order(self) -> list[Kernel]:
        """Unlike `children`, lists a kernel that is used twice both times."""
        return [part for part in self.parts if isinstance(part, Kernel)]

    def __getitem__(self, position: int) -> Kernel:
        return self.children_in_order()[position]

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return reduce(type(self).join, (part.forward(a, b) for part in self.children_in_order()))

    def diag(self, a: Tensor) -> Tensor:
        return reduce(type(self).join, (part.diag(a) for part in self.children_in_order()))


class Sum(Combination):
    join = operator.add

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(Combination):
    join = operator.mul

    def __repr__(self) -> str:
        return " * ".join(map(_bracketed, self.parts))


def terms_of(kernel: Kernel) -> list[Kernel]:
    """The kernels of which it is the sum."""
    return kernel.children_in_order() if type(kernel) is Sum else [kernel]


def _bracketed(kernel: nn.Module) -> str:
    return f"({kernel!r})" if isinstance(kernel, Combination) else repr(kernel)


class Columns(Kernel):
    """A kernel that sees only some of the input columns."""

    def __init__(self, kernel: Kernel, columns: int | Iterable[int]) -> None:
        super().__init__()
        listed: list[Any] = list(columns) if isinstance(columns, Iterable) else [columns]
        if not listed or not all(
            isinstance(column, Integral) and not isinstance(column, bool) and int(column) >= 0
            for column in listed
        ):
            raise InputError(f"Give columns as positions counted from 0, not {columns!r}.")
        self.kernel = kernel
        self.columns = [int(column) for column in listed]

    def select(self, a: Tensor) -> Tensor:
        if max(self.columns) >= a.shape[-1]:
            raise InputError(
                f"The kernel uses column {max(self.columns)}, but the inputs have "
                f"{a.shape[-1]} columns; positions count from 0."
            )
        return a[..., self.columns]

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.kernel.forward(self.select(a), self.select(b))

    def diag(self, a: Tensor) -> Tensor:
        return self.kernel.diag(self.select(a))

    def __repr__(self) -> str:
        return f"{_bracketed(self.kernel)}.on({self.columns})"


def parts_of(kernel: Kernel, columns: list[int]) -> Iterator[tuple[Kernel, list[int]]]:
    """The kernels that it is built from, each with those of the input `columns` that it sees."""
    if isinstance(kernel, Columns):
        yield from parts_of(kernel.kernel, [columns[each] for each in kernel.columns])
    elif isinstance(kernel, Combination):
        for part in kernel.children_in_order():
            yield from parts_of(part, columns)
    else:
        yield kernel, columns
