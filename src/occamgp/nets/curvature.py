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
from occamgp.nets.layers import Jacobian, Layer
from occamgp.parameters import Vector

Covariances = Callable[[list[Jacobian]], Tensor]  # (B, K, K), in units of the noise variance
BLOCK = 2048  # rows of a Jacobian that are multiplied at once
NOT_FINITE = "standardise the data, and look for a logarithm, a root or an overflow in the model."


def finite(sums: Tensor) -> Tensor:
    if not sums.sum().isfinite():
        raise InputError(f"The model's gradients are NaN or infinite on some rows; {NOT_FINITE}")
    return sums


def wide(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def promoted(slopes: Jacobian) -> Jacobian:
    """Sums of squares would overflow in half precision."""
    return slopes.each(lambda part: part.to(torch.promote_types(part.dtype, torch.float32)))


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
    def posterior(self, ratios: Vector) -> Covariances: ...


class _Diagonal:
    def __init__(self, layer: Layer) -> None:
        self._shape, self._sum = layer.shape, torch.zeros((), dtype=torch.float64)

    def add(self, slopes: Jacobian, *, new_rows: bool) -> None:
        self._sum = self._sum + wide(slopes.squares())

    @property
    def spectrum(self) -> Tensor:
        return finite(self._sum).view(self._shape)

    def aligned(self, slopes: Jacobian) -> Jacobian:
        return slopes

    def tangent(self, variances: Tensor) -> Callable[[Jacobian], Tensor]:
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
    def _factors(self) -> tuple[Tensor, Tensor]:
        return self._outputs.total(), self._inputs.total() / self._count

    @cached_property
    def spectrum(self) -> Tensor:
        return torch.outer(*(torch.linalg.eigvalsh(each).clamp(min=0) for each in self._factors))

    @cached_property
    def _bases(self) -> list[tuple[Tensor, Tensor]]:
        return [torch.linalg.eigh(each) for each in self._factors]

    def aligned(self, slopes: Jacobian) -> Jacobian:
        """In the basis that makes this block diagonal."""
        (inputs, outputs), ((_, left), (_, right)) = slopes.averaged(), self._bases
        return Jacobian(inputs @ right.to(inputs), [part @ left.to(part) for part in outputs])

    def tangent(self, variances: Tensor) -> Callable[[Jacobian], Tensor]:
        (out_values, left), (in_values, right) = self._bases
        by_outputs = (left * (variances @ in_values.clamp(min=0))) @ left.T
        by_inputs = (right * (out_values.clamp(min=0) @ variances)) @ right.T / self._count

        def share(slopes: Jacobian) -> Tensor:
            inputs, outputs = slopes.averaged()
            pairs = (inputs, by_inputs), (torch.stack(outputs), by_outputs)
            return torch.stack([(v @ weights.to(v) * v).sum() for v, weights in pairs]).sum()

        return share


class Blocks(Curvature):
    """One block for each layer. A layer that does not factor is always diagonal."""

    def __init__(self, layers: list[Layer], *, factored: bool) -> None:
        self._blocks = [
            _Kronecker() if factored and layer.factored else _Diagonal(layer) for layer in layers
        ]

    def add(self, parts: Iterator[list[Jacobian]]) -> None:
        for number, slopes in enumerate(parts):
            for block, each in zip(self._blocks, slopes, strict=True):
                block.add(promoted(each), new_rows=not number)

    def log_determinant(self, ratios: Vector, *, gradient: bool) -> tuple[float, Vector]:
        scaled = [r * block.spectrum for r, block in zip(ratios, self._blocks, strict=True)]
        effective = [float((each / (1 + each)).sum()) for each in scaled if gradient]
        return sum(float(each.log1p().sum()) for each in scaled), np.array(effective)

    def _variances(self, ratios: Vector) -> list[Tensor]:
        return [1 / (block.spectrum + 1 / r) for r, block in zip(ratios, self._blocks, strict=True)]

    def posterior(self, ratios: Vector) -> Covariances:
        variances = self._variances(ratios)

        def covariances(slopes: list[Jacobian]) -> Tensor:
            each = zip(self._blocks, map(promoted, slopes), variances, strict=True)
            found = [block.aligned(s).covariances(v.to(s.inputs)) for block, s, v in each]
            return wide(torch.stack(found).sum(0))

        return covariances

    def tangent(self, ratios: Vector) -> Callable[[list[Jacobian]], Tensor]:
        """A function of each chunk's slopes, whose sum has the log determinant's gradient."""
        pairs = zip(self._blocks, self._variances(ratios), strict=True)
        shares = [block.tangent(variances) for block, variances in pairs]
        return lambda slopes: torch.stack(
            [share(promoted(each)) for share, each in zip(shares, slopes, strict=True)]
        ).sum()
