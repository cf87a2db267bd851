"""Posteriors of the latent functions: immutable snapshots that hold only what prediction needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import exact
from occamgp.algebra.finite import quick_products
from occamgp.algebra.state_space import PREDICTED, Smoother
from occamgp.algebra.systems import System
from occamgp.algebra.vecchia import AT_ONCE, VecchiaFactor, find_neighbours, near_and_far
from occamgp.errors import InputError
from occamgp.model.gp import GP
from occamgp.numerics import cg, dense
from occamgp.runtime.threads import chunks
from occamgp.tiles import Tiles

Kept = TypeVar("Kept")
# Training rows behind a local covariance, and for each new row.
_MOST_JOINED, _FEWEST_EACH = 8192, 15
_MOST_STATES, _MOST_CROSSED = 256, 2**20


@dataclass(frozen=True, kw_only=True, eq=False)
class Posterior(ABC):
    """Of C functions, less their prior means.

    Methods take the `tiles` of the GP's covariance, and new rows x (n, D) from `tiles.points`.

    Attributes:
        centre: (D,) the centre for `tiles_for`.
        inputs: (N, D) those whose covariances with x make the mean.
    """

    centre: Tensor
    inputs: Tensor

    def _kept(self, name: str, make: Callable[[], Kept]) -> Kept:
        """What follows from the fields and the kernel: made on first use, and never stored."""
        if name not in self.__dict__:
            with torch.inference_mode(False):  # or autograd could not use it later
                self.__dict__[name] = make()
        kept: Kept = self.__dict__[name]
        return kept

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _points(self, tiles: Tiles) -> Tensor:
        return self._kept("_kept_points", lambda: tiles.points(self.inputs))

    @abstractmethod
    def marginals(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        """The means and variances (n, C)."""

    @property
    def functions(self) -> list["ScalarPosterior"]:
        """Each function's own posterior, if it has one with a covariance."""
        return []


@dataclass(frozen=True, kw_only=True, eq=False)
class ScalarPosterior(Posterior):
    """Of one function, whose mean is k(x, inputs) @ `weights` (N,)."""

    weights: Tensor

    @property
    def functions(self) -> list["ScalarPosterior"]:
        return [self]

    def marginals(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.marginal(tiles, x)
        return mean[:, None], variance.clamp_(min=0)[:, None]

    @property
    def support(self) -> Tensor:
        """(S, D) the inputs through which the data reduce the prior covariance."""
        return self.inputs

    @property
    def rows_at_once(self) -> int:
        """How many new ones a `marginal` is best asked for."""
        return 16384

    def _support_points(self, tiles: Tiles) -> Tensor:
        return self._points(tiles)

    def mean(self, tiles: Tiles, x: Tensor) -> Tensor:
        return tiles.cross_product(x, self._points(tiles), self.weights[:, None])[:, 0]

    def marginal(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        """The `mean` and the `variance`."""
        return self.mean(tiles, x), self.variance(tiles, x)

    def parts(self, tiles: Tiles, x: Tensor) -> Iterator[tuple[slice, "ScalarPosterior"]]:
        """For groups x (b, q, D): some of them, and a posterior that has one mean for those."""
        yield slice(None), self

    def local_weights(self, tiles: Tiles, x: Tensor) -> Tensor | None:
        """(n, N) what each new row adds to `weights`, if they differ from row to row."""
        return None

    def covariance(self, tiles: Tiles, x: Tensor) -> Tensor:
        """(n, n), positive semi-definite up to rounding."""
        cross = tiles.block(x, self._support_points(tiles))
        return tiles.block(x, x).sub_(self.explained(tiles, cross))

    def responsive(self, tiles: Tiles, x: Tensor) -> Tensor:
        """(n,) the part of the variance by which a row at x moves its own mean."""
        return self.variance(tiles, x)

    @abstractmethod
    def variance(self, tiles: Tiles, x: Tensor) -> Tensor:
        """(n,) marginal variances; rounding may leave them slightly negative."""

    @abstractmethod
    def explained(self, tiles: Tiles, cross: Tensor) -> Tensor:
        """(..., n, n) prior less posterior covariance, from k(x, support) of shape (..., n, S).

        Differentiable in `cross` if that needs a gradient; otherwise it may be overwritten.
        """

    @abstractmethod
    def path_weights(self, tiles: Tiles, prior: Tensor, generator: np.random.Generator) -> Tensor:
        """(S, R) v for which f(x) - k(x, support) v has the posterior's covariance.

        `prior` (S, R) holds R draws f at the support (Wilson et al. 2020).
        """


def _normal(generator: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(generator.standard_normal(tuple(like.shape))).to(like.device)


@dataclass(frozen=True, kw_only=True, eq=False)
class _FactorPosterior(ScalarPosterior):
    """A covariance of the form k(x, x) - R R' + A A'."""

    @abstractmethod
    def _factors(self, tiles: Tiles, cross: Tensor) -> tuple[Tensor, Tensor | None]:
        """R and A, from k(x, support)."""

    def variance(self, tiles: Tiles, x: Tensor) -> Tensor:
        def work(rows: slice) -> Tensor:
            removed, added = self._factors(tiles, tiles.block(x[rows], support))
            left = tiles.diag(x[rows]) - removed.square_().sum(1)
            return left if added is None else left + added.square_().sum(1)

        support, (first, *others) = self._support_points(tiles), chunks(len(x), 256)
        # The first goes alone, so that what is kept is made once and on all the threads.
        return torch.cat([work(first), *tiles.run(work, others)])

    def explained(self, tiles: Tiles, cross: Tensor) -> Tensor:
        def square(flat: Tensor) -> Tensor:
            return dense.inner_products(flat.view(cross.shape), flat.view(cross.shape))

        removed, added = self._factors(tiles, cross.flatten(end_dim=-2))
        return square(removed) if added is None else square(removed) - square(added)


@dataclass(frozen=True, kw_only=True, eq=False)
class ExactPosterior(_FactorPosterior):
    """`noise` (N,) is each row's noise variance. The N x N factor is rebuilt, never stored."""

    noise: Tensor

    def cholesky(self, tiles: Tiles, known: Tensor | None = None) -> Tensor:
        """The factor of Kh. Giving it as `known` saves making it later."""

        def make() -> Tensor:
            if known is not None:
                return known
            return exact.factorise(tiles, self._points(tiles), self.noise)

        return self._kept("_kept_factor", make)

    def _factors(self, tiles: Tiles, cross: Tensor) -> tuple[Tensor, None]:
        return dense.whiten(self.cholesky(tiles), cross), None

    def path_weights(self, tiles: Tiles, prior: Tensor, generator: np.random.Generator) -> Tensor:
        noisy = prior + self.noise.sqrt()[:, None] * _normal(generator, prior)
        return dense.cholesky_solve(self.cholesky(tiles), noisy)


@dataclass(frozen=True, kw_only=True, eq=False)
class InducingPosterior(_FactorPosterior):
    """The variational covariance of Titsias (2009), from the factors of `Nystrom`."""

    inducing: Tensor
    factor: Tensor
    inner_factor: Tensor

    @property
    def support(self) -> Tensor:
        return self.inducing

    def _support_points(self, tiles: Tiles) -> Tensor:
        return self._kept("_kept_support", lambda: tiles.points(self.inducing))

    def _factors(self, tiles: Tiles, cross: Tensor) -> tuple[Tensor, Tensor]:
        whitened = dense.whiten(self.factor, cross)
        return whitened, dense.whiten(self.inner_factor, whitened.clone())

    def responsive(self, tiles: Tiles, x: Tensor) -> Tensor:
        def work(rows: slice) -> Tensor:
            return self._factors(tiles, tiles.block(x[rows], support))[1].square_().sum(1)

        support = self._support_points(tiles)
        return torch.cat(list(tiles.run(work, chunks(len(x), 256))))

    def path_weights(self, tiles: Tiles, prior: Tensor, generator: np.random.Generator) -> Tensor:
        # The inducing variables are f(Z) plus the jitter, which shows in the factor's diagonal.
        jitter = self.factor.square().sum(1) - tiles.diag(self._support_points(tiles))
        noisy = prior + jitter.clamp(min=0).sqrt()[:, None] * _normal(generator, prior)
        whitened = dense.solve_rows(self.factor, dense.transposed(noisy))
        spread = dense.solve_rows(self.inner_factor, _normal(generator, whitened), transpose=True)
        return dense.solve_rows(self.factor, whitened - spread, transpose=True).T


@dataclass(frozen=True, kw_only=True, eq=False)
class RootPosterior(_FactorPosterior):
    """Given pseudo-targets with `noise` (M,), for whose covariance root root' is the inverse."""

    noise: Tensor
    root: Tensor

    def _factors(self, tiles: Tiles, cross: Tensor) -> tuple[Tensor, None]:
        return dense.inner_products(cross, self.root.T), None

    def path_weights(self, tiles: Tiles, prior: Tensor, generator: np.random.Generator) -> Tensor:
        noisy = prior + self.noise.sqrt()[:, None] * _normal(generator, prior)
        return dense.matmul(self.root, dense.matmul(self.root.T, noisy))


@dataclass(frozen=True, kw_only=True, eq=False)
class NeighbourPosterior(ScalarPosterior):
    """The exact GP's mean and covariance, with quick variances that are never too narrow.

    Attributes:
        noise: (N,) each row's noise variance.
        neighbours: How many of the nearest rows a quick variance is conditioned on.
        residual: (N,) y - Kh weights if the solve was cut short. Each new row's neighbours then
            correct its mean.
        strata: As in `near_and_far`.
    """

    noise: Tensor
    neighbours: int
    residual: Tensor | None = None
    strata: int = 1

    @property
    def _usual_noise(self) -> float:
        return self._kept("_kept_noise", lambda: float(self.noise.median()))

    @property
    def rows_at_once(self) -> int:
        return max(super().rows_at_once, len(self.inputs))  # for which products may be quick

    def _weighted_sum(self, tiles: Tiles, x: Tensor) -> Tensor:
        """For many rows, it may be quickest as part of a product with them and the inputs."""
        size, known = len(x), len(self.inputs)
        if 50 * size > known:
            products = quick_products(tiles, torch.cat([x, self._points(tiles)]), self.noise)
            if not products.is_exact and products.share * (size + known) ** 2 < 2 * size * known:
                weights = torch.cat([x.new_zeros(size), self.weights])
                return products.multiply(weights[:, None])[:size, 0]
        return super().mean(tiles, x)

    def mean(self, tiles: Tiles, x: Tensor) -> Tensor:
        mean = self._weighted_sum(tiles, x)
        return mean if self.residual is None else mean + self._local(tiles, x, self.residual)[0]

    def local_weights(self, tiles: Tiles, x: Tensor) -> Tensor | None:
        if self.residual is None:
            return None
        added = x.new_zeros(len(x), len(self.inputs))
        for line, named in zip(added, self._nearest(tiles, x).long(), strict=True):
            rows = named[named >= 0]
            factor = exact.factorise(tiles, self._points(tiles)[rows], self.noise[rows])
            line[rows] = dense.cholesky_solve(factor, self.residual[rows, None])[:, 0]
        return added

    def variance(self, tiles: Tiles, x: Tensor) -> Tensor:
        return self._local(tiles, x, self.noise)[1]

    def _nearest(self, tiles: Tiles, x: Tensor, count: int | None = None) -> Tensor:
        """(n, count) rows, some of which may be absent."""
        find = self._kept("_kept_finder", lambda: tiles.finder(self._points(tiles)))
        limits = torch.full((len(x),), size := len(self.inputs), device=x.device)
        return near_and_far(find, x, limits, min(count or self.neighbours, size), self.strata)

    def _local(self, tiles: Tiles, x: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance at x given noisy `values` at its nearest rows."""
        if len(x) * self.neighbours > AT_ONCE:
            means, variances = zip(
                *(self._local(tiles, a, values) for a in x.chunk(2)), strict=True
            )
            return torch.cat(means), torch.cat(variances)
        found, known = self._nearest(tiles, x), [self._points(tiles), self.noise, values]
        if 16 * found.numel() < len(values):  # then picking them out is quicker than copying all
            known = [each[found.flatten()] for each in known]
            places = torch.arange(found.numel(), device=x.device).view_as(found).int()
            found = places.masked_fill(found < 0, -1)
        points, noise, values = known
        own = torch.arange(len(points), len(points) + len(x), device=x.device, dtype=found.dtype)
        # Noise on the new row keeps its block as well conditioned as a training row's.
        own_noise = self._usual_noise + 1e-12 * tiles.diag(x)
        given = tiles.condition(
            torch.cat([points, x]),
            torch.cat([noise, own_noise]),
            torch.cat([values, torch.zeros_like(own_noise)]),
            torch.cat([found, own[:, None]], dim=1),
        )
        deviation = 1 / given.rows[:, -1]
        return -given.residuals * deviation, deviation.square() - own_noise

    def _multiply(self, tiles: Tiles, right: Tensor) -> Tensor:
        products = self._kept(
            "_kept_products", lambda: quick_products(tiles, self._points(tiles), self.noise)
        )
        return products.multiply(right).addcmul_(self.noise[:, None], right)

    def _solve(self, tiles: Tiles, right: Tensor, enough: float) -> Tensor:
        """Kh^-1 right, until each column's r'Kh^-1 r seems below `enough`."""
        points = self._points(tiles)

        def preconditioner() -> VecchiaFactor:
            index = find_neighbours(tiles, points, self.neighbours)
            return VecchiaFactor(tiles, points, self.noise, index)

        return cg.solve(
            lambda columns: self._multiply(tiles, columns),
            self._kept("_kept_preconditioner", preconditioner).precondition,
            right,
            lambda state, _: state.energy > enough,
        )

    def _noise_share(self, tiles: Tiles) -> float:
        prior = float(tiles.diag(self._points(tiles)).max())
        return self._usual_noise / (prior + self._usual_noise)

    def explained(self, tiles: Tiles, cross: Tensor) -> Tensor:
        """What the predictor Z'y explains, with Z = Kh^-1 k(X, x) by CG.

        That leaves a valid covariance for any Z, above the exact one by the square of Z's error.
        Its gradient is in error by the first power, so it needs a closer solve.
        """
        enough = 1e-8 * self._noise_share(tiles) if cross.requires_grad else 1e-6
        right = cross.detach().flatten(end_dim=-2).T
        solution = self._solve(tiles, right, enough * self._usual_noise)
        combined = 2 * cross - self._multiply(tiles, solution).T.reshape(cross.shape)
        explained = dense.inner_products(solution.T.reshape(cross.shape), combined)
        return 0.5 * (explained + explained.mT)

    def path_weights(self, tiles: Tiles, prior: Tensor, generator: np.random.Generator) -> Tensor:
        noisy = prior + self.noise.sqrt()[:, None] * _normal(generator, prior)
        return self._solve(tiles, noisy, 1e-4 * self._noise_share(tiles))


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalPosterior(NeighbourPosterior):
    """The exact GP given only the rows near the new ones. `residual` is y, and `weights` are 0."""

    residual: Tensor

    def mean(self, tiles: Tiles, x: Tensor) -> Tensor:
        return self.marginal(tiles, x)[0]

    def marginal(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._local(tiles, x, self.residual)

    def near(self, tiles: Tiles, x: Tensor) -> ExactPosterior:
        """Given the neighbours of all the x together: fewer of each, if they are too many."""
        count = self.neighbours
        while (
            len(rows := self._nearest(tiles, x, count).clamp(min=0).unique().long()) > _MOST_JOINED
        ):
            if (count := count // 2) < _FEWEST_EACH:
                raise InputError(
                    f"This model predicts from neighbours, and {len(x):,} rows have too many for "
                    f"one joint distribution; ask for at most {_MOST_JOINED // _FEWEST_EACH} at a "
                    "time, use return_std, or fit with method 'svgp'."
                )
        factor = exact.factorise(tiles, self._points(tiles)[rows], self.noise[rows])
        weights = dense.cholesky_solve(factor, self.residual[rows, None])[:, 0]
        found = ExactPosterior(
            centre=self.centre, inputs=self.inputs[rows], weights=weights, noise=self.noise[rows]
        )
        found.cholesky(tiles, factor)
        return found

    def parts(self, tiles: Tiles, x: Tensor) -> Iterator[tuple[slice, ScalarPosterior]]:
        return ((slice(i, i + 1), self.near(tiles, group)) for i, group in enumerate(x))

    def covariance(self, tiles: Tiles, x: Tensor) -> Tensor:
        return self.near(tiles, x).covariance(tiles, x)


@dataclass(frozen=True, kw_only=True, eq=False)
class StateSpacePosterior(ScalarPosterior):
    """The exact GP, by a Kalman smoother over the `targets` (N,) with their `noise` (N,)."""

    noise: Tensor
    targets: Tensor

    @property
    def rows_at_once(self) -> int:
        return max(super().rows_at_once, len(self.inputs))  # each call passes over all the rows

    def _at(self, tiles: Tiles, x: Tensor, *, spread: bool) -> tuple[Tensor, Tensor]:
        known, added = len(self.inputs), (0, len(x))
        system = System(tiles.kernel, torch.cat([self.inputs, tiles.unscaled(x)]).numpy())
        if system.size > _MOST_STATES and len(x) > 1 and system.size > 2 * self._system(tiles).size:
            halves = [self._at(tiles, half, spread=spread) for half in x.chunk(2)]  # of new groups
            return torch.cat([each[0] for each in halves]), torch.cat([each[1] for each in halves])
        noise = np.pad(self.noise.numpy(), added, constant_values=PREDICTED)
        targets = np.pad(self.targets.numpy(), added)[:, None]
        found = Smoother(system, system.theta, noise, targets).run(spread=spread, only_new=True)
        return torch.from_numpy(found.solved[known:, 0]), torch.from_numpy(found.diagonal[known:])

    def marginal(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._at(tiles, x, spread=True)

    def mean(self, tiles: Tiles, x: Tensor) -> Tensor:
        return self._at(tiles, x, spread=False)[0]

    def variance(self, tiles: Tiles, x: Tensor) -> Tensor:
        return self.marginal(tiles, x)[1]

    def covariance(self, tiles: Tiles, x: Tensor) -> Tensor:
        """Were the new rows observed, their block of Kh^-1 would be that of this plus a noise."""
        system = System(tiles.kernel, torch.cat([self.inputs, tiles.unscaled(x)]).numpy())
        if len(x) * len(self.inputs) < _MOST_CROSSED or system.size > _MOST_STATES:
            return super().covariance(tiles, x)
        added, ones = float(self.targets.var() + self.noise.median()), np.eye(len(x))
        noise = np.pad(self.noise.numpy(), (0, len(x)), constant_values=added)
        found = np.linalg.inv(Smoother(system, system.theta, noise, ones).run(spread=False).solved)
        return torch.from_numpy((found + found.T) / 2 - added * ones)

    def _system(self, tiles: Tiles) -> System:
        return self._kept("_kept_system", lambda: System(tiles.kernel, self.inputs.numpy()))

    def _solve(self, tiles: Tiles, right: Tensor) -> Tensor:
        system = self._system(tiles)
        smoother = Smoother(system, system.theta, self.noise.numpy(), right.numpy())
        return torch.from_numpy(smoother.run(spread=False).solved)

    def explained(self, tiles: Tiles, cross: Tensor) -> Tensor:
        solved = self._solve(tiles, cross.detach().flatten(end_dim=-2).T).T.reshape(cross.shape)
        explained = dense.inner_products(solved, 2 * cross - cross.detach())
        return 0.5 * (explained + explained.mT)

    def path_weights(self, tiles: Tiles, prior: Tensor, generator: np.random.Generator) -> Tensor:
        return self._solve(tiles, prior + self.noise.sqrt()[:, None] * _normal(generator, prior))


@dataclass(frozen=True, kw_only=True, eq=False)
class IndependentPosteriors(Posterior):
    """Of functions that have one kernel and the same `inputs`."""

    parts: list[ScalarPosterior]

    @property
    def functions(self) -> list[ScalarPosterior]:
        return self.parts

    def marginals(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(each.marginals(tiles, x) for each in self.parts), strict=True)
        return torch.cat(means, dim=1), torch.cat(variances, dim=1)


def independent(parts: list[ScalarPosterior]) -> Posterior:
    first, *others = parts
    if not others:
        return first
    return IndependentPosteriors(centre=first.centre, inputs=first.inputs, parts=parts)


@dataclass(frozen=True, kw_only=True, eq=False)
class MeansOnly(Posterior):
    """The means k(x, inputs) @ `weights` (N, C), for a likelihood that uses no variance."""

    weights: Tensor

    def marginals(self, tiles: Tiles, x: Tensor) -> tuple[Tensor, Tensor]:
        means = tiles.cross_product(x, self._points(tiles), self.weights)
        return means, torch.full_like(means, torch.nan)


@dataclass(frozen=True, kw_only=True, eq=False)
class Component:
    """One setting of the hyperparameters in a mixture, with its posterior and its `evidence`."""

    weight: float
    gp: GP
    posterior: Posterior
    evidence: float
