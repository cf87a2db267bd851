"""Classes by regression: one GP for each contrast of their one-hot codes, all with one covariance.

The codes of C classes lie in a plane of C - 1 dimensions, and the evidence is their density there.
Probabilities come from a map of the posterior means, fitted to predictions of left-out rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.linalg import helmert
from torch import Tensor

from occamgp.evidence import Evidence
from occamgp.gp import exact
from occamgp.gp.calibration import Calibration
from occamgp.gp.inducing import LowRank
from occamgp.gp.model import Model, with_rounding
from occamgp.gp.posterior import ExactPosterior, Posterior
from occamgp.linalg import dense
from occamgp.optimise import Evaluation


class Codes:
    """Between labels, the targets of C - 1 GPs, and the means of C codes."""

    def __init__(self, labels: Tensor) -> None:
        self.shares = torch.bincount(labels.long()).to(labels) / len(labels)
        self.contrasts = labels.new_tensor(helmert(len(self.shares)))

    def targets(self, labels: Tensor) -> Tensor:
        """(N, C - 1)."""
        return self.contrasts.T[labels.long()] - self.contrasts @ self.shares

    def means(self, targets: Tensor) -> Tensor:
        """(N, C)."""
        return targets @ self.contrasts + self.shares


class Solution(NamedTuple):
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
    posterior: Posterior
    jitter: float = 0.0


def _evidence(model: Model, quadratic: float, logdet: float, outputs: int) -> float:
    return outputs * model.evidence(quadratic / outputs, logdet)


def _with_rounding(model: Model, evidence: Evidence, solved: Tensor) -> Evidence:
    """As `Model.with_rounding`, for Kh^-1 targets (N, R)."""
    sensitivity = solved.shape[1] / model.noise + 2 * solved.square().sum(dim=1)
    return with_rounding(evidence, model.tiles.rounding(model.points), sensitivity, len(model))


def _solve(model: Model, targets: Tensor) -> tuple[float, Tensor, Tensor]:
    """The exact evidence, Kh^-1 targets, and the lower triangle of Kh^-1."""
    factor = exact.factorise(model.tiles, model.points, model.noise)
    weights = dense.cholesky_solve(factor, targets)
    quadratic, logdet = float((weights * targets).sum()), dense.log_determinant(factor)
    value = _evidence(model, quadratic, logdet, targets.shape[1])
    return value, weights, dense.inverse_lower(factor, threaded=True)


def objective(model: Model, targets: Tensor) -> Evaluation:
    """The exact evidence of targets (N, R), and its gradient."""
    value, weights, inverse = _solve(model, targets)
    by_covariance = inverse.mul_(targets.shape[1]).addmm_(weights, weights.T, alpha=-1)
    return Evaluation(value, -0.5 * exact.covariance_gradient(model, by_covariance))


def solve_exactly(model: Model, targets: Tensor) -> Solution:
    value, weights, inverse = _solve(model, targets)
    errors = weights / inverse.diagonal()[:, None]
    evidence = Evidence(lower=value, upper=value, estimate=value, stderr=0.0, method="exact")
    first = weights[:, 0].contiguous()
    return Solution(
        evidence=_with_rounding(model, evidence, weights),
        weights=weights,
        misfit=errors.square().sum(dim=1),
        left_out=targets - errors,
        quadratic=float((weights * targets).sum()),
        posterior=ExactPosterior(
            centre=model.data.centre, inputs=model.data.inputs, weights=first, noise=model.noise
        ),
    )


def solve_sparsely(model: Model, targets: Tensor, rows: Tensor, left_out: int) -> Solution:
    """Through the inducing `rows`, none of which should be among the first `left_out`."""
    low_rank = LowRank(model, rows, targets)
    weights, residuals, quadratic = low_rank.fitted()
    value = _evidence(model, quadratic, low_rank.logdet_above(), targets.shape[1])
    first, posterior = slice(left_out), low_rank.posterior(weights[:, 0].contiguous())
    spread = posterior.responsive(model.tiles, model.points[first])
    errors = residuals[first] / (1 - spread / model.noise[first]).clamp(min=1e-6)[:, None]
    evidence = Evidence(lower=value, method="sgpr")
    return Solution(
        evidence=_with_rounding(model, evidence, residuals / model.noise[:, None]),
        weights=weights,
        misfit=residuals.square().sum(dim=1),
        left_out=targets[first] - errors,
        quadratic=quadratic,
        posterior=posterior,
        jitter=low_rank.jitter,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Coded:
    """The means of the C codes are k(x, inputs) @ weights, plus the classes' shares."""

    centre: Tensor
    inputs: Tensor
    weights: Tensor
    noise_variance: float
    calibration: Calibration

    def check_shapes(self, classes: int) -> None:
        """The compiled loops check no bounds, so tensors from a file must be checked here."""
        count, columns = len(self.inputs), len(self.centre)
        shapes = (columns,), (count, columns), (count, classes)
        for part, shape in zip((self.centre, self.inputs, self.weights), shapes, strict=True):
            if part.shape != shape or part.dtype != torch.float64:
                raise TypeError(f"expected a float64 tensor of shape {shape}")
