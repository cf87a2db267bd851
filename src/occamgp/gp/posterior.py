"""Posteriors of the latent function: immutable snapshots that hold only what prediction needs.

Every field is a tensor, a number or None, so `occamgp.storage` can write any of them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

import torch
from torch import Tensor

from occamgp.gp import exact
from occamgp.gp.neighbours import NeighbourFactor, find_neighbours
from occamgp.linalg import dense
from occamgp.linalg.cg import ConjugateGradients
from occamgp.rows import chunks
from occamgp.tiles import Tiles


@dataclass(frozen=True, kw_only=True, eq=False)
class Posterior(ABC):
    """Methods take the kernel's `tiles` and new rows x (n, D) from `tiles.points`.

    Attributes:
        centre: (D,) the centre for `tiles_for`.
        inputs, weights: (N, D) and (N,). The mean is k(x, inputs) @ weights.
    """

    kind: ClassVar[str]
    centre: Tensor
    inputs: Tensor
    weights: Tensor

    def check_shapes(self) -> None:
        """The compiled loops check no bounds, so tensors from a file must be checked here."""
        rows, inducing = len(self.inputs), len(getattr(self, "inducing", ()))
        columns, square = len(self.centre), (inducing, inducing)
        shapes = {"centre": (columns,), "inputs": (rows, columns), "inducing": (inducing, columns)}
        shapes |= {"factor": square, "inner_factor": square}
        for field in fields(self):
            part, shape = getattr(self, field.name), shapes.get(field.name, (rows,))
            if isinstance(part, Tensor) and (part.shape != shape or part.dtype != torch.float64):
                raise TypeError(f"{field.name} is not a float64 tensor of shape {shape}")

    def mean(self, tiles: Tiles, x: Tensor) -> Tensor:
        return tiles.cross_product(x, tiles.points(self.inputs), self.weights[:, None])[:, 0]

    @abstractmethod
    def variance(self, tiles: Tiles, x: Tensor) -> Tensor:
        """(n,) marginal variances; rounding may leave them slightly negative."""

    @abstractmethod
    def covariance(self, tiles: Tiles, x: Tensor) -> Tensor:
        """(n, n), positive semi-definite up to rounding."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _FactorPosterior(Posterior):
    """A covariance of the form k(x, x) - R R' + A A'."""

    @abstractmethod
    def _factors(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        """R and A."""

    def _prepare(self, tiles: Tiles) -> None:
        """Work to do once, before the threads start."""
        return

    def variance(self, tiles: Tiles, x: Tensor) -> Tensor:
        def work(rows: slice) -> Tensor:
            removed, added = self._factors(tiles, x[rows])
            return tiles.diag(x[rows]) - removed.square_().sum(1) + added.square_().sum(1)

        self._prepare(tiles)
        return torch.cat(list(tiles.run(work, chunks(len(x), 256))))

    def covariance(self, tiles: Tiles, x: Tensor) -> Tensor:
        self._prepare(tiles)
        removed, added = self._factors(tiles, x)
        return tiles.block(x, x) - dense.matmul(removed, removed.T) + dense.matmul(added, added.T)


@dataclass(frozen=True, kw_only=True, eq=False)
class ExactPosterior(_FactorPosterior):
    """`noise` (N,) is each row's noise variance. The N x N factor is rebuilt, never stored."""

    kind = "exact"
    noise: Tensor

    def _prepare(self, tiles: Tiles) -> None:
        if "_factor" not in self.__dict__:
            self.__dict__["_factor"] = exact.factorise(tiles, tiles.points(self.inputs), self.noise)

    def _factors(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        cross = tiles.block(x, tiles.points(self.inputs))
        return dense.solve_rows(self.__dict__["_factor"], cross), x.new_empty(len(x), 0)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name != "_factor"}


@dataclass(frozen=True, kw_only=True, eq=False)
class InducingPosterior(_FactorPosterior):
    """The variational covariance of Titsias (2009), from the factors of `LowRank`."""

    kind = "inducing"
    inducing: Tensor
    factor: Tensor
    inner_factor: Tensor

    def _factors(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        whitened = dense.solve_rows(self.factor, tiles.block(x, tiles.points(self.inducing)))
        return whitened, dense.solve_rows(self.inner_factor, whitened.clone())


@dataclass(frozen=True, kw_only=True, eq=False)
class NeighbourPosterior(Posterior):
    """The exact GP's mean and covariance, with quick variances that are never too narrow.

    Attributes:
        noise: (N,) each row's noise variance.
        neighbours: How many of the nearest rows a quick variance is conditioned on.
        residual: (N,) y - Kh weights if the solve was cut short. Each new row's neighbours then
            correct its mean.
    """

    kind = "neighbours"
    noise: Tensor
    neighbours: int
    residual: Tensor | None = None

    def mean(self, tiles: Tiles, x: Tensor) -> Tensor:
        mean = super().mean(tiles, x)
        return mean if self.residual is None else mean + self._local(tiles, x, self.residual)[0]

    def variance(self, tiles: Tiles, x: Tensor) -> Tensor:
        return self._local(tiles, x, self.noise)[1]

    def _local(self, tiles: Tiles, x: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance at x given noisy `values` at its nearest rows."""
        points, size = tiles.points(self.inputs), len(self.inputs)
        own = torch.arange(size, size + len(x), device=x.device)
        found = tiles.nearest(x, points, torch.full_like(own, size), min(self.neighbours, size))
        index = torch.cat([found, own[:, None].to(found.dtype)], dim=1)
        # Noise on the new row keeps its block as well conditioned as a training row's.
        own_noise = self.noise.median() + 1e-12 * tiles.diag(x)
        given = tiles.condition(
            torch.cat([points, x]),
            torch.cat([self.noise, own_noise]),
            torch.cat([values, torch.zeros_like(own_noise)]),
            index,
        )
        deviation = 1 / given.rows[:, -1]
        return -given.residuals * deviation, deviation.square() - own_noise

    def covariance(self, tiles: Tiles, x: Tensor) -> Tensor:
        """The error covariance of the predictor Z'y, with Z = Kh^-1 k(X, x) by CG.

        That is a valid covariance for any Z, above the exact one by the square of Z's error.
        """
        points = tiles.points(self.inputs)
        index = find_neighbours(tiles, points, self.neighbours)
        guide = NeighbourFactor(tiles, points, self.noise, index)

        def multiply(right: Tensor) -> Tensor:
            return tiles.product(points, right).addcmul_(self.noise[:, None], right)

        solution, combined = (x.new_empty(len(points), len(x)) for _ in range(2))
        for columns in chunks(len(x), 64):
            cross = tiles.block(points, x[columns])
            cg = ConjugateGradients(multiply, guide.precondition, cross)
            enough = 1e-6 * self.noise.median() + 1e-14 * tiles.diag(x[columns])
            for _ in range(1000):
                if not (wanted := cg.healthy & (cg.energy > enough)).any():
                    break
                cg.step(wanted)
            solution[:, columns] = cg.solution
            combined[:, columns] = 2 * cross - multiply(cg.solution)
        explained = dense.matmul(solution.T, combined)
        return tiles.block(x, x) - 0.5 * (explained + explained.T)


BY_KIND: dict[str, type[Posterior]] = {
    kind.kind: kind for kind in (ExactPosterior, InducingPosterior, NeighbourPosterior)
}
