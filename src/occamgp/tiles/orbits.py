"""Tiles of the `Averaged` kernel: one matrix product and one exponential for each pair of points.

The functions work in the precision of their arguments, which are orbits (n, S, D).
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from occamgp.runtime.threads import Result, chunks, run
from occamgp.tiles.portable import TorchTiles

# Smaller exponentials change no sum, and products that underflow are very slow.
_LEAST_EXPONENT = -45.0


def _padded(orbits: Tensor, *, left: bool) -> Tensor:
    """Two more columns, by which a left point's product with a right one is -|p - q|^2 / 2."""
    half = -0.5 * orbits.square().sum(dim=-1, keepdim=True)
    ones = torch.ones_like(half)
    return torch.cat([orbits, half, ones] if left else [orbits, ones, half], dim=-1)


def _spans(orbits: Tensor) -> list[slice]:
    points = 384 if orbits.device.type == "cpu" else 8192  # a tile stays in the cache
    return chunks(len(orbits), max(1, points // orbits.shape[1]))


def _pairs(left: Tensor, right: Tensor) -> Tensor:
    """(n, S, m T) the base kernel, from padded orbits."""
    exponents = left.flatten(0, 1) @ right.flatten(0, 1).T
    return exponents.clamp_(_LEAST_EXPONENT, 0.0).exp_().view(*left.shape[:2], -1)


def _each(work: Callable[[slice], Result], orbits: Tensor) -> Iterable[Result]:
    return run(work, _spans(orbits), parallel=orbits.device.type == "cpu")


def cross(a: Tensor, b: Tensor, *, lower: bool = False) -> Tensor:
    """(n, m) k(a, b). With `lower`, b is a and only the lower triangle means anything."""
    right, out, spans = _padded(b, left=False), a.new_zeros(len(a), len(b)), _spans(b)

    def strip(rows: slice) -> None:
        left = _padded(a[rows], left=True)
        for columns in (each for each in spans if not lower or each.start <= rows.start):
            sums = _pairs(left, right[columns]).sum(dim=1)
            out[rows, columns] = sums.view(len(left), -1, b.shape[1]).sum(dim=2)

    for _ in _each(strip, a):
        pass
    return out.div_(a.shape[1] * b.shape[1])


def base_kernel(a: Tensor, b: Tensor) -> Tensor:
    """(..., A, B) exp(-|p - q|^2 / 2) for points a (..., A, D) and b (..., B, D), with slopes."""
    exponents = _padded(a, left=True) @ _padded(b, left=False).mT
    exponents.detach().clamp_(_LEAST_EXPONENT, 0.0)  # at either limit the slope is nil anyway
    return exponents.exp_()


def paired(a: Tensor, b: Tensor) -> Tensor:
    """(n,) k(a_i, b_i). Differentiable."""
    return base_kernel(a, b).mean(dim=(1, 2))


def _gradients(
    a: Tensor, b: Tensor, weights: Tensor, *, lower: bool, both: bool
) -> tuple[Tensor, Tensor]:
    right, spans, size = _padded(b, left=False), _spans(b), a.shape[2]
    weights = weights.to(a.dtype) / (a.shape[1] * b.shape[1])

    def strip(rows: slice) -> tuple[Tensor, Tensor]:
        left = _padded(a[rows], left=True)
        own, reach = torch.zeros_like(left).flatten(0, 1), rows.stop if lower else len(b)
        other = right.new_empty(reach, *right.shape[1:])
        spread = weights[rows, :reach, None].expand(-1, -1, b.shape[1])
        for columns in (each for each in spans if each.start < reach):
            shares = spread[:, columns].reshape(len(left), 1, -1)
            tile = _pairs(left, right[columns]).mul_(shares).flatten(0, 1)
            torch.mm(tile.T, left.flatten(0, 1), out=other[columns].flatten(0, 1))
            if both:
                own.addmm_(tile, right[columns].flatten(0, 1))
        # The padding's column of ones has summed each point's weighted kernel values.
        own = own.view(left.shape)
        return own[..., :size] - own[..., size, None] * a[rows], other

    by_a, by_right = [], torch.zeros_like(right)
    for own, other in _each(strip, a):
        by_a.append(own)
        by_right[: len(other)] += other
    return torch.cat(by_a), by_right[..., :size] - by_right[..., size + 1, None] * b


def gradient_by_right(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    """Of sum(weights * k(a, b)), by b."""
    return _gradients(a, b, weights, lower=False, both=False)[1]


def own_gradient(a: Tensor, weights: Tensor) -> Tensor:
    """Of sum(weights * k(a, a)), for weights that are 0 above the diagonal."""
    return torch.add(*_gradients(a, a, weights, lower=True, both=True))


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return cross(a.detach(), b.detach())

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
        a, b = context.saved_tensors
        return _gradients(a.detach(), b.detach(), weights, lower=False, both=True)


def differentiable_cross(a: Tensor, b: Tensor) -> Tensor:
    """`cross` for autograd, which then holds no tile."""
    found: Tensor = _Cross.apply(a, b)
    return found


class OrbitTiles(TorchTiles):
    """Blocks in float64, whatever the orbits are stored in."""

    name = "orbits"

    def block(self, a: Tensor, b: Tensor) -> Tensor:
        return cross(a.double(), b.double())

    def cross_product(self, a: Tensor, b: Tensor, right: Tensor) -> Tensor:
        b = b.double()
        shares = self.run(lambda rows: self.block(a[rows], b) @ right, chunks(len(a), 256))
        return torch.cat([right[:0], *shares])

    def diag(self, a: Tensor) -> Tensor:
        def work(rows: slice) -> Tensor:
            return paired(own := a[rows].double(), own)

        return torch.cat(list(self.run(work, chunks(len(a), 8 * _spans(a)[0].stop))))

    def rounding(self, points: Tensor) -> Tensor:
        """An exponent is what is left of terms as large as its points' squared lengths."""
        longest: Tensor = torch.linalg.vector_norm(points, dim=2).amax(dim=1)
        return self.diag(points) * (1 + longest.square())
