"""The few coordinates in which the base kernel sees an image.

Every pair of transformed copies needs an inner product, so their length sets the cost of a fit.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

COMPONENTS = 62  # with the tiles' two columns of padding, a whole number of registers
SAMPLE, _SPARE, _PASSES = 4000, 32, 4
_DOUBLE_UP_TO = 128
_FARTHEST = 1000.0  # in lengthscales; the tiles' rounding grows with its square


def precision_for(size: int) -> torch.dtype:
    """In which inputs of so many values are transformed and embedded."""
    return torch.float64 if size <= _DOUBLE_UP_TO else torch.float32


@dataclass(frozen=True, eq=False)
class Embedding:
    """(x - centre) @ basis, for centre (D,) and basis (D, d)."""

    centre: Tensor
    basis: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return ((images.flatten(1) - self.centre) @ self.basis).clamp(-_FARTHEST, _FARTHEST)

    def scaled(self, factors: Tensor) -> "Embedding":
        return replace(self, basis=self.basis * factors.to(self.basis))


def _leading_directions(centred: Tensor, count: int) -> Tensor:
    """(D, count), by subspace iteration from a seeded start (Halko et al. 2011)."""
    size = min(count + _SPARE, *centred.shape)
    start = torch.randn(len(centred), size, generator=torch.Generator().manual_seed(0))
    span = start.to(centred)
    for _ in range(_PASSES):
        directions = torch.linalg.qr(centred.T @ span).Q
        span = centred @ directions
    found: Tensor = directions @ torch.linalg.svd(span, full_matrices=False).Vh[:count].T
    return found


def embedding_for(images: Tensor, *, columns: bool) -> Embedding:
    """Under which the leading images (n, C, H, W) have a total variance of 1.

    A table's `columns` are first standardised one by one. Inputs of more than `COMPONENTS` values
    keep only their leading principal components.
    """
    flat = images[:SAMPLE].flatten(1).double()
    centred, weights = flat - (centre := flat.mean(dim=0)), torch.ones_like(centre)
    if columns:
        varies = flat.amax(dim=0) > flat.amin(dim=0)  # a constant's mean can round
        weights = torch.where(varies, centred.square().mean(dim=0).rsqrt(), 0.0)
    if flat.shape[1] > COMPONENTS:
        basis = weights[:, None] * _leading_directions(centred * weights, COMPONENTS)
    else:
        basis = torch.diag(weights)
    total = float((centred @ basis).square().sum()) / len(flat)
    kind = torch.float64 if columns else precision_for(flat.shape[1])
    return Embedding(centre.to(kind), (basis / (total or 1.0) ** 0.5).to(kind).contiguous())
