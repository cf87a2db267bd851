"""A log-determinant estimate from the coefficients of conjugate gradients.

Stochastic Lanczos quadrature: Ubaru, Chen and Saad (2017); from CG, Gardner et al. (2018).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal

from occamgp.parameters import Vector


class LogDeterminant(NamedTuple):
    """`truncation` times a probe's remaining CG energy is about the quadrature's own error."""

    value: float
    stderr: float
    truncation: float


def quadrature(coefficients: Sequence[tuple[float, float]]) -> tuple[Vector, Vector]:
    """Nodes and weights (summing to 1) for one probe's spectral measure."""
    length, momentum = np.array(coefficients).T
    diagonal = 1 / length
    diagonal[1:] += momentum[:-1] / length[:-1]
    off_diagonal = np.sqrt(momentum[:-1]) / length[:-1]
    # Lost orthogonality clusters the nodes, which the default driver can fail to separate.
    nodes, vectors = eigh_tridiagonal(diagonal, off_diagonal, lapack_driver="stev")
    return np.maximum(nodes, 1e-300), vectors[0] ** 2


def estimate_log_determinant(
    coefficients: Sequence[Sequence[tuple[float, float]]],
    squared_norms: Sequence[float],
    *,
    unit_diagonal: bool,
) -> LogDeterminant:
    """logdet A and its standard error, for the preconditioned matrix A and J probes z.

    The variance of z'f(A)z is at most 2 tr f(A)^2, which the same quadrature gives far more
    precisely than the scatter of a few probes would. If A has a unit diagonal then A - I has
    trace zero, and the multiple of it that best matches log A is subtracted from every probe.
    """
    if not coefficients or not all(coefficients):
        return LogDeterminant(math.nan, math.nan, 1.0)
    rules = [quadrature(probe) for probe in coefficients]
    nodes = np.concatenate([rule[0] for rule in rules])
    weights = np.concatenate([w * norm for (_, w), norm in zip(rules, squared_norms, strict=True)])
    weights /= len(rules)
    values, offsets = np.log(nodes), nodes - 1
    if unit_diagonal and weights @ offsets**2 > 0:
        values -= offsets * (weights @ (values * offsets)) / (weights @ offsets**2)
    # The error is an integral over shifted systems, whose residuals fade with the shift t as
    # the product of node / (node + t). The smallest node stands in for the smallest eigenvalue.
    truncation = max(1 / float(rule[0].min() * np.sum(1 / rule[0])) for rule in rules)
    stderr = math.sqrt(2 * (weights @ values**2) / len(rules))
    return LogDeterminant(float(weights @ values), stderr, truncation)
