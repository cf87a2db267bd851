"""What inference may ask of a kernel, and the tiling that every implementation shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.kernels import Kernel
from occamgp.numerics.dense import empty
from occamgp.parameters import Vector, trainable
from occamgp.runtime import ranks
from occamgp.runtime.threads import Job, Result, chunks, run

Wanted = Literal[None, "logdet", "likelihood"]
# From queries (Q, D), limits (Q,) and a count to (Q, count) int32: the rows of some points, among
# the first limits[i], that are nearest to query i; -1 where there are too few.
Find = Callable[[Tensor, Tensor, int], Tensor]
_NEAREST_AT_ONCE = 2**22  # as a sum's search holds several copies of them


@dataclass(frozen=True)
class Conditionals:
    """Gaussian conditionals of n rows, each given its own neighbours.

    Attributes:
        rows: (n, m + 1) u = L^-T e_last for each block's Cholesky factor L. The conditional's
            standard deviation is 1 / u_last.
        residuals: (n,) u'y, each row's distance from its conditional mean in standard deviations.
        scores: Gradients by the kernel's parameters and the noise's, which sum to the gradient
            that was wanted. One line per row if `Tiles.scores_per_row`.
    """

    rows: Tensor
    residuals: Tensor
    scores: Vector


@dataclass(frozen=True)
class Products:
    """A way to `multiply` k(x, x) by (N, R).

    Attributes:
        share: Its work over that of `Tiles.product`.
        is_exact: If not, it multiplies by a symmetric matrix whose distance from k(x, x), in the
            spectral norm, is proven to be under the error that was allowed, apart from rounding.
    """

    multiply: Callable[[Tensor], Tensor]
    share: float = 1.0
    is_exact: bool = True


class Tiles(ABC):
    """A kernel's blocks, products and gradients, in memory that does not grow with N^2.

    Methods take rows of `points(X)`. Gradients are flat, as in `occamgp.parameters`. An instance
    is valid until the kernel's parameters change.
    """

    name: str
    scores_per_row: bool
    has_trees = False  # whether a search among many points is nearly linear in their number
    slowdown: float  # cost of a kernel entry relative to the compiled loops, for counting work

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.kernel = kernel
        self.device = device
        self.parameter_count = sum(parameter.numel() for parameter in trainable(kernel))

    def run(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterable[Result]:
        return run(work, jobs, parallel=self.device.type == "cpu")

    def unscaled(self, points: Tensor) -> Tensor:
        """The inputs of these `points`, to rounding, for a kernel whose geometry is plain."""
        return points

    def block(self, a: Tensor, b: Tensor) -> Tensor:
        """k(a, b), of shape (A, B)."""
        out = empty(a, len(a), len(b))
        for _ in self.run(lambda rows: self._block(a[rows], b, out[rows]), self._strips(a, b)):
            pass
        return out

    def block_gradient(self, a: Tensor, b: Tensor, weights: Tensor) -> Vector:
        """Gradient of sum(weights * k(a, b))."""
        return self._sum(lambda rows: self._gradient(a[rows], b, weights[rows]), self._strips(a, b))

    def cross_product(self, a: Tensor, b: Tensor, right: Tensor) -> Tensor:
        """k(a, b) @ right, for right (B, R)."""
        side = self._side(max(len(a), len(b)))
        jobs = [(i, j) for i in chunks(len(a), side) for j in chunks(len(b), self._side(len(b)))]
        out = a.new_zeros(len(a), right.shape[1])
        shares = self.run(lambda job: self._product(a[job[0]], b[job[1]], right[job[1]])[0], jobs)
        for (rows, _), share in zip(jobs, shares, strict=True):
            out[rows] += share
        return out

    def product(self, x: Tensor, right: Tensor) -> Tensor:
        """k(x, x) @ right, for right (N, R), evaluating each off-diagonal tile once."""

        def work(i: slice, j: slice) -> tuple[Tensor, Tensor | None]:
            return self._product(x[i], x[j], right[j], None if i == j else right[i])

        return self._symmetric(x, work, right.shape[1])

    def products(self, x: Tensor, error: float, slack: float = 1.0) -> Products:
        """The quickest way to many products with k(x, x), if they may have this error.

        With `slack` the error is likely to be as small, but only so many times as much is proven.
        """
        return Products(partial(self.product, x))

    def nearest(self, queries: Tensor, points: Tensor, limits: Tensor, count: int) -> Tensor:
        """One use of a `finder`."""
        found = limits.new_zeros(len(queries), count, dtype=torch.int32)
        with ranks.divided(found) as mine:
            find, own = self.finder(points), torch.arange(len(queries), device=self.device)[mine]
            for rows in own.split(_NEAREST_AT_ONCE // max(count, 1)):
                found[rows] = find(queries[rows], limits[rows], count)
        return found

    def condition(
        self,
        points: Tensor,
        noise: Tensor,
        y: Tensor,
        index: Tensor,
        wanted: Wanted = None,
        noise_slopes: Tensor | None = None,
    ) -> Conditionals:
        """Condition the last row in each line of `index` (n, m + 1) on the rest; -1 is absent.

        `wanted` asks for the gradient of the summed log standard deviations ("logdet") or of
        the summed negative log densities of y ("likelihood"). `noise_slopes` (N, Q) are the log
        noise's derivatives by its parameters; without them it has one, a common factor.
        """
        if noise_slopes is not None and noise_slopes.shape[1] == 1:
            noise_slopes = None  # the common factor, which is quicker
        rows, residuals = points.new_empty(index.shape), points.new_empty(len(index))
        if not len(index):  # a rank's share can be empty
            of_noise = 1 if noise_slopes is None else noise_slopes.shape[1]
            return Conditionals(rows, residuals, np.empty((0, self.parameter_count + of_noise)))
        jobs = chunks(len(index), self._blocks_per_job(index.shape[1], points.shape[1]))
        scores = self.run(
            lambda i: self._condition(
                points, noise, y, index[i], wanted, noise_slopes, rows[i], residuals[i]
            ),
            jobs,
        )
        result = Conditionals(rows, residuals, np.concatenate(list(scores)))
        if not np.isfinite(float(rows[:, -1].log().sum())):
            raise NumericalError("a block of neighbours is not positive definite")
        return result

    def cross_derivatives(
        self, a: Tensor, b: Tensor, on_a: Tensor, on_b: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """(A, P) dk(a, b) on_b and (B, P) dk(b, a) on_a, if they cost no more than a gradient."""
        return None

    def in_float32(self) -> "Tiles | None":
        """Tiles whose products are in single precision, if that is quicker."""
        return None

    def reach(self, points: Tensor) -> Tensor:
        """(N,) how many lengthscales or radians from the centre each lies, where that is known.

        A point's own rounding, and so that of its covariances, grows with it.
        """
        return points.new_zeros(len(points))

    def rounding(self, points: Tensor) -> Tensor:
        """(N,) the sizes in proportion to which each point's covariances are rounded."""
        # Beyond that reach, an error is as large as the covariance itself, and grows no more.
        return self.diag(points) * (1 + (self.reach(points) / 8).clamp(max=2.0**52))

    def _strips(self, a: Tensor, b: Tensor) -> list[slice]:
        fewest = 16 if self.device.type == "cpu" else 1
        return chunks(len(a), max(fewest, self._side(0) ** 2 // max(1, len(b))))

    def _lower_triangle(self, x: Tensor) -> list[tuple[slice, slice]]:
        spans = chunks(len(x), self._side(len(x)))
        return [(rows, columns) for i, rows in enumerate(spans) for columns in spans[: i + 1]]

    def _symmetric(
        self, x: Tensor, work: Callable[[slice, slice], tuple[Tensor, Tensor | None]], width: int
    ) -> Tensor:
        """Sum what each tile (i, j) gives to rows i and, off the diagonal, to rows j."""
        with ranks.divided(out := x.new_zeros(len(x), width)) as mine:
            jobs = self._lower_triangle(x)[mine]
            shares = self.run(lambda job: work(*job), jobs)
            for (i, j), (share, mirrored) in zip(jobs, shares, strict=True):
                out[i] += share
                if mirrored is not None and i != j:
                    out[j] += mirrored
        return out

    def _sum(self, work: Callable[[Job], Vector], jobs: Sequence[Job]) -> Vector:
        return sum(self.run(work, jobs), np.zeros(self.parameter_count))

    @abstractmethod
    def points(self, inputs: Tensor) -> Tensor:
        """The inputs (N, D) in the form that the other methods take."""

    @abstractmethod
    def diag(self, a: Tensor) -> Tensor:
        """k(a_i, a_i), of shape (A,)."""

    @abstractmethod
    def diag_gradient(self, a: Tensor, weights: Tensor) -> Vector:
        """Gradient of sum(weights * diag(a))."""

    @abstractmethod
    def product_derivatives(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Vector, Tensor | None]:
        """The gradient of u' k(x, x) v and, if they come at no extra cost, the (N, P) dk v."""

    @abstractmethod
    def _side(self, count: int) -> int:
        """Rows and columns of one job in a matrix with `count` rows."""

    @abstractmethod
    def _blocks_per_job(self, size: int, dims: int) -> int: ...

    @abstractmethod
    def _block(self, a: Tensor, b: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def _product(
        self, a: Tensor, b: Tensor, on_b: Tensor, on_a: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """k(a, b) @ on_b and, if on_a is given, k(b, a) @ on_a."""

    @abstractmethod
    def _gradient(self, a: Tensor, b: Tensor, weights: Tensor) -> Vector:
        """Gradient of sum(weights * k(a, b))."""

    @abstractmethod
    def finder(self, points: Tensor) -> Find:
        """The search among these points, which may keep what it builds for later calls."""

    @abstractmethod
    def _condition(
        self,
        points: Tensor,
        noise: Tensor,
        y: Tensor,
        index: Tensor,
        wanted: Wanted,
        noise_slopes: Tensor | None,
        out: Tensor,
        residuals: Tensor,
    ) -> Vector:
        """Write u into `out` and u'y into `residuals`; return the scores."""
