"""Tiles for many inputs, such as pixels, where BLAS's inner products are several times quicker.

A squared distance from inner products errs by rounding in the points' squared norms. So they serve
only for points within a few lengthscales of the centre, and a profile that is smooth at distance 0.
"""

import numpy as np
import torch
from torch import Tensor

from occamgp.kernels import Matern12, Stationary
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks
from occamgp.tiles.compiled import CompiledTiles
from occamgp.tiles.loops import blocks

_FEWEST_INPUTS, _FEWEST_ROWS, _STRIP = 96, 16, 256
_LARGEST_NORM = 16.0  # squared


def has_many_inputs(kernel: Stationary, centre: Tensor) -> bool:
    plain = not kernel.geometry.categorical and not isinstance(kernel, Matern12)
    return plain and len(centre) >= _FEWEST_INPUTS


def _norms(a: Tensor, b: Tensor) -> list[Vector] | None:
    """Their squares, if inner products serve."""
    if min(len(a), len(b)) < _FEWEST_ROWS:
        return None
    found = [np.einsum("ij,ij->i", each.numpy(), each.numpy()) for each in (a, b)]
    return found if max(each.max() for each in found) <= _LARGEST_NORM else None


class WideTiles(CompiledTiles):
    def in_float32(self) -> None:
        return None

    def _strips(self, a: Tensor, b: Tensor) -> list[slice]:
        return chunks(len(a), _STRIP)

    def _block(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        if (norms := _norms(a, b)) is None:
            return super()._block(a, b, out)
        dense.matmul(a, b.T, out=out)
        blocks.from_products(self.kind, *norms, self.variance, out.numpy(), np.empty((0, 0)))
        return None

    def _product(
        self, a: Tensor, b: Tensor, on_b: Tensor, on_a: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        self._block(a, b, block := dense.empty(a, len(a), len(b)))
        return dense.matmul(block, on_b), None if on_a is None else dense.matmul(block.T, on_a)

    def _gradient(self, a: Tensor, b: Tensor, weights: Tensor) -> Vector:
        if (norms := _norms(a, b)) is None:
            return super()._gradient(a, b, weights)
        slopes = dense.matmul(a, b.T)
        given = np.ascontiguousarray(weights.numpy())
        by_variance = blocks.from_products(self.kind, *norms, 1.0, slopes.numpy(), given)
        by_lengths = slopes.sum(dim=1) @ a.square() + slopes.sum(dim=0) @ b.square()
        by_lengths -= 2 * torch.sum(a * dense.matmul(slopes, b), dim=0)
        return self._trainable_part(self.variance * np.append(by_lengths.numpy(), by_variance))
