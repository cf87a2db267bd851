"""Tiles for any kernel on any device, in torch. Autograd sees one tile at a time."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import InputError
from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.base import parts_of
from occamgp.parameters import Vector, flatten, trainable
from occamgp.runtime.threads import chunks
from occamgp.tiles.base import Find, Tiles, Wanted

# On CUDA, the backward pass of `cdist` holds rows x rows x inputs doubles. These are a gigabyte.
_GPU_ENTRIES = 2**27


class TorchTiles(Tiles):
    name = "torch"
    scores_per_row = False

    def __init__(self, kernel: Kernel, device: torch.device, inputs: int = 1) -> None:
        super().__init__(kernel, device)
        self._inputs = inputs
        self.slowdown = 20.0 if device.type == "cpu" else 1.0

    def points(self, inputs: Tensor) -> Tensor:
        return inputs

    @torch.no_grad()
    def diag(self, a: Tensor) -> Tensor:
        return self.kernel.diag(a).contiguous()

    @torch.no_grad()
    def reach(self, points: Tensor) -> Tensor:
        """A tile's distances are measured from a point between zero and its own rows."""
        found = super().reach(points)
        for part, columns in parts_of(self.kernel, list(range(points.shape[1]))):
            if isinstance(part, Stationary):
                own = part.coordinates(points[:, columns])
                apart = own.abs().minimum(own.amax(dim=0) - own.amin(dim=0))
                apart[:, list(part.geometry.categorical)] = 0.0
                found += (apart * part.inverse_lengthscales(len(columns))).norm(dim=1)
        return found

    @torch.enable_grad()
    def diag_gradient(self, a: Tensor, weights: Tensor) -> Vector:
        return self._backward(self.kernel.diag(a), weights)

    def product_derivatives(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Vector, Tensor | None]:
        def work(job: tuple[slice, slice]) -> Vector:
            i, j = job
            weights = torch.outer(u[i], v[j])
            return self._gradient(x[i], x[j], weights if i == j else weights.addr_(v[i], u[j]))

        return self._sum(work, self._lower_triangle(x)), None

    def _forward(self, a: Tensor, b: Tensor) -> Tensor:
        block = self.kernel.forward(a, b)
        if block.shape != (len(a), len(b)):
            raise InputError(
                f"{type(self.kernel).__name__}.forward returned shape {tuple(block.shape)} for "
                f"{len(a)} and {len(b)} points; it must return one row for each point of its "
                "first argument and one column for each of its second."
            )
        return block.to(torch.float64)

    def _backward(self, values: Tensor, weights: Tensor) -> Vector:
        if not values.requires_grad or not self.parameter_count:
            return np.zeros(self.parameter_count)
        parameters = trainable(self.kernel)
        return flatten(torch.autograd.grad(values, parameters, weights, materialize_grads=True))

    def _side(self, count: int) -> int:
        if self.device.type == "cpu":
            return 384
        return min(2048, math.isqrt(_GPU_ENTRIES // self._inputs))

    def _blocks_per_job(self, size: int, dims: int) -> int:
        return max(1, 2 * self._side(0) ** 2 // (size * max(size, dims)))

    @torch.no_grad()
    def _block(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        out.copy_(self._forward(a, b))

    @torch.no_grad()
    def _product(
        self, a: Tensor, b: Tensor, on_b: Tensor, on_a: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        block = self._forward(a, b)
        return block @ on_b, None if on_a is None else block.T @ on_a

    @torch.enable_grad()
    def _gradient(self, a: Tensor, b: Tensor, weights: Tensor) -> Vector:
        return self._backward(self._forward(a, b), weights)

    def finder(self, points: Tensor) -> Find:
        def find(queries: Tensor, limits: Tensor, count: int) -> Tensor:
            jobs = chunks(len(queries), 128)
            found = self.run(lambda i: self._nearest(queries[i], points, limits[i], count), jobs)
            return torch.cat([limits.new_empty(0, count, dtype=torch.int32), *found])

        return find

    @torch.no_grad()
    def _nearest(self, queries: Tensor, points: Tensor, limits: Tensor, count: int) -> Tensor:
        """Nearest means most correlated, which is the nearest for a stationary kernel."""
        best = queries.new_full((len(queries), count), -torch.inf)
        names = torch.full(best.shape, -1, device=self.device)
        for span in chunks(int(limits.max()), 8 * self._side(0)):
            columns = torch.arange(span.start, span.stop, device=self.device)
            spread = self.diag(points[span]).sqrt().clamp(min=1e-150)
            closeness = self._forward(queries, points[span]).abs() / spread
            closeness.masked_fill_(columns >= limits[:, None], -torch.inf)
            best, kept = torch.cat([best, closeness], dim=1).topk(count, sorted=False)
            names = torch.cat([names, columns.expand(len(queries), -1)], dim=1).gather(1, kept)
        return names.masked_fill(best == -torch.inf, -1).to(torch.int32)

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
        present = index >= 0
        index = torch.where(present, index, index[:, -1:]).long()
        with torch.set_grad_enabled(wanted is not None):
            blocks = square_blocks(self._forward, points[index])
        # An absent neighbour is uncorrelated with the others, so its entry of u is zero.
        covariance = blocks.detach() * (present[:, :, None] & present[:, None, :])
        covariance.diagonal(dim1=1, dim2=2).add_(noise[index])
        factor, failed = torch.linalg.cholesky_ex(covariance)
        last = torch.zeros_like(out)
        last[:, -1] = 1.0
        u = _solve(factor.mT, last, upper=True)
        out.copy_(u.masked_fill(failed[:, None] != 0, torch.nan))
        residuals.copy_((u * y[index]).sum(1))
        if wanted is None:
            return np.empty((0, self.parameter_count + 1))
        t = 0.5 * u
        if wanted == "likelihood":
            whitened = _solve(factor, y[index] * present, upper=False)
            z = whitened[:, -1:]
            t = _solve(factor.mT, 0.5 * (1 + z * z) * last - z * whitened, upper=True)
        by_kernel = self._backward(blocks, u[:, :, None] * t[:, None, :])
        by_row = (u * t * noise[index]).ravel()
        by_noise = by_row.sum() if noise_slopes is None else by_row @ noise_slopes[index.ravel()]
        return np.append(by_kernel, by_noise.cpu().numpy())[None]


def square_blocks(forward: Callable[[Tensor, Tensor], Tensor], groups: Tensor) -> Tensor:
    """k(g, g) for each g in groups (n, size, D), from a kernel written for matrices."""
    try:
        return torch.vmap(forward)(groups, groups)
    except RuntimeError:  # vmap cannot trace every kernel; the loop gives the same numbers
        return torch.stack([forward(group, group) for group in groups])


def _solve(triangle: Tensor, right: Tensor, *, upper: bool) -> Tensor:
    solved: Tensor = torch.linalg.solve_triangular(triangle, right[..., None], upper=upper)
    return solved[..., 0]
