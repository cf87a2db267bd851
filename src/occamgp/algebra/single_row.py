"""A posterior at one new row, in NumPy on the CPU.

For a single row the algebra takes about as long as reading a factor from memory, which is less
than the threads, tiles and tensors that serve many rows take to start.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.linalg import blas

from occamgp.algebra.posterior import (
    ExactPosterior,
    InducingPosterior,
    NeighbourPosterior,
    ScalarPosterior,
)
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime.threads import team
from occamgp.tiles import Tiles
from occamgp.tiles.compiled import CompiledTiles, Packed
from occamgp.tiles.composed import ComposedTiles


def _explaining_factor(posterior: InducingPosterior) -> Vector:
    """The lower-triangular C with C'C = L^-T (I - B^-1) L^-1: one matrix to read, not two."""
    gain = -dense.mirrored(dense.inverse_lower(posterior.inner_factor.clone()))
    gain.diagonal().add_(1.0)
    values, vectors = np.linalg.eigh(gain.numpy())  # it may be singular, to rounding
    root = (vectors * np.sqrt(values.clip(min=0))).T
    triangle = np.flip(np.linalg.qr(root[:, ::-1], mode="r")).copy()
    return dense.solve_rows(posterior.factor, torch.from_numpy(triangle), transpose=True).numpy()


class SingleRow:
    """Use it only where `serves` says so."""

    def __init__(self, posterior: ScalarPosterior, tiles: Tiles) -> None:
        assert isinstance(tiles, CompiledTiles | ComposedTiles)
        self._posterior, self._tiles, self._weights = posterior, tiles, posterior.weights.numpy()
        self._rows = tiles.packed(posterior.inputs.numpy())
        if isinstance(posterior, NeighbourPosterior):
            self._noise = posterior.noise.numpy()

    @staticmethod
    def serves(posterior: ScalarPosterior, tiles: Tiles) -> bool:
        if isinstance(posterior, NeighbourPosterior):
            plain = posterior.residual is None and posterior.strata == 1
            return plain and isinstance(tiles, CompiledTiles)
        known = isinstance(posterior, ExactPosterior | InducingPosterior)
        return known and isinstance(tiles, CompiledTiles | ComposedTiles)

    @cached_property
    def _factor(self) -> Vector:
        """Transposed, which is the order that BLAS reads."""
        with team():
            if isinstance(self._posterior, InducingPosterior):
                return _explaining_factor(self._posterior).T
            assert isinstance(self._posterior, ExactPosterior)
            return self._posterior.cholesky(self._tiles).numpy().T

    @cached_property
    def _support(self) -> Packed:
        return self._tiles.packed(self._posterior.support.numpy())

    def __call__(self, x: Vector, *, spread: bool) -> tuple[float, float, float]:
        """At inputs x (1, D): the mean and, with `spread`, the posterior and prior variances."""
        posterior, point = self._posterior, self._tiles.scaled(x)
        cross, distances = self._tiles.row(point, self._rows)
        mean = float(cross @ self._weights)
        if not spread:
            return mean, 0.0, 1.0
        if isinstance(posterior, NeighbourPosterior):
            assert isinstance(self._tiles, CompiledTiles) and distances is not None
            explained = self._tiles.explained_nearby(
                point, self._rows, distances, self._noise, posterior.neighbours
            )
        else:
            if isinstance(posterior, InducingPosterior):
                whitened = blas.dtrmv(
                    self._factor, self._tiles.row(point, self._support)[0], trans=1
                )
            else:
                whitened = blas.dtrsv(self._factor, cross, trans=1)
            explained = float(whitened @ whitened)
        prior = self._tiles.prior_variance(point)
        return mean, max(prior - explained, 0.0), prior
