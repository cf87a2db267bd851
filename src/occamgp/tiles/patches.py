"""The convolutional kernel's sums over patches, a few images at a time and in single precision.

Nothing of the size (images, patches, columns) outlives its tile: gradients compute it again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from occamgp.runtime.threads import chunks, run
from occamgp.tiles.loops import patches as loops
from occamgp.tiles.orbits import base_kernel

_IMAGES, _TILE, _GPU_TILE = 64, 2**19, 2**26
_NEGLIGIBLE = 1e-10  # of the largest; the products of such numbers would be subnormal, and slow
_MOST_ENTRIES = 200  # non-zero ones in a mean patch; for more, a matrix product is quicker


def _flushed(values: Tensor) -> tuple[Tensor, float]:
    """In single precision and at most 1, and what they were divided by."""
    largest = float(values.abs().max()) or 1.0
    return torch.nn.functional.hardshrink(values / largest, _NEGLIGIBLE).float(), largest


def _grouped(rows: Tensor) -> Tensor:
    """(..., groups, R, SPAN) from (..., R, M), padded with zeros."""
    padded = pad(rows, (0, -rows.shape[-1] % loops.SPAN))
    return torch.unflatten(padded, -1, (-1, loops.SPAN)).transpose(-2, -3).contiguous()


def _ungrouped(groups: Tensor, count: int) -> Tensor:
    return groups.transpose(-2, -3).flatten(-2)[..., :count]


class _Portable:
    """For patches (n, P, D) and columns (M, D) in lengthscales. None: each image's own patches."""

    def __init__(self, patches: Tensor, columns: Tensor | None, weights: Tensor) -> None:
        self.patches, self.columns, self.weights = patches, columns, weights
        tile = _TILE if patches.device.type == "cpu" else _GPU_TILE
        self.spans = chunks(len(patches), max(1, tile // weights.numel()))

    def _kernel(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        patches = self.patches[rows]
        columns = patches if self.columns is None else self.columns
        return patches, columns, base_kernel(patches, columns)

    def sums(self, rows: slice) -> Tensor:
        return self._kernel(rows)[2].mul_(self.weights).sum(dim=1)

    def gradients(self, rows: slice, by_out: Tensor) -> list[Tensor]:
        """By the log lengthscale, the weights, the columns and the patches."""
        patches, columns, terms = self._kernel(rows)
        by_weights = terms.mul_(by_out[:, None]).sum(dim=0)
        terms.mul_(self.weights)
        by_patches = terms @ columns - terms.sum(dim=2)[..., None] * patches
        if self.columns is None:
            by_patches += terms.mT @ patches - terms.sum(dim=1)[..., None] * patches
            by_columns = torch.zeros_like(columns[0, :1])
            return [-(by_patches * patches).sum(), by_weights, by_columns, by_patches]
        flat = terms.flatten(0, 1)
        by_columns = flat.T @ patches.flatten(0, 1) - flat.sum(dim=0)[:, None] * columns
        by_length = -(by_patches * patches).sum() - (by_columns * columns).sum()
        return [by_length, by_weights, by_columns, by_patches]


class _Compiled:
    """As `_Portable`, with no gradient by the patches."""

    def __init__(self, patches: Tensor, columns: Tensor | None, weights: Tensor) -> None:
        self.patches, self.columns, self.count = patches, columns, weights.shape[1]
        self.weights, self.spans = _grouped(weights), chunks(len(patches), _IMAGES)
        self._shared = None if columns is None else self._packed(columns[None])

    @staticmethod
    def _packed(columns: Tensor) -> Tensor:
        return _grouped(torch.cat([columns, columns.square().sum(2, True) / 2], dim=2).mT)

    def _arguments(self, rows: slice) -> tuple[Any, Any, Any, bool]:
        patches = self.patches[rows].contiguous()
        packed = self._packed(patches) if self._shared is None else self._shared
        entries = loops.compress(patches.numpy())
        return entries, packed.numpy(), self.weights.numpy(), self._shared is None

    def sums(self, rows: slice) -> Tensor:
        out = self.weights.new_empty(rows.stop - rows.start, len(self.weights) * loops.SPAN)
        loops.sums(*self._arguments(rows), out.numpy())
        return out[:, : self.count]

    def gradients(self, rows: slice, by_out: Tensor) -> list[Tensor]:
        by_weights = torch.zeros_like(self.weights)
        by_out = pad(by_out, (0, -self.count % loops.SPAN))
        moments = by_out.new_zeros(len(by_weights), self.patches.shape[2] + 1, loops.SPAN)
        outputs = by_out.contiguous().numpy(), by_weights.numpy(), moments.numpy()
        by_length = by_out.new_tensor(loops.gradients(*self._arguments(rows), *outputs))
        moments = _ungrouped(moments, self.count).T
        centres = 0 if self.columns is None else self.columns
        by_columns = moments[:, :-1] - moments[:, -1:] * centres
        return [by_length, _ungrouped(by_weights, self.count), by_columns, by_out[:0]]


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        log_lengthscale: Tensor,
        weights: Tensor,
        columns: Tensor | None,
        patches: Tensor,
    ) -> Tensor:
        context.inverse = inverse = float(torch.exp(-log_lengthscale))
        flushed, context.largest = _flushed(weights.detach())
        context.on_cpu = patches.device.type == "cpu"
        sparse = int(patches[:8].count_nonzero()) <= _MOST_ENTRIES * patches[:8, :, 0].numel()
        kind = _Compiled if context.on_cpu and sparse and not patches.requires_grad else _Portable
        scaled = None if columns is None else columns.detach().float() * inverse
        context.tiles = tiles = kind(patches.detach().float() * inverse, scaled, flushed)
        found: Tensor = torch.cat(list(run(tiles.sums, tiles.spans, parallel=context.on_cpu)))
        return found.double().mul_(context.largest)

    @staticmethod
    def backward(context: Any, by_out: Tensor) -> tuple[Tensor | None, ...]:
        (by_out, scale), tiles, by_patches = _flushed(by_out), context.tiles, []
        totals: list[Any] = [0.0, 0.0, 0.0]
        for *shares, own in run(
            lambda rows: tiles.gradients(rows, by_out[rows]), tiles.spans, parallel=context.on_cpu
        ):
            totals = [total + share for total, share in zip(totals, shares, strict=True)]
            by_patches.append(own)
        by_length, by_weights, by_columns = (total.double() * scale for total in totals)
        factor, needed = context.largest * context.inverse, context.needs_input_grad
        return (
            by_length * context.largest,
            by_weights,
            by_columns * factor if needed[2] else None,
            torch.cat(by_patches) * (scale * factor) if needed[3] else None,
        )


def patch_sums(
    patches: Tensor, columns: Tensor, weights: Tensor, log_lengthscale: Tensor
) -> Tensor:
    """(n, M) sum_p weights[p, m] k(patches[n, p], columns[m]), for a unit squared exponential."""
    found: Tensor = _Sums.apply(log_lengthscale, weights, columns, patches)
    return found


def own_sums(patches: Tensor, weights: Tensor, log_lengthscale: Tensor) -> Tensor:
    """(n,) sum_pq weights[p, q] k(patches[n, p], patches[n, q]), for symmetric weights."""
    upper = weights.triu() + weights.triu(1)
    found: Tensor = _Sums.apply(log_lengthscale, upper, None, patches)
    return found.sum(dim=1)
