"""Several targets with one covariance, as the contrasts of one-hot codes are."""

from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from occamgp.algebra import exact
from occamgp.algebra.finite import FiniteGP, with_rounding
from occamgp.algebra.nystrom import Nystrom
from occamgp.algebra.posterior import ExactPosterior, ScalarPosterior
from occamgp.evidence import Evidence
from occamgp.numerics import dense
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector


class SharedSolution(NamedTuple):
    """Attributes:
    weights: (M, R) of the inducing rows.
    misfit: (N,) each row's squared residual.
    left_out: (n, R) the first rows' means, each predicted from the other rows.
    quadratic: The sum of y'Kh^-1 y over the targets, or the bound on it that `evidence` has.
    posterior: That of the first target, whose covariance they all have.
    """

    evidence: Evidence
    weights: Tensor
    misfit: Tensor
    left_out: Tensor
    quadratic: float
    posterior: ScalarPosterior
    jitter: float = 0.0


def _evidence(model: FiniteGP, quadratic: float, logdet: float, outputs: int) -> float:
    return outputs * model.evidence(quadratic / outputs, logdet)


def _with_rounding(model: FiniteGP, evidence: Evidence, solved: Tensor) -> Evidence:
    """As `FiniteGP.with_rounding`, for Kh^-1 targets (N, R)."""
    sensitivity = solved.shape[1] / model.noise + 2 * solved.square().sum(dim=1)
    return with_rounding(evidence, model.tiles.rounding(model.points), sensitivity, len(model))


def _solve(model: FiniteGP, targets: Tensor) -> tuple[float, Tensor, Tensor]:
    """The exact evidence, Kh^-1 targets, and the lower triangle of Kh^-1."""
    factor = exact.factorise(model.tiles, model.points, model.noise)
    weights = dense.cholesky_solve(factor, targets)
    quadratic, logdet = float((weights * targets).sum()), dense.log_determinant(factor)
    value = _evidence(model, quadratic, logdet, targets.shape[1])
    return value, weights, dense.inverse_lower(factor)


def _information(model: FiniteGP, weights: Tensor, inverse: Tensor) -> Vector | None:
    """The average information, judged by a few of the targets."""
    whole, some = dense.mirrored(inverse.clone()), weights.T[:: 1 + weights.shape[1] // 4]
    found = [model.derivatives(v, v, partial(dense.matmul, whole))[1] for v in some.contiguous()]
    matrices = [each() for each in found if each is not None]
    return weights.shape[1] * np.mean(matrices, axis=0) if matrices else None


def objective(model: FiniteGP, targets: Tensor, *, curvature: bool = False) -> Evaluation:
    """The exact evidence of targets (N, R), and its gradient."""
    value, weights, inverse = _solve(model, targets)
    matrix = _information(model, weights, inverse) if curvature else None
    by_covariance = inverse.mul_(targets.shape[1]).addmm_(weights, weights.T, alpha=-1)
    gradient = -0.5 * exact.covariance_gradient(model, by_covariance)
    return Evaluation(value, gradient, None if matrix is None else matrix.copy)


def solve_exactly(model: FiniteGP, targets: Tensor) -> SharedSolution:
    value, weights, inverse = _solve(model, targets)
    errors = weights / inverse.diagonal()[:, None]
    evidence = Evidence(lower=value, upper=value, estimate=value, stderr=0.0, method="exact")
    first = weights[:, 0].contiguous()
    return SharedSolution(
        evidence=_with_rounding(model, evidence, weights),
        weights=weights,
        misfit=errors.square().sum(dim=1),
        left_out=targets - errors,
        quadratic=float((weights * targets).sum()),
        posterior=ExactPosterior(
            centre=model.data.centre, inputs=model.data.inputs, weights=first, noise=model.noise
        ),
    )


def solve_sparsely(model: FiniteGP, targets: Tensor, rows: Tensor, left_out: int) -> SharedSolution:
    """Through the inducing `rows`, none of which should be among the first `left_out`."""
    nystrom = Nystrom(model, rows, targets)
    weights, residuals, quadratic = nystrom.fitted()
    value = _evidence(model, quadratic, nystrom.logdet_above(), targets.shape[1])
    first, posterior = slice(left_out), nystrom.posterior(weights[:, 0].contiguous())
    spread = posterior.responsive(model.tiles, model.points[first])
    errors = residuals[first] / (1 - spread / model.noise[first]).clamp(min=1e-6)[:, None]
    evidence = Evidence(lower=value, method="sgpr")
    return SharedSolution(
        evidence=_with_rounding(model, evidence, residuals / model.noise[:, None]),
        weights=weights,
        misfit=residuals.square().sum(dim=1),
        left_out=targets[first] - errors,
        quadratic=quadratic,
        posterior=posterior,
        jitter=nystrom.jitter,
    )
