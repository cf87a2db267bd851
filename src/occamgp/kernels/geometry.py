"""How a stationary kernel measures the difference between two values of one column."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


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

    def __call__(self, values: Tensor) -> Tensor:
        gain = math.hypot(self.width, self.typical - self.anchor)
        return gain * torch.asinh((values - self.anchor) / self.width)


@dataclass(frozen=True)
class Geometry:
    """Attributes:
    categorical: Columns of whole-number codes, whose difference is 0 if equal and 1 if not. That
        is the distance between corners of a simplex, so every radial profile stays valid.
    compressed: Numeric columns whose long tails are drawn in.
    """

    categorical: tuple[int, ...] = ()
    compressed: tuple[Compression, ...] = ()

    def compress(self, inputs: Tensor) -> Tensor:
        """The inputs (..., D) with their tails drawn in."""
        if not self.compressed:
            return inputs
        out = inputs.clone()
        for compression in self.compressed:
            out[..., compression.column] = compression(inputs[..., compression.column])
        return out

    def distance(self, a: Tensor, b: Tensor, inverse_lengthscale: Tensor) -> Tensor:
        """Scaled distances (A, B) between the rows of a (A, D) and b (B, D)."""
        a, b, inverse = self.compress(a), self.compress(b), inverse_lengthscale
        if not self.categorical:
            return _euclidean(a, b, inverse)
        numeric = a.new_ones(a.shape[-1])
        numeric[list(self.categorical)] = 0.0
        inverse = inverse.expand(a.shape[-1])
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
