"""How a stationary kernel measures the difference between two values of one column."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.kernels.sphere import Sphere


@dataclass(frozen=True)
class Compression:
    """x -> c asinh((x - anchor) / width): straight near the anchor, logarithmic far from it.

    c makes the slope 1 at `typical`, so a lengthscale keeps its meaning there. All three numbers
    are in the column's units.
    """

    column: int
    anchor: float
    width: float
    typical: float


@dataclass(frozen=True)
class Geometry:
    """Attributes:
    categorical: Columns of whole-number codes, whose difference is 0 if equal and 1 if not. That
        is the distance between corners of a simplex, so every radial profile stays valid.
    compressed: Numeric columns whose long tails are drawn in.
    sphere: The columns that are a longitude and a latitude, if any are.
    plane: Two numeric columns between which the kernel has a skew, or none.
    """

    categorical: tuple[int, ...] = ()
    compressed: tuple[Compression, ...] = ()
    sphere: Sphere | None = None
    plane: tuple[int, ...] = ()

    @property
    def is_round(self) -> bool:
        """Whether distances are chords through the globe."""
        return self.sphere is not None and not self.sphere.centre

    def sources(self, inputs: int) -> list[int]:
        """For each of the `coordinates`, the input whose lengthscale it has."""
        return [*range(inputs), *([self.sphere.longitude] if self.sphere and self.is_round else [])]

    def __deepcopy__(self, memo: object) -> "Geometry":
        return self  # it is frozen, and may list thousands of columns

    @cached_property
    def _tails(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The compressed columns, and (3, K) their anchors, widths and gains."""
        numbers = [
            (each.anchor, each.width, math.hypot(each.width, each.typical - each.anchor))
            for each in self.compressed
        ]
        return np.array([each.column for each in self.compressed], np.int64), np.array(numbers).T

    def coordinates(self, inputs: Tensor) -> Tensor:
        """(..., D or D + 1) the inputs (..., D) with their tails drawn in, and on any sphere."""
        if self.sphere is not None:
            inputs = self.sphere.coordinates(inputs)
        if not self.compressed:
            return inputs
        columns = torch.tensor(self._tails[0], device=inputs.device)
        anchors, widths, gains = inputs.new_tensor(self._tails[1])
        drawn_in = gains * torch.asinh((inputs[..., columns] - anchors) / widths)
        return inputs.index_copy(-1, columns, drawn_in)

    def differences(self, a: Tensor, b: Tensor) -> Tensor:
        """By coordinate, between each row of a (n, D) and the same row of b."""
        found, coded = self.coordinates(a) - self.coordinates(b), list(self.categorical)
        found[:, coded] = found[:, coded].sign()
        return found

    def distance(self, a: Tensor, b: Tensor, inverse: Tensor) -> Tensor:
        """(A, B) between coordinates a (A, C) and b (B, C), with `inverse` lengthscales (C,)."""
        if not self.categorical:
            return _euclidean(a, b, inverse)
        numeric = a.new_ones(a.shape[-1])
        numeric[list(self.categorical)] = 0.0
        squared = _euclidean(a, b, inverse * numeric).square()
        for column in self.categorical:
            differ = a[..., :, None, column] != b[..., None, :, column]
            squared = squared + differ * inverse[column].square()
        return squared.clamp(min=1e-300).sqrt()  # the root of zero has no gradient


def _euclidean(a: Tensor, b: Tensor, inverse: Tensor) -> Tensor:
    # Centring first keeps the digits of inputs that lie far from zero. The centre is the point of
    # b's bounding box nearest to zero, so one wild row cannot cost the others theirs.
    centre: Tensor | float = 0.0
    if b.shape[-2]:
        low, high = b.detach().amin(-2, keepdim=True), b.detach().amax(-2, keepdim=True)
        centre = low.clamp(min=0) + high.clamp(max=0)
    distance = torch.cdist(
        (a - centre) * inverse,
        (b - centre) * inverse,
        compute_mode="donot_use_mm_for_euclid_dist",  # exact for near-equal points
    )
    return distance.clamp(max=1e150)
