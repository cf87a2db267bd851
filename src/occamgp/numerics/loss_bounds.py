"""Limits on -logdet A that hold with a stated probability, for an A whose diagonal is all ones.

That loss is tr F, for F = A - I - log A, which is positive semi-definite. Gauss and Gauss-Radau
quadrature bound z'Fz and z'F^2 z for each normal probe z, and the tails of such forms bound the
traces (Laurent and Massart 2000). docs/bounds.md has the proof.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import lambertw, spence

from occamgp.numerics.lanczos import quadrature
from occamgp.parameters import Vector

# The least value of f at Radau's fixed node, which then lies within rounding of zero.
_LEAST_DEPTH = 50.0
_TURNS = 100


class Loss(NamedTuple):
    low: float
    high: float
    estimate: float
    stderr: float


def _f(x: Vector) -> Vector:
    return x - 1 - np.log(x)


def _monotone_part(x: Vector) -> Vector:
    """The completely monotone part of log^2 x, which is -2 Li2(-1 / x)."""
    return np.asarray(-2 * spence(1 + 1 / x))


def _of_probe(coefficients: Sequence[tuple[float, float]]) -> Vector:
    """Gauss's z'Fz; the limits above it and z'F^2 z, but for the fixed node; and its weight."""
    nodes, weights = quadrature(coefficients)
    # A last step of infinite length makes the tridiagonal matrix singular, as Radau's is.
    free, shares = quadrature([*coefficients, (math.inf, 0.0)])
    at_zero, free, shares = shares[0], free[1:], shares[1:]
    square = weights @ (_f(nodes) ** 2 - _monotone_part(nodes)) + shares @ _monotone_part(free)
    return np.array([weights @ _f(nodes), shares @ _f(free), square, at_zero])


def bound_loss(
    coefficients: Sequence[Sequence[tuple[float, float]]],
    squared_norms: Sequence[float],
    most: float,
    risk: float,
) -> Loss:
    """From at least two steps of CG for each probe, given that the loss is at `most` so much.

    Both limits hold together, except with probability `risk`.
    """
    count = len(coefficients)
    each = np.array([_of_probe(own) for own in coefficients]) * np.array(squared_norms)[:, None]
    below, above, square, at_zero = each.mean(axis=0).tolist()
    tail = math.log(3 / risk) / count  # three events share the risk
    least_share = -lambertw(-math.exp(-1 - 2 * tail)).real  # c with log c + 1 - c = -2 tail
    # No eigenvalue of F exceeds its Frobenius norm, so each limit on that gives a better one.
    norm = most
    for _ in range(_TURNS):
        unseen = at_zero * ((max(norm, _LEAST_DEPTH) + 1) ** 2 + math.pi**2 / 3)
        norm = min(norm, math.sqrt(max(square + unseen, 0.0) / least_share))
    above += at_zero * max(norm, _LEAST_DEPTH)
    spread = 2 * norm * math.sqrt(tail)
    return Loss(
        low=max(0.0, below - spread - 2 * norm * tail),
        high=min(most, above + spread),
        estimate=below,
        stderr=math.hypot(math.sqrt(2 * max(square, 0.0) / count), above - below),
    )
