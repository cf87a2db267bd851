"""Bounds on y'Kh^-1 y by conjugate gradients, and an estimate of logdet Kh from the same passes.

For any v, with r = y - Kh v and any matrix A that lies below Kh (Artemev et al. 2021):

    v'(y + r)  <=  y'Kh^-1 y  <=  v'(y + r) + r'A^-1 r
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom
from occamgp.errors import NumericalError
from occamgp.numerics.cg import ConjugateGradients, Operator
from occamgp.numerics.lanczos import LogDeterminant, estimate_log_determinant
from occamgp.runtime import ranks

# Asked before each kernel product, with its number of columns. False ends the solve there.
Permit = Callable[[int], bool]

PROBES = 7  # with y, one 512-bit register


class Preconditioner(Protocol):
    """An approximation P to Kh."""

    logdet: float
    unit_diagonal: bool

    def precondition(self, right: Tensor) -> Tensor:
        """P^-1 right."""

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        """Random columns with mean zero and covariance P."""


@dataclass
class Rescaled:
    """A `base` that was made for other hyperparameters, as a multiple that suits the present."""

    base: Preconditioner
    scale: float
    logdet: float = math.nan
    unit_diagonal: bool = False

    def precondition(self, right: Tensor) -> Tensor:
        return self.base.precondition(right) / self.scale

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        return self.base.probes(generator, count) * math.sqrt(self.scale)


@dataclass(frozen=True)
class Solve:
    """An approximate v = Kh^-1 y.

    Attributes:
        weights, residual: (N,) v and y - Kh v.
        below, above: Bounds on y'Kh^-1 y; `above` is infinite unless the solve was certified.
        shortfall: An estimate of how far `below` is from the truth.
        logdet, logdet_stderr: An estimate of logdet Kh, or NaN.
        converged: Whether it came to about its allowance.
    """

    weights: Tensor
    residual: Tensor
    below: float
    shortfall: float
    steps: int
    above: float = math.inf
    logdet: float = math.nan
    logdet_stderr: float = math.nan
    converged: bool = False


def _warm_start(model: FiniteGP, start: Tensor | None, permit: Permit) -> tuple[Tensor, Tensor]:
    """The best multiple of `start`, which is never worse than zero, and its residual."""
    y = model.targets
    if start is not None and permit(1):
        image = model.multiply(start[:, None])[:, 0]
        size = float(start @ image)
        if 0 < size < math.inf:
            multiple = float(start @ y) / size
            return multiple * start, y - multiple * image
    return torch.zeros_like(y), y


def quick_solve(
    model: FiniteGP,
    preconditioner: Preconditioner,
    start: Tensor | None,
    nats: float,
    permit: Permit,
    share: float = 0.0,
) -> Solve:
    """Solve until the preconditioner suggests that at most `nats` of evidence are unsettled.

    It also ends at this `share` of what the start left unsettled, or of the rows if they are fewer.
    """
    start, residual = _warm_start(model, start, permit)
    cg = ConjugateGradients(model.multiply, preconditioner.precondition, residual[:, None])
    enough = max(2 * nats, share * min(float(cg.energy[0]), len(model)))
    while cg.healthy[0] and cg.energy[0] > enough and permit(1):
        cg.step(cg.healthy)
    weights, residual = start + cg.solution[:, 0], cg.residual[:, 0]
    below = float(weights @ (model.targets + residual))
    left, steps = float(cg.energy[0]), len(cg.coefficients[0])
    return Solve(weights, residual, below, left, steps, converged=left <= enough)


def certified_solve(
    model: FiniteGP,
    preconditioner: Preconditioner,
    nystrom: Nystrom,
    start: Tensor | None,
    allowance: Callable[[int], float],
    permit: Permit,
    seed: int | None,
    watch: Callable[[float, float], None] | None = None,
    multiply: Operator | None = None,
) -> Solve:
    """Solve until it is proven that further steps could add at most allowance(steps) nats.

    The proof uses `nystrom`, which lies below Kh as the `preconditioner` may
    not. With a `seed`, random probes share the products and give an estimate of logdet Kh.
    `watch` is told each step's bounds on y'Kh^-1 y. The steps may `multiply` in some other way
    than the model's, which the proof does not rest on.
    """
    y = model.targets
    start, residual = _warm_start(model, start, permit)
    right = residual[:, None]
    if seed is not None:
        right = torch.cat(
            [right, preconditioner.probes(np.random.default_rng([seed, 1]), PROBES)], dim=1
        )
    cg = ConjugateGradients(multiply or model.multiply, preconditioner.precondition, right)
    squared_norms = cg.energy[1:].tolist()

    def logdet_excess() -> LogDeterminant:
        probed = cg.coefficients[1:]
        return estimate_log_determinant(
            probed, squared_norms, unit_diagonal=preconditioner.unit_diagonal
        )

    best, lowest, steps, enough = start, math.inf, 0, 0.0
    while True:
        nats = allowance(steps)
        weights, residual = start + cg.solution[:, 0], cg.residual[:, 0]
        slack = nystrom.quadratic(residual)
        above = float(weights @ (y + residual)) + slack
        if watch is not None:
            watch(above - slack, above)
        if above < lowest or slack <= 2 * nats:  # the bound does not improve at every step
            best, lowest = weights, above
        # From two steps on, the quadrature knows the variance.
        if steps in (2, 4, 8, 16, 24, 32, 64, 128):
            excess = logdet_excess()  # solve the probes until their scatter is the larger error
            enough = max(enough, 0.01 * allowance(0), 0.5 * excess.stderr / excess.truncation)
        wanted = cg.energy > enough
        wanted[0] = slack > 2 * nats
        wanted &= cg.healthy
        if not wanted.any() or not permit(int(wanted.sum())):
            break
        cg.step(wanted)
        steps += 1

    # The recurrence drifts, and the proof needs the true residual.
    best = ranks.agreed(best)
    residual = y - model.multiply(best[:, None])[:, 0] if best.any() else y
    below = float(best @ (y + residual))
    slack = nystrom.quadratic(residual)
    if not math.isfinite(below + slack):
        raise NumericalError("conjugate gradients diverged")
    shortfall = min(
        slack, abs(float(residual @ preconditioner.precondition(residual[:, None])[:, 0]))
    )
    # These bound the form of a matrix that may differ from Kh, and so lie a little below Qh.
    distortion = model.distortion
    above = (1 + distortion) * (below + slack / (1 - distortion))
    excess = logdet_excess()
    stderr = math.hypot(excess.stderr, excess.truncation * float(cg.energy[1:].abs().mean()))
    return Solve(
        best,
        residual,
        below - distortion * abs(below),
        shortfall + distortion * abs(below),
        steps,
        above,
        preconditioner.logdet + excess.value,
        stderr,
        converged=slack <= 4 * nats + 0.1,
    )
