"""Draws from a kernel's prior as sums of random waves (Rahimi and Recht 2007).

Features are J independent random functions with mean zero and the kernel as their covariance, so
those of a sum or a product are the sums or products of its parts'.

Between close rows, a posterior's variance comes from frequencies so rare that plain draws would
miss them all. So half the draws go to the spectrum's far tail, and weights undo the excess.
"""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from scipy.special import betaincinv, chdtri, gammainccinv
from torch import Tensor

from occamgp.errors import InputError
from occamgp.kernels.base import Columns, Combination, Kernel, Product, Sum
from occamgp.kernels.loadings import Loadings
from occamgp.kernels.patterns import Intercepts, Linear, Periodic
from occamgp.kernels.ranked import CATEGORY_STEP, Effects, Trees
from occamgp.kernels.stationary import (
    Matern12,
    Matern32,
    Matern52,
    RationalQuadratic,
    SquaredExponential,
    Stationary,
)
from occamgp.kernels.temporal import DampedSlope, RandomWalk, Season
from occamgp.parameters import Vector

Features = Callable[[Tensor], Tensor]  # from (n, D) to (n, COUNT)

COUNT = 4096
_RAREST = 1e-13  # share of the spectrum
_SMOOTHNESS: dict[type, float] = {Matern12: 0.5, Matern32: 1.5, Matern52: 2.5}


def _tail_shares(generator: np.random.Generator) -> tuple[Vector, Vector]:
    """Draws from (0, 1), half of them even in the logarithm, and weights that make them uniform."""
    even = (np.arange(COUNT // 2) + generator.random((2, COUNT // 2))) / (COUNT // 2)
    shares = generator.permutation(np.append(1 - even[0], _RAREST ** even[1]))
    return shares, 2 / (1 - (shares > _RAREST) / (shares * math.log(_RAREST)))


def _directions(generator: np.random.Generator, dims: int) -> Vector:
    found = generator.standard_normal((dims, COUNT))
    return np.asarray(found / np.sqrt(np.sum(found**2, axis=0)))


def _gaussian(generator: np.random.Generator, dims: int) -> tuple[Vector, Vector]:
    """A squared exponential's frequencies (dims, COUNT), and their weights."""
    shares, weights = _tail_shares(generator)
    return _directions(generator, dims) * np.sqrt(chdtri(dims, shares)), weights


def _spectrum(
    kernel: Stationary, dims: int, generator: np.random.Generator
) -> tuple[Vector, Vector, Vector]:
    """Frequencies (dims, COUNT), their weights, and the scale of each.

    These kernels are all mixtures of squared exponentials, and the scale says which was drawn.
    """
    if smoothness := _SMOOTHNESS.get(type(kernel)):  # Student's t, whose radius has a beta tail
        shares, weights = _tail_shares(generator)
        inner = betaincinv(smoothness, dims / 2, shares)
        frequencies = _directions(generator, dims) * np.sqrt(2 * smoothness * (1 / inner - 1))
        mixing = inner * generator.gamma(smoothness + dims / 2, size=COUNT)
        return frequencies, weights, np.sqrt(smoothness / mixing)
    (frequencies, weights), scale = _gaussian(generator, dims), np.ones(COUNT)
    if isinstance(kernel, RationalQuadratic):
        shares, more = _tail_shares(generator)
        scale, weights = np.sqrt(gammainccinv(kernel.alpha, shares) / kernel.alpha), weights * more
    return frequencies * scale, weights, scale


def _cosines(generator: np.random.Generator, variances: Vector, angles: Features) -> Features:
    phases, heights = generator.uniform(0, 2 * math.pi, COUNT), np.sqrt(2 * variances)
    return lambda x: torch.cos(angles(x) + x.new_tensor(phases)) * x.new_tensor(heights)


def _by_code(
    x: Tensor, column: int, seed: int, draw: Callable[[np.random.Generator], Vector]
) -> tuple[Vector, Tensor]:
    """A lasting draw for each category in a column, seen before or not; and which each row has."""
    codes, which = x[:, column].detach().unique(return_inverse=True)
    seeds = ([seed, column, int(code) % 2**63] for code in codes.tolist())
    return np.array([draw(np.random.default_rng(each)) for each in seeds]), which


def _stationary(kernel: Stationary, centre: Tensor, generator: np.random.Generator) -> Features:
    geometry, origin = kernel.geometry, kernel.coordinates(centre).detach()
    inverse = kernel.inverse_lengthscales(len(centre)).detach().cpu().numpy()
    numeric = [column for column in range(len(origin)) if column not in geometry.categorical]
    frequencies, weights, scale = _spectrum(kernel, max(1, len(numeric)), generator)
    speeds = centre.new_tensor(frequencies[: len(numeric)] * inverse[numeric, None])
    seed = int(generator.integers(2**62))

    def angles(x: Tensor) -> Tensor:
        found = (kernel.coordinates(x) - origin)[:, numeric] @ speeds
        for column in geometry.categorical:
            # Each category is a corner of a simplex with its own frequency.
            corners, which = _by_code(x, column, seed, lambda own: own.standard_normal(COUNT))
            found = found + x.new_tensor(corners * scale * inverse[column] / math.sqrt(2))[which]
        return found

    return _cosines(generator, kernel.variance * weights, angles)


def _periodic(kernel: Periodic, centre: Tensor, generator: np.random.Generator) -> Features:
    """A squared exponential of points on circles."""
    frequencies, weights = _gaussian(generator, 2 * len(centre))
    turn, radius = map(centre.new_tensor, (2 * math.pi / kernel.period, 1 / kernel.lengthscale))

    def angles(x: Tensor) -> Tensor:
        around = (x - centre) * turn
        circles = torch.cat([radius * around.cos(), radius * around.sin()], dim=1)
        return circles @ x.new_tensor(frequencies)

    return _cosines(generator, kernel.variance * weights, angles)


def _ranked(kernel: Trees | Effects, centre: Tensor, generator: np.random.Generator) -> Features:
    """Trees have a Cauchy spectrum in each rank, and an effect that of a triangular wave.

    Two categories have independent phases with the chance that makes their covariance right.
    """
    dims, seed = len(centre), int(generator.integers(2**62))
    if isinstance(kernel, Trees):
        weights = np.ones((dims, 1)) / kernel.lengthscale.reshape(-1, 1)
        speeds, variance = weights * generator.standard_cauchy((dims, COUNT)), kernel.variance
        unrelated = generator.random((dims, COUNT)) > np.exp(-CATEGORY_STEP * weights)
    else:
        shares = np.ones(dims) * kernel.variance
        variance, odd = float(shares.sum()), np.arange(1.0, 2**16, 2)
        own = np.arange(dims)[:, None] == generator.choice(dims, COUNT, p=shares / variance)
        speeds = own * generator.choice(odd, COUNT, p=odd**-2 / np.sum(odd**-2)) * math.pi / 2
        unrelated = own & (generator.random(COUNT) < CATEGORY_STEP)
    is_category = kernel.is_category.cpu().numpy() > 0
    speeds[is_category] = 0.0

    def angles(x: Tensor) -> Tensor:
        found = kernel.ranks(x) @ x.new_tensor(speeds)
        for column in np.flatnonzero(is_category).tolist():
            phases, which = _by_code(
                x, column, seed, lambda own: own.uniform(0, 2 * math.pi, COUNT)
            )
            found = found + x.new_tensor(phases * unrelated[column])[which]
        return found

    return _cosines(generator, np.full(COUNT, variance), angles)


def _accumulated(
    kernel: RandomWalk | DampedSlope, centre: Tensor, generator: np.random.Generator
) -> Features:
    """Waves that start from zero, at frequencies that are even in the logarithm."""
    width, places = math.log(1e13), (np.arange(COUNT) + generator.random(COUNT)) / COUNT
    speeds = 1e-4 * np.exp(width * generator.permutation(places))
    speeds /= float(kernel.elapsed(centre)) or 1.0
    variances = kernel.variance * width / (math.pi * speeds)
    if isinstance(kernel, DampedSlope):
        variances *= 2 * kernel.lengthscale / (1 + (speeds * kernel.lengthscale) ** 2)
    waves = _cosines(generator, variances, lambda elapsed: elapsed * elapsed.new_tensor(speeds))
    return lambda x: waves(kernel.elapsed(x)[:, None]) - waves(x.new_zeros(1, 1))


def _season(kernel: Season, centre: Tensor, generator: np.random.Generator) -> Features:
    orders = generator.choice(kernel.orders, COUNT, p=kernel.weights(np.array([kernel.smoothness])))
    drifts, weights, _ = _spectrum(Matern12(), 1, generator)
    turns, speeds = map(
        centre.new_tensor, (2 * math.pi * orders / kernel.period, drifts / kernel.lengthscale)
    )
    waves = _cosines(
        generator,
        kernel.variance * weights,
        lambda x: kernel.shown(x)[0] * turns + (x - centre) * speeds,
    )
    return lambda x: waves(x) * kernel.shown(x)[1]


def _intercepts(kernel: Intercepts, generator: np.random.Generator) -> Features:
    seed, deviation = int(generator.integers(2**62)), math.sqrt(kernel.variance)

    def of(x: Tensor) -> Tensor:
        groups, which = x.detach().unique(dim=0, return_inverse=True)
        seeds = ([seed, *own] for own in (groups.cpu().numpy() + 0.0).view(np.uint64).tolist())
        draws = [np.random.default_rng(each).normal(0, deviation, COUNT) for each in seeds]
        return x.new_tensor(np.array(draws))[which]

    return of


def features(kernel: Kernel, centre: Tensor, generator: np.random.Generator) -> Features:
    """`centre` (D,) is a point amid the inputs. The exact types only: a subclass may differ."""
    if type(kernel) is Columns:
        inner = features(kernel.kernel, kernel.select(centre), generator)
        return lambda x: inner(kernel.select(x))
    if isinstance(kernel, Combination) and type(kernel) in (Sum, Product):
        parts = [features(part, centre, generator) for part in kernel.children_in_order()]
        join = type(kernel).join
        return lambda x: reduce(join, (part(x) for part in parts))
    if type(kernel) is Loadings:
        return lambda x: kernel.weights(x).expand(-1, COUNT)
    if type(kernel) is Linear:
        slopes = centre.new_tensor(generator.standard_normal((len(kernel.features(centre)), COUNT)))
        return lambda x: kernel.features(x) @ slopes
    if type(kernel) is Trees or type(kernel) is Effects:
        return _ranked(kernel, centre, generator)
    if type(kernel) is RandomWalk or type(kernel) is DampedSlope:
        return _accumulated(kernel, centre, generator)
    if type(kernel) is Season:
        return _season(kernel, centre, generator)
    if type(kernel) is Intercepts:
        return _intercepts(kernel, generator)
    if type(kernel) is Periodic:
        return _periodic(kernel, centre, generator)
    if isinstance(kernel, Stationary) and type(kernel) in (
        *_SMOOTHNESS,
        SquaredExponential,
        RationalQuadratic,
    ):
        return _stationary(kernel, centre, generator)
    raise InputError(
        f"The spectrum of your own kernel {type(kernel).__name__} is unknown, so it gives no "
        "samples as functions; use sample_y for draws at given rows."
    )
