"""The whole Gauss-Newton matrix, over the weights or over the rows, in double precision."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from occamgp.nets.curvature import BLOCK, Curvature, finite
from occamgp.nets.layers import Jacobian, Layer, whole_jacobian, wide
from occamgp.nets.spread import ByReduction, ByRoot, Spread
from occamgp.numerics import dense
from occamgp.parameters import Vector

_WIDE_INPUT = 24  # from which a dense layer's lines of G are worth a product each


def _deviations(ratios: Vector, sizes: list[int], like: Tensor) -> Tensor:
    return like.new_tensor(np.repeat(np.sqrt(ratios), sizes))


def _factor(scaled: Tensor) -> Tensor:
    scaled.diagonal().add_(1)
    return dense.cholesky(scaled)


class InWeights(Curvature):
    """As the lower triangle of a P by P matrix.

    A dense layer has the same inputs along every direction, so its lines of G need one product
    for all K directions. Such layers come last.
    """

    needs_jacobians = True

    def __init__(self, layers: list[Layer], directions: int, copies: int) -> None:
        shares = [
            directions > 2 and layer.positions * copies == 1 and layer.shape[1] >= _WIDE_INPUT
            for layer in layers
        ]
        self._order, self._plain = np.argsort(shares, kind="stable"), shares.count(False)
        self._sizes, self._directions = [layers[i].size for i in self._order], directions
        self._waiting: list[tuple[Tensor, ...]] = []
        self._lower: Tensor | None = None

    def add(self, parts: Iterator[list[Jacobian]]) -> None:
        (given,) = parts
        slopes = [given[i] for i in self._order]
        vectors = [wide(part) for each in slopes[self._plain :] for part in each.vectors()]
        plain = whole_jacobian(slopes[: self._plain]) if self._plain else vectors[1][..., :0]
        if (
            self._waiting and self._waiting[0][0].shape[1] != plain.shape[1]
        ):  # rows of another length
            self._summed()
        self._waiting.append((plain, *vectors))
        if sum(len(each[0]) for each in self._waiting) * self._directions >= 2 * BLOCK:
            self._summed()

    def _summed(self) -> Tensor:
        if self._waiting:
            plain, *vectors = map(torch.cat, zip(*self._waiting, strict=True))
            self._waiting, size = [], plain.shape[2]
            if self._lower is None:
                self._lower = plain.new_zeros(sum(self._sizes), sum(self._sizes))
            if size:
                corner = dense.gram_lower(plain.flatten(0, 1), plain.new_zeros(size, size))
                self._lower[:size, :size] += corner
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            self._add_lines(self._lower[size:], plain, pairs)
        assert self._lower is not None
        return finite(self._lower)

    @staticmethod
    def _add_lines(lines: Tensor, plain: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """`pairs` are the dense layers' inputs (B, I) and outputs (B, K, O)."""
        space, start = plain.new_empty(len(plain), lines.shape[1]), 0
        for number, (inputs, outputs) in enumerate(pairs):
            for unit in range(outputs.shape[2]):
                # Up to this unit's own columns: the Jacobian, summed by the unit's slopes.
                weights, end = outputs[:, None, :, unit], plain.shape[2]
                space[:, :end] = (weights @ plain)[:, 0]
                for given, made in [*pairs[:number], (inputs, outputs[..., : unit + 1])]:
                    shape = made.shape[2], given.shape[1]
                    columns = space[:, end : end + shape[0] * shape[1]].unflatten(1, shape)
                    torch.mul((weights @ made).mT, given[:, None], out=columns)
                    end += shape[0] * shape[1]
                lines[start : start + inputs.shape[1], :end].addmm_(inputs.T, space[:, :end])
                start += inputs.shape[1]

    def _factored(self, ratios: Vector) -> tuple[Tensor, Tensor]:
        deviations = _deviations(ratios[self._order], self._sizes, lower := self._summed())
        scaled = torch.mul(lower, deviations, out=dense.empty(lower, *lower.shape))
        return _factor(scaled.mul_(deviations[:, None])), deviations

    def log_determinant(self, ratios: Vector, *, gradient: bool) -> tuple[float, Vector]:
        factor, _ = self._factored(ratios)
        if not gradient:
            return dense.log_determinant(factor), np.empty(0)
        effective = 1 - dense.inverse_factor(factor).square_().sum(0)
        by_layer = np.array([float(each.sum()) for each in effective.split(self._sizes)])
        return dense.log_determinant(factor), by_layer[self._order.argsort()]

    def posterior(self, ratios: Vector) -> Spread:
        factor, deviations = self._factored(ratios)
        parts = dense.inverse_factor(factor).mul_(deviations).split(self._sizes, dim=1)
        return ByRoot(torch.cat([parts[i] for i in self._order.argsort()], dim=1))


class InRows(Curvature):
    """As the Jacobian and each layer's kernel, where the outputs are fewer than the weights."""

    needs_jacobians = True

    def __init__(self, layers: list[Layer]) -> None:
        self._sizes, self._waiting = [layer.size for layer in layers], list[Tensor]()

    def add(self, parts: Iterator[list[Jacobian]]) -> None:
        self._waiting += (whole_jacobian(slopes).flatten(0, 1) for slopes in parts)

    @cached_property
    def _rows(self) -> Tensor:
        rows, self._waiting = torch.cat(self._waiting), []
        return finite(rows)

    @cached_property
    def _kernels(self) -> Tensor:
        return torch.stack([part @ part.T for part in self._rows.split(self._sizes, dim=1)])

    def _factored(self, ratios: Vector) -> Tensor:
        return _factor(torch.tensordot(self._rows.new_tensor(ratios), self._kernels, 1))

    def log_determinant(self, ratios: Vector, *, gradient: bool) -> tuple[float, Vector]:
        value = dense.log_determinant(factor := self._factored(ratios))
        if not gradient:
            return value, np.empty(0)
        inverse = dense.mirrored(dense.inverse_lower(factor))
        return value, ratios * (self._kernels.flatten(1) @ inverse.ravel()).cpu().numpy()

    def posterior(self, ratios: Vector) -> Spread:
        deviations = _deviations(ratios, self._sizes, self._rows)
        learned = dense.inverse_factor(self._factored(ratios)) @ (self._rows * deviations)
        return ByReduction(deviations, learned)
