"""The Gauss-Newton matrix G of a network at unit noise, and its forms by layer.

Each form answers for `ratios`, the layers' prior variances over the noise variance. With those in a
diagonal R, that is logdet(I + R G), and the outputs' covariance under the posterior (G + R^-1)^-1.
Sums over chunks and all factorisations are in double precision.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import InputError
from occamgp.nets.layers import Jacobian, Layer, promoted, wide
from occamgp.nets.spread import ByLayer, Piece, Spread
from occamgp.parameters import Vector

BLOCK = 2048  # rows of a Jacobian that are multiplied at once
LARGEST_SIDE = 2048  # of a factor from whole gradients
NOT_FINITE = "standardise the data, and look for a logarithm, a root or an overflow in the model."


def finite(sums: Tensor) -> Tensor:
    if not sums.sum().isfinite():
        raise InputError(f"The model's gradients are NaN or infinite on some rows; {NOT_FINITE}")
    return sums


class _Gram:
    """The sum of the outer products of vectors (..., T, D)."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None
        self._waiting: list[Tensor] = []

    def add(self, vectors: Tensor) -> None:
        *_, positions, size = vectors.shape
        if positions > 1 and vectors.stride(-1) == positions:  # channels first, and not copied
            blocks = vectors.reshape(-1, positions, size)
            return self._include((blocks.mT @ blocks).sum(0))
        self._waiting.append(vectors.reshape(-1, size))
        if sum(map(len, self._waiting)) >= BLOCK:  # fewer would not pay for the addition
            self.total()
        return None

    def _include(self, part: Tensor) -> None:
        self._sum = wide(part) if self._sum is None else self._sum.add_(part.to(self._sum.device))

    def total(self) -> Tensor:
        if self._waiting:
            rows = torch.cat(self._waiting) if self._waiting[1:] else self._waiting[0]
            self._waiting = []
            self._include(rows.T @ rows)
        assert self._sum is not None
        return finite(self._sum)


class Curvature(ABC):
    needs_jacobians = False

    @abstractmethod
    def add(self, parts: Iterator[list[Jacobian]]) -> None:
        """One chunk of rows, along the roots of the likelihood's Hessian.

        A form that `needs_jacobians` takes all those directions in one part.
        """

    @abstractmethod
    def log_determinant(self, ratios: Vector, *, gradient: bool) -> tuple[float, Vector]:
        """And, if asked, its `gradient` in the log ratios: each layer's effective parameters."""

    @abstractmethod
    def posterior(self, ratios: Vector) -> Spread: ...


class _Diagonal:
    def __init__(self, layer: Layer) -> None:
        self._shape, self._sum = layer.shape, torch.zeros((), dtype=torch.float64)

    def add(self, slopes: Jacobian, *, new_rows: bool) -> None:
        self._sum = self._sum + wide(slopes.squares())

    @property
    def spectrum(self) -> Tensor:
        return finite(self._sum).view(self._shape)

    def pieces(self, ratio: float) -> list[Piece]:
        return [Piece(1 / (self.spectrum + 1 / ratio))]

    def tangent(self, ratio: float) -> Callable[[Jacobian], Tensor]:
        variances = self.pieces(ratio)[0].variances
        return lambda slopes: slopes.squares() @ variances.ravel().to(slopes.inputs)


class _Kronecker:
    """Martens and Grosse (2015), and Grosse and Martens (2016) for several positions."""

    def __init__(self) -> None:
        self._outputs, self._inputs, self._count = _Gram(), _Gram(), 0

    def add(self, slopes: Jacobian, *, new_rows: bool) -> None:
        inputs, outputs = slopes.averaged()
        for part in outputs:
            self._outputs.add(part)
        if new_rows:
            self._inputs.add(inputs)
            self._count += inputs.shape[:-1].numel()

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return self._outputs.total(), self._inputs.total() / self._count

    @cached_property
    def spectrum(self) -> Tensor:
        return torch.outer(*(torch.linalg.eigvalsh(each).clamp(min=0) for each in self.factors))

    @cached_property
    def _bases(self) -> list[tuple[Tensor, Tensor]]:
        return [torch.linalg.eigh(each) for each in self.factors]

    def pieces(self, ratio: float) -> list[Piece]:
        return [Piece(1 / (self.spectrum + 1 / ratio), *(basis for _, basis in self._bases))]

    def tangent(self, ratio: float) -> Callable[[Jacobian], Tensor]:
        (out_values, left), (in_values, right) = self._bases
        variances = self.pieces(ratio)[0].variances
        by_outputs = (left * (variances @ in_values.clamp(min=0))) @ left.T
        by_inputs = (right * (out_values.clamp(min=0) @ variances)) @ right.T / self._count

        def share(slopes: Jacobian) -> Tensor:
            inputs, outputs = slopes.averaged()
            pairs = (inputs, by_inputs), (torch.stack(outputs), by_outputs)
            return torch.stack([(v @ weights.to(v) * v).sum() for v, weights in pairs]).sum()

        return share


class _Side:
    """The sum of M M' over matrices M (..., size, n); only its diagonal if that is too large."""

    def __init__(self, size: int) -> None:
        self._is_whole, self._sum = 1 < size <= LARGEST_SIDE, torch.zeros((), dtype=torch.float64)

    def add(self, matrices: Tensor) -> None:
        vectors = matrices.mT.flatten(0, -2)
        if self._is_whole and matrices.shape[-1] > LARGEST_SIDE:  # a row uses few of an embedding's
            vectors = vectors[vectors.any(1)]
        self._sum = self._sum + wide(
            vectors.T @ vectors if self._is_whole else vectors.square().sum(0)
        )

    @cached_property
    def eigen(self) -> tuple[Tensor, Tensor | None]:
        values, basis = (
            torch.linalg.eigh(finite(self._sum)) if self._is_whole else (finite(self._sum), None)
        )
        return values.clamp(min=0), basis


class _OfGradients:
    """For any parameters: each is a matrix, whose factors come from its rows' whole gradients.

    They are those of Shampoo, squared and scaled to the right trace (Morwani et al. 2024).
    """

    def __init__(self, layer: Layer) -> None:
        self._shapes = layer.matrices
        self._sides = [(_Side(lines), _Side(columns)) for lines, columns in self._shapes]

    def _matrices(self, slopes: Jacobian) -> Iterator[Tensor]:
        parts = slopes.jacobians().split([o * i for o, i in self._shapes], dim=2)
        return (part.unflatten(2, shape) for part, shape in zip(parts, self._shapes, strict=True))

    def add(self, slopes: Jacobian, *, new_rows: bool) -> None:
        for (left, right), matrices in zip(self._sides, self._matrices(slopes), strict=True):
            left.add(matrices)
            right.add(matrices.mT)

    @property
    def _spectra(self) -> list[Tensor]:
        values = ((left.eigen[0], right.eigen[0]) for left, right in self._sides)
        return [torch.outer(a, b) / (a.sum() + 1e-300) for a, b in values]

    @cached_property
    def spectrum(self) -> Tensor:
        return torch.cat([each.ravel() for each in self._spectra])

    def pieces(self, ratio: float) -> list[Piece]:
        pairs = zip(self._spectra, self._sides, strict=True)
        return [
            Piece(1 / (each + 1 / ratio), *(s.eigen[1] for s in sides)) for each, sides in pairs
        ]

    def tangent(self, ratio: float) -> Callable[[Jacobian], Tensor]:
        pieces, weights = self.pieces(ratio), []
        for piece, (left, right) in zip(pieces, self._sides, strict=True):
            a, b, v = left.eigen[0], right.eigen[0], piece.variances
            trace = a.sum() + 1e-300
            weights.append((((v @ b)[:, None] + a @ v - a @ v @ b / trace) / trace).ravel())

        def share(slopes: Jacobian) -> Tensor:
            each = zip(pieces, self._matrices(slopes), weights, strict=True)
            return torch.stack(
                [(p.turned(m.flatten(2)).square() @ w.to(m)).sum() for p, m, w in each]
            ).sum()

        return share


class Blocks(Curvature):
    """One block for each layer: Kronecker products if they are to be `factored`, or a diagonal."""

    def __init__(self, layers: list[Layer], *, factored: bool) -> None:
        self._blocks = [
            (_Kronecker() if each.factored else _OfGradients(each)) if factored else _Diagonal(each)
            for each in layers
        ]

    def add(self, parts: Iterator[list[Jacobian]]) -> None:
        for number, slopes in enumerate(parts):
            for block, each in zip(self._blocks, slopes, strict=True):
                block.add(promoted(each), new_rows=not number)

    def log_determinant(self, ratios: Vector, *, gradient: bool) -> tuple[float, Vector]:
        scaled = [r * block.spectrum for r, block in zip(ratios, self._blocks, strict=True)]
        effective = [float((each / (1 + each)).sum()) for each in scaled if gradient]
        return sum(float(each.log1p().sum()) for each in scaled), np.array(effective)

    def posterior(self, ratios: Vector) -> ByLayer:
        return ByLayer([block.pieces(r) for r, block in zip(ratios, self._blocks, strict=True)])

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """For the outputs and the inputs of each layer that is `factored`."""
        return [each.factors for each in self._blocks if isinstance(each, _Kronecker)]

    def tangent(self, ratios: Vector) -> Callable[[list[Jacobian]], Tensor]:
        """A function of each chunk's slopes, whose sum has the log determinant's gradient."""
        shares = [block.tangent(r) for r, block in zip(ratios, self._blocks, strict=True)]
        return lambda slopes: torch.stack(
            [share(promoted(each)) for share, each in zip(shares, slopes, strict=True)]
        ).sum()
