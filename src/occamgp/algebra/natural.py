"""The SVGP bound (Hensman et al. 2015), with q(u) found by natural gradients.

Salimbeni, Eleftheriadis and Hensman (2018). Each of C whitened functions has q = N(m, S), held as
the rows' share of its natural parameters: gram = S^-1 - I and shift = S^-1 m. One sweep over the
rows gives the bound at q, and the parameters that a step of length 1 would reach.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.observed import Observed, Sites
from occamgp.algebra.posterior import InducingPosterior, Posterior, independent
from occamgp.algebra.projection import Projection, inducing_among, kept_entries, spans_of
from occamgp.errors import NumericalError
from occamgp.model.dataset import Dataset
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime import ranks

_MOST_SWEEPS, _PATIENCE, _SHORTEST_STEP = 100, 10, 1e-4
_DEPTH = 6  # of earlier steps
# Terms and promises beyond this come from a wild trial, and would overflow in their products.
_HOPELESS = 1e250


class Gaussians:
    """q, from `natural` (C, M + 1, M): each function's gram, and below it its shift.

    With R shifts below each gram, R functions share each covariance.

    Attributes:
        factors, inverses: For each function, the Cholesky factor of S^-1 and its inverse.
        means: (M, C).
        divergence: From the prior.
    """

    def __init__(self, natural: Tensor) -> None:
        self.natural, size = natural, natural.shape[2]
        identity = torch.eye(size, dtype=natural.dtype, device=natural.device)
        with ranks.divided():  # so that it fails on all ranks or on none
            self.factors = [dense.cholesky(each[:size] + identity) for each in natural]
        self.inverses = [dense.inverse_factor(factor) for factor in self.factors]
        pairs = zip(self.factors, natural, strict=True)
        self.means = torch.cat([dense.cholesky_solve(f, each[size:].T) for f, each in pairs], dim=1)
        traces = sum(float(torch.linalg.vector_norm(each)) ** 2 for each in self.inverses)
        spread = (natural.shape[1] - size) * (
            traces + sum(map(dense.log_determinant, self.factors))
        )
        self.divergence = (spread + float(self.means.square().sum()) - self.means.numel()) / 2


def site_shares(chunk: Tensor, precisions: Tensor, shifts: Tensor) -> Tensor:
    """What a chunk's sites add to the natural parameters, with only the grams' lower triangles."""
    size, grams = chunk.shape[1], precisions.shape[1]
    out = dense.empty(chunk, grams, size + shifts.shape[1] // grams, size)
    for each, weights in zip(out, precisions.T, strict=True):
        dense.weighted_gram_lower(chunk, weights, each[:size])
    out[:, size:] = dense.matmul(shifts.T, chunk).view(grams, -1, size)
    return out


def _summed(
    projection: Projection, functions: int, work: Callable[[slice, Tensor], Tensor], *filled: Tensor
) -> Tensor:
    size = len(projection.inducing)
    natural = projection.add_up(
        work, projection.factor.new_zeros(functions, size + 1, size), *filled
    )
    for each in natural:
        dense.mirrored(each[:-1])
    return natural


class NaturalPass:
    """The bound at q.

    Attributes:
        mean, variance, slopes, precisions: (N, C) each row's marginals and its `Terms`.
        unexplained: (N,) the part of the variance that the inducing points leave.
        target: The natural parameters after a step of length 1.
    """

    def __init__(self, observed: Observed, projection: Projection, q: Gaussians) -> None:
        self.observed, self.projection, self.q = observed, projection, q
        shape = len(observed), len(q.factors)
        self.mean, self.variance, self.slopes, self.precisions = each = q.means.new_zeros(4, *shape)
        self.unexplained = q.means.new_zeros(len(observed))
        # Each chunk's value and gradient have a line, so that their sum has a fixed order.
        self._lines = {span.start: i for i, span in enumerate(spans_of(len(observed)))}
        self._terms = torch.zeros(
            len(self._lines), 1 + observed.own_parameters, dtype=torch.float64
        )
        self.target = _summed(
            projection, shape[1], self._visit, each, self.unexplained, self._terms
        )
        (rest, by_rest), terms = observed.rest(), self._terms.sum(dim=0).numpy()
        self.value = ranks.agreed_float(terms[0] + rest - q.divergence)
        self._own_gradient = terms[1:] + by_rest

    def _visit(self, rows: slice, chunk: Tensor) -> Tensor:
        centred = dense.matmul(chunk, self.q.means)
        self.unexplained[rows] = left = self.projection.unexplained(rows, chunk)
        for number, factor in enumerate(self.q.factors):
            whitened = dense.solve_rows(factor, chunk.clone())
            self.variance[rows, number] = left + torch.linalg.vector_norm(whitened, dim=1).square_()
        self.mean[rows] = centred + self.observed.offsets
        terms = self.observed.terms(rows, self.mean[rows], self.variance[rows])
        size = abs(terms.value) + float(terms.slopes.abs().sum() + terms.precisions.abs().sum())
        if not size < _HOPELESS:
            raise NumericalError("the expected log likelihood overflows")
        self._terms.numpy()[self._lines[rows.start]] = np.append(terms.value, terms.gradient)
        self.slopes[rows], self.precisions[rows] = terms.slopes, terms.precisions
        return site_shares(chunk, terms.precisions, terms.slopes + terms.precisions * centred)

    @property
    def sites(self) -> Sites:
        return Sites(self.precisions, self.slopes + self.precisions * self.mean)

    def residual(self) -> Tensor:
        """The natural gradient, scaled so that half its square is about what a step would gain."""
        change, parts = self.target - self.q.natural, []
        for each, inverse, factor, mean in zip(
            change, self.q.inverses, self.q.factors, self.q.means.T, strict=True
        ):
            parts.append(inverse @ (each[-1] - each[:-1] @ mean))
            scale = torch.linalg.vector_norm(factor, dim=1).reciprocal_() / 2**0.25
            parts.append(each[:-1].mul_(scale).mul_(scale[:, None]).ravel())
        return torch.cat(parts)

    def gradient(self) -> Vector:
        """By the kernel's parameters and the rows' own, at this whitened q.

        At the best q it is also the gradient of the best bound.
        """
        projection, means = self.projection, self.q.means
        removed = []  # I - S
        for inverse in self.q.inverses:
            removed.append(
                dense.mirrored(dense.gram_lower(inverse, torch.empty_like(inverse))).neg_()
            )
            removed[-1].diagonal().add_(1.0)
        core = torch.zeros_like(projection.inverse_factor)  # becomes (dL/dV) V'
        for each, gain, mean in zip(self.target, removed, means.T, strict=True):
            core += dense.matmul(gain, each[:-1])
            core.addr_(mean, each[-1] - each[:-1] @ mean)

        def share(rows: slice, chunk: Tensor) -> Tensor:
            by_chunk = dense.matmul(self.slopes[rows], means.T)
            for gain, precisions in zip(removed, self.precisions[rows].T, strict=True):
                by_chunk.addcmul_(precisions[:, None], dense.matmul(chunk, gain))
            return torch.from_numpy(projection.cross_gradient(rows, by_chunk))

        tiles, points = self.observed.tiles, self.observed.points
        by_kernel = tiles.diag_gradient(points, -0.5 * self.precisions.sum(dim=1))
        projection.add_up(share, crossed := torch.zeros(len(by_kernel), dtype=torch.float64))
        by_kernel += crossed.numpy()
        by_kernel += projection.own_gradient(dense.mirrored(core).mul_(-0.5))
        return np.append(by_kernel, self._own_gradient)


def posterior_of(q: Gaussians, projection: Projection, data: Dataset, rows: Tensor) -> Posterior:
    """`rows` are the inducing ones."""
    inputs, weights = inducing_among(data.inputs, rows), projection.unwhitened(q.means).T
    shared = {"centre": data.centre, "inputs": inputs, "inducing": inputs}
    return independent(
        [
            InducingPosterior(**shared, weights=own, factor=projection.factor, inner_factor=inner)
            for own, inner in zip(weights, q.factors, strict=True)
        ]
    )


def exact_for(observed: Observed, projection: Projection, sites: Sites) -> Gaussians:
    """The q of these sites, which suit a new kernel far better than an old q does."""
    shifts = sites.shifts - sites.precisions * observed.offsets

    def share(rows: slice, chunk: Tensor) -> Tensor:
        return site_shares(chunk, sites.precisions[rows], shifts[rows])

    return Gaussians(_summed(projection, shifts.shape[1], share))


def from_sites(observed: Observed, projection: Projection, sites: Sites) -> NaturalPass:
    return NaturalPass(observed, projection, exact_for(observed, projection, sites))


class _Step(NamedTuple):
    start: Tensor
    target: Tensor
    residual: Tensor

    @property
    def promise(self) -> float:
        return ranks.agreed_float(0.5 * float(torch.linalg.vector_norm(self.residual)) ** 2)


def _mixed(steps: list[_Step], length: float) -> Tensor:
    """The mixture of these steps whose gradients most nearly cancel (Anderson 1965)."""
    residuals = torch.stack([step.residual for step in steps])
    products = ranks.agreed(dense.matmul(residuals, residuals.T)).cpu().numpy()
    shares = np.linalg.solve(products + 1e-6 * np.diag(products.diagonal()), np.ones(len(steps)))
    natural = torch.zeros_like(steps[0].start)
    for step, share in zip(steps, (shares / shares.sum()).tolist(), strict=True):
        natural.add_(step.start, alpha=share * (1 - length)).add_(step.target, alpha=share * length)
    return natural


def converge(
    sweep: NaturalPass, gain: float, permit: Callable[[], bool]
) -> tuple[NaturalPass, float]:
    """Step while that promises `gain` nats and is permitted. Also returns the last promise.

    A step that lowers the bound, or leaves no valid covariance, is taken again at half the length.
    """
    depth = kept_entries(sweep.observed.data.room) // 2 // sweep.target.numel()
    depth = min(_DEPTH, max(1, depth))
    steps, length = [_Step(sweep.q.natural, sweep.target, sweep.residual())], 1.0
    values: list[float] = []
    for _ in range(_MOST_SWEEPS):
        values.append(sweep.value)
        # Quadrature across a kink can go on promising what no step gains.
        if len(values) > _PATIENCE and values[-1] - values[-1 - _PATIENCE] < _PATIENCE * gain:
            break
        if not gain <= steps[-1].promise < _HOPELESS or length < _SHORTEST_STEP or not permit():
            break
        try:
            trial = NaturalPass(sweep.observed, sweep.projection, Gaussians(_mixed(steps, length)))
        except NumericalError:
            trial = None
        if trial is None or not trial.value > sweep.value - 0.1 * gain:
            length, steps = length / 2 if len(steps) == 1 else length, steps[-1:]
            continue
        sweep, length = trial, min(1.0, 1.25 * length)
        steps = [*steps, _Step(sweep.q.natural, sweep.target, sweep.residual())][-depth:]
    return sweep, steps[-1].promise
