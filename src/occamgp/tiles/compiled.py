"""Tiles for the built-in stationary kernels on the CPU, on the loops in `tiles.loops`."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from occamgp.kernels import Matern12, Matern32, Matern52, SquaredExponential, Stationary
from occamgp.numerics.simd import LANES
from occamgp.numerics.sparse import pad_columns
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.tiles.base import Find, Products, Tiles, Wanted
from occamgp.tiles.finders import Finder
from occamgp.tiles.loops import blocks, conditionals, profiles, single
from occamgp.tiles.multipole import MOST_INPUTS, Multipole

PROFILES: dict[type, int] = {
    SquaredExponential: profiles.SQUARED_EXPONENTIAL,
    Matern12: profiles.MATERN12,
    Matern32: profiles.MATERN32,
    Matern52: profiles.MATERN52,
}
_GRADIENTS = {
    None: conditionals.NO_GRADIENT,
    "logdet": conditionals.LOGDET_GRADIENT,
    "likelihood": conditionals.LIKELIHOOD_GRADIENT,
}


class Packed(NamedTuple):
    """Points (N, D) that single points are set against, and the loops' layout of them."""

    points: Vector
    laid_out: Any


_MANY_PARAMETERS = 1000
# A skew's gradient needs the products of two differences, and the loops give only squares. So a
# point begins with the sum of those two coordinates, times this, which no distance can feel.
_FAINT = 2.0**-28
_MULTIPOLE_FROM = 8192  # points, below which the boxes are too few


def _array(tensor: Tensor) -> Any:
    return np.ascontiguousarray(tensor.numpy())


class CompiledTiles(Tiles):
    name = "compiled CPU tiles"
    scores_per_row = has_trees = True
    slowdown = 1.0
    precision: type = np.float64  # of products

    def __init__(self, kernel: Stationary, centre: Tensor) -> None:
        super().__init__(kernel, centre.device)
        kernel.check_columns(len(centre))
        self.kind = PROFILES[type(kernel)]
        self.geometry = geometry = kernel.geometry
        self._centre = geometry.coordinates(centre).numpy()
        self._sources = np.array(geometry.sources(len(centre)))
        lengths = (kernel.lengthscale * np.ones(len(centre)))[self._sources]
        scale = profiles.DISTANCE_FACTOR[self.kind] / lengths
        is_category = np.zeros(len(scale), dtype=bool)
        is_category[list(geometry.categorical)] = True
        self._order = np.argsort(is_category, kind="stable")  # the loops want categories last
        self.caps = scale[is_category] ** 2
        # Codes go twice as far apart as the cap, so that rounding cannot bring them under it.
        self._scale = scale * (1 + is_category)
        self.variance, self._inputs = kernel.variance, len(centre)
        self._slope = kernel.log_of("skew").item() if geometry.plane else 0.0
        self._extra = int(bool(geometry.plane))
        self.width = self._extra + len(scale)  # of a point
        self._shared_lengthscale = kernel.log_lengthscale.numel() == 1
        self._learned = [name for name in kernel.value_names if name not in kernel.fixed_names()]

    def points(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self.scaled(inputs.numpy()))

    def unscaled(self, points: Tensor) -> Tensor:
        return torch.from_numpy(points.numpy() / self._scale + self._centre)

    def scaled(self, inputs: Vector) -> Vector:
        """`points`, for arrays."""
        if self.geometry.compressed or self.geometry.sphere:
            inputs = self.geometry.coordinates(torch.from_numpy(inputs)).numpy()
        return self.placed(inputs)

    def placed(self, coordinates: Vector) -> Vector:
        """`scaled`, from the geometry's coordinates."""
        points = coordinates - self._centre
        points *= self._scale
        if self._extra:
            u, v = (points[:, column] for column in self.geometry.plane)
            v -= self._slope * u
            points = np.column_stack([_FAINT * (u + v), points.take(self._order, axis=1)])
        elif self.caps.size:
            points = points.take(self._order, axis=1)
        # The limit keeps squared distances finite, however far out a new row lies.
        return np.ascontiguousarray(points.clip(-1e100, 1e100, out=points))

    def packed(self, inputs: Vector) -> Packed:
        points = self.scaled(inputs)
        return Packed(points, single.lay_out(points))

    def row(self, point: Vector, rows: Packed) -> Vector:
        """(2, N) the covariances of one point (1, D) with the rows, and its squared distances."""
        found: Vector = single.row(self.kind, self.caps, point[0], rows.laid_out, self.variance)
        return found[:, : len(rows.points)]

    def prior_variance(self, point: Vector) -> float:
        return self.variance

    def explained_nearby(
        self, point: Vector, rows: Packed, distances: Vector, noise: Vector, count: int
    ) -> float:
        """The variance that the `count` rows at the least `distances` explain at the point."""
        near = single.smallest(distances, count)
        points = np.concatenate([rows.points.take(near, axis=0), point])
        share: float = single.explained(self.kind, self.caps, points, noise[near] / self.variance)
        return share * self.variance

    def reach(self, points: Tensor) -> Tensor:
        numbers = points[:, : points.shape[1] - self.caps.size]
        return numbers.square().sum(dim=1).sqrt()

    def diag(self, a: Tensor) -> Tensor:
        return a.new_full((len(a),), self.variance)

    def diag_gradient(self, a: Tensor, weights: Tensor) -> Vector:
        gradient = np.zeros(a.shape[1] + 1)
        gradient[-1] = self.variance * float(weights.sum())
        return self._trainable_part(gradient)

    def cross_derivatives(
        self, a: Tensor, b: Tensor, on_a: Tensor, on_b: Tensor
    ) -> tuple[Tensor, Tensor]:
        outs = [np.zeros((len(side), a.shape[1] + 1)) for side in (a, b)]
        given = map(self._operand, (a, b, on_a[:, None], on_b[:, None]))
        blocks.derivative_products(self.kind, self.caps, *given, *outs)
        of_a, of_b = (torch.from_numpy(self._trainable_part(self.variance * out)) for out in outs)
        return of_a, of_b

    def product_derivatives(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Vector, Tensor | None]:
        # N rows give a curvature of rank N, which is no use for thousands of parameters.
        if self.parameter_count > max(_MANY_PARAMETERS, 4 * len(x)):
            return self.block_gradient(x, x, torch.outer(u, v)), None

        def work(i: slice, j: slice) -> tuple[Tensor, Tensor]:
            return self.cross_derivatives(x[i], x[j], v[i], v[j])

        products = self._symmetric(x, work, self.parameter_count)
        return u.numpy() @ products.numpy(), products

    def products(self, x: Tensor, error: float, slack: float = 1.0) -> Products:
        points = np.ascontiguousarray(x.numpy()[:, self._extra :])
        suits = len(x) >= _MULTIPOLE_FROM and points.shape[1] <= MOST_INPUTS and not self.caps.size
        # No row of a symmetric matrix sums to less than its spectral norm.
        each = min(error / (len(x) * self.variance), 1e-3)
        if not (suits and each > 0 and (plan := Multipole.plan(self.kind, points, each, slack))):
            return super().products(x, error)

        def exchange(*arrays: Vector) -> tuple[Vector, Vector]:
            share, mirrored = self._product(*map(torch.from_numpy, arrays))
            assert mirrored is not None
            return share.numpy(), mirrored.numpy()

        def multiply(right: Tensor) -> Tensor:
            with ranks.divided(out := right.new_zeros(right.shape)) as mine:
                out += torch.from_numpy(plan.product(points, right.numpy(), exchange, mine))
            return out

        return Products(multiply, plan.entries / (len(x) ** 2 / 2), is_exact=False)

    def in_float32(self) -> "CompiledTiles | None":
        other = copy.copy(self)
        other.precision = np.float32
        return other

    def _operand(self, tensor: Tensor) -> Any:
        return np.ascontiguousarray(tensor.numpy(), self.precision)

    def by_name(self, gradient: Vector) -> dict[str, Vector]:
        """From (..., width + 1), by each column's log scale and the log variance, to parameters."""
        lengths, found = gradient[..., self._extra : -1], {"variance": gradient[..., -1:]}
        if self.caps.size or self._extra or self.geometry.is_round:
            lengths = lengths[..., np.argsort(self._order)]
        if self._extra:
            u, v = (lengths[..., column] for column in self.geometry.plane)
            mixed = (gradient[..., 0] / _FAINT**2 - u - v) / 2
            u -= self._slope * mixed
            v += self._slope * mixed
            found["skew"] = mixed[..., None]
        if self.geometry.is_round:
            lengths[..., self._sources[-1]] += lengths[..., -1]
        return found | {"lengthscale": lengths[..., : self._inputs]}

    def _trainable_part(self, gradient: Vector) -> Vector:
        """`by_name`, in the flat order."""
        found = self.by_name(gradient)
        if self._shared_lengthscale:
            found["lengthscale"] = found["lengthscale"].sum(axis=-1, keepdims=True)
        return np.concatenate([gradient[..., :0], *map(found.__getitem__, self._learned)], axis=-1)

    def _side(self, count: int) -> int:
        # Diagonal tiles are evaluated whole and each job has a fixed cost; this balances the two.
        return 128 * min(16, max(4, round(math.sqrt(count) / 16)))

    def _blocks_per_job(self, size: int, dims: int) -> int:
        return 8 * max(4, 2**22 // (size * size * (dims + 24)))

    def _block(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        blocks.block(self.kind, self.caps, _array(a), _array(b), self.variance, out.numpy())

    def _product(
        self, a: Tensor, b: Tensor, on_b: Tensor, on_a: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        width, mirror = on_b.shape[1], on_a is not None
        loop, multiple = (
            (blocks.vector_product, 1) if width == 1 else (blocks.matrix_product, LANES)
        )
        right = pad_columns(self._operand(on_b), multiple)
        left = right if on_a is None else pad_columns(self._operand(on_a), multiple)
        out_a = np.zeros((len(a) + 8, right.shape[1]), right.dtype)
        out_b = np.zeros((len(b) + 8 if mirror else 0, right.shape[1]), right.dtype)
        loop(self.kind, self.caps, *map(self._operand, (a, b)), left, right, out_a, out_b, mirror)
        share, mirrored = (
            torch.from_numpy(np.float64(self.variance) * out[:-8, -width:])
            for out in (out_a, out_b)
        )
        return share, mirrored if mirror else None

    def _gradient(self, a: Tensor, b: Tensor, weights: Tensor) -> Vector:
        out = np.empty(a.shape[1] + 1)
        blocks.gradient(self.kind, self.caps, _array(a), _array(b), _array(weights), out)
        return self._trainable_part(self.variance * out)

    def finder(self, points: Tensor) -> Find:
        find = Finder(points.numpy(), self.caps)
        return lambda queries, limits, n: torch.from_numpy(find(queries.numpy(), limits.numpy(), n))

    def _condition(
        self,
        points: Tensor,
        noise: Tensor,
        y: Tensor,
        index: Tensor,
        wanted: Wanted,
        noise_slopes: Tensor | None,
        out: Tensor,
        residuals: Tensor,
    ) -> Vector:
        arguments = points, noise, y, index, wanted, noise_slopes, out, residuals
        scores, by_noise, _ = condition_rows([self], None, *arguments)
        return np.concatenate([self._trainable_part(scores), by_noise], axis=1)


def condition_rows(
    terms: list[CompiledTiles],
    given: Vector | None,
    points: Tensor,
    noise: Tensor,
    y: Tensor,
    index: Tensor,
    wanted: Wanted,
    noise_slopes: Tensor | None,
    out: Tensor,
    residuals: Tensor,
) -> tuple[Vector, Vector, Vector]:
    """Run `conditionals.condition`: scores by the kernel, scores by the noise, and `partners`.

    The kernel is the sum of the `terms`, or else its blocks are `given`.
    """
    if given is None:
        kinds, caps = [each.kind for each in terms], np.array([each.caps for each in terms])
        variances = np.array([each.variance for each in terms])
    else:
        kinds, caps = [0], np.empty((1, 0))
        variances = np.array([given[:, -1, -1].max() + float(noise[0])])
    dims = sum(each.width for each in terms)
    scores = np.empty((len(index) if wanted else 0, dims + len(kinds) + 1))
    by_row = np.empty((len(scores), 0 if noise_slopes is None else index.shape[1]))
    partners = np.empty((len(scores), 0 if given is None else index.shape[1]))
    conditionals.condition(
        np.array(kinds),
        variances / variances.sum(),
        caps,
        *map(_array, (points, noise, y, index)),
        float(variances.sum()),
        _GRADIENTS[wanted],
        out.numpy(),
        residuals.numpy(),
        scores,
        by_row,
        np.empty((0, 0, 0)) if given is None else given,
        partners,
    )
    by_noise = scores[:, -1:]
    if by_row.size and noise_slopes is not None:
        lines = np.arange(0, by_row.size + 1, by_row.shape[1])
        entries = by_row.ravel(), index.clamp(min=0).numpy().ravel(), lines
        by_noise = csr_array(entries, shape=(len(index), len(points))) @ noise_slopes.numpy()
    return scores[:, :-1], by_noise, partners
