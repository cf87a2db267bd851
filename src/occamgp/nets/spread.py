"""The posterior covariance of the weights, in units of the common noise variance.

Flat weights (P,) go layer by layer, each as its matrix (O, I). These are values, and a model file
holds their fields.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from occamgp.nets.layers import Jacobian, promoted, whole_jacobian, wide


class Spread(ABC):
    @abstractmethod
    def covariances(self, slopes: list[Jacobian]) -> Tensor:
        """(B, K, K) of the outputs, along the slopes' directions."""

    @abstractmethod
    def times(self, vectors: Tensor) -> Tensor:
        """For flat weights (R, P)."""

    @abstractmethod
    def draws(self, count: int, generator: torch.Generator) -> Tensor:
        """(count, P) about zero."""


def _normal(generator: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(like)


@dataclass(frozen=True, eq=False)
class Piece:
    """A matrix whose entries have `variances` (O, I) in the bases `left` and `right`, if any."""

    variances: Tensor
    left: Tensor | None = None
    right: Tensor | None = None

    def turned(self, flat: Tensor, *, back: bool = False) -> Tensor:
        """(..., O I) into those bases, or `back`."""
        found: Tensor = flat.unflatten(-1, self.variances.shape)
        if self.left is not None:
            found = (self.left if back else self.left.T).to(found) @ found
        if self.right is not None:
            found = found @ (self.right.T if back else self.right).to(found)
        return found.flatten(-2)

    def aligned(self, slopes: Jacobian) -> Jacobian | None:
        """A layer's in those bases, if this is its only piece and has its two sides."""
        if self.variances.shape != (slopes.outputs[0].shape[-1], slopes.inputs.shape[-1]):
            return None
        if self.left is None:
            return slopes
        inputs, outputs = slopes.averaged()
        inputs = inputs if self.right is None else inputs @ self.right.to(inputs)
        return Jacobian(inputs, [part @ self.left.to(part) for part in outputs])


def _turned(pieces: list[Piece], flat: Tensor, *, back: bool = False) -> Tensor:
    parts = flat.split([each.variances.numel() for each in pieces], dim=-1)
    return torch.cat([p.turned(x, back=back) for p, x in zip(pieces, parts, strict=True)], dim=-1)


def _variances(pieces: list[Piece]) -> Tensor:
    return torch.cat([each.variances.ravel() for each in pieces])


@dataclass(frozen=True, eq=False)
class ByLayer(Spread):
    """Independent pieces: one for a layer, or else one for each of its parameters."""

    layers: list[list[Piece]]

    @property
    def _pieces(self) -> list[Piece]:
        return [piece for pieces in self.layers for piece in pieces]

    @property
    def variances(self) -> Tensor:
        """(P,) along the pieces' bases."""
        return _variances(self._pieces)

    def turned(self, flat: Tensor, *, back: bool = False) -> Tensor:
        """(..., P) into those bases, or `back`."""
        return _turned(self._pieces, flat, back=back)

    def aligned(self, slopes: list[Jacobian]) -> Tensor:
        """(B, K, P) the Jacobian in those bases."""
        found = []
        for pieces, each in zip(self.layers, map(promoted, slopes), strict=True):
            own = pieces[0].aligned(each)
            found.append(_turned(pieces, each.jacobians()) if own is None else own.jacobians())
        return torch.cat(found, dim=2)

    def covariances(self, slopes: list[Jacobian]) -> Tensor:
        found = []
        for pieces, each in zip(self.layers, map(promoted, slopes), strict=True):
            if (own := pieces[0].aligned(each)) is not None:
                found.append(own.covariances(pieces[0].variances.to(own.inputs)))
            else:
                rows = _turned(pieces, each.jacobians())
                found.append((rows * _variances(pieces).to(rows)) @ rows.mT)
        return wide(torch.stack(found).sum(0))

    def times(self, vectors: Tensor) -> Tensor:
        return self.turned(self.turned(vectors) * self.variances, back=True)

    def draws(self, count: int, generator: torch.Generator) -> Tensor:
        deviations = wide(self.variances).sqrt()
        return self.turned(
            _normal(generator, deviations, count, len(deviations)) * deviations, back=True
        )


@dataclass(frozen=True, eq=False)
class ByRoot(Spread):
    """root' root, for a `root` (P, P)."""

    root: Tensor

    def covariances(self, slopes: list[Jacobian]) -> Tensor:
        rows = whole_jacobian(slopes) @ self.root.T
        return rows @ rows.mT

    def times(self, vectors: Tensor) -> Tensor:
        return vectors @ self.root.T @ self.root

    def draws(self, count: int, generator: torch.Generator) -> Tensor:
        return _normal(generator, self.root, count, len(self.root)) @ self.root


@dataclass(frozen=True, eq=False)
class ByReduction(Spread):
    """I - learned' learned (n, P), for weights in units of the prior's `deviations` (P,)."""

    deviations: Tensor
    learned: Tensor

    def covariances(self, slopes: list[Jacobian]) -> Tensor:
        prior = whole_jacobian(slopes) * self.deviations
        explained = prior @ self.learned.T
        return prior @ prior.mT - explained @ explained.mT

    def times(self, vectors: Tensor) -> Tensor:
        white = vectors * self.deviations
        return (white - white @ self.learned.T @ self.learned) * self.deviations

    def draws(self, count: int, generator: torch.Generator) -> Tensor:
        """Each is a draw from the prior, moved to the mode for its own noisy copy of the rows."""
        learned = self.learned
        shares, axes = torch.linalg.eigh(learned @ learned.T)
        prior = _normal(generator, learned, count, learned.shape[1])
        noise = _normal(generator, learned, count, len(learned)) * (1 - shares).clamp(min=0).sqrt()
        return (prior - (prior @ learned.T + noise @ axes.T) @ learned) * self.deviations  # type: ignore[no-any-return]
