"""The training objectives of the approximate methods, and the evidence that each reports."""

import math

from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.evidence import Evidence
from occamgp.gp.inducing import LowRank
from occamgp.gp.model import Model
from occamgp.gp.neighbours import NeighbourFactor
from occamgp.gp.solve import Solve
from occamgp.optimise import Evaluation


def sgpr_objective(model: Model, rows: Tensor, *, per_point: bool = True) -> Evaluation:
    """The collapsed bound of Titsias (2025), or with `per_point=False` that of Titsias (2009)."""
    terms, gradient, _ = LowRank(model, rows).collapsed(model.targets, per_point=per_point)
    return Evaluation(model.evidence(terms, 0.0), model.evidence_gradient(gradient))


def cglb_objective(low_rank: LowRank, solve: Solve) -> Evaluation:
    """The bound of Artemev et al. (2021), with the per-point determinant, at a fixed v."""
    model, v = low_rank.model, solve.weights
    terms, gradient, steered = low_rank.collapsed(solve.residual)
    through_v, curvature = model.derivatives(v + 2 * steered, v, low_rank.precondition)
    value = model.evidence(solve.below + terms, 0.0)
    return Evaluation(value, model.evidence_gradient(gradient - through_v), curvature)


def neighbours_objective(model: Model, factor: NeighbourFactor, solve: Solve) -> Evaluation:
    """What the neighbour bound becomes once CG has converged; no bound itself until then.

    The proven residual term r'Qh^-1 r falls far more slowly than the error that it covers, so it
    is left to the final solve.
    """
    through_v, curvature = model.derivatives(solve.weights, solve.weights, factor.precondition)
    value = model.evidence(solve.below + solve.shortfall, factor.logdet)
    return Evaluation(value, model.evidence_gradient(factor.logdet_gradient - through_v), curvature)


def bracket(
    model: Model,
    method: str,
    quadratic: tuple[float, float],
    logdet: tuple[float, float],
    solve: Solve | None,
) -> Evidence:
    """The evidence, from (below, above) bounds on each term and a solve's estimates of both."""
    lower = model.evidence(quadratic[1], logdet[1])
    upper = model.evidence(quadratic[0], logdet[0])
    rounding = 1e-6 * (abs(lower) + model.data.rows)
    if not lower <= upper + rounding:
        raise NumericalError("rounding has crossed the bounds")
    lower, upper = min(lower, upper), max(lower, upper)
    if solve is None or math.isnan(solve.logdet):
        return model.with_rounding(Evidence(lower=lower, upper=upper, method=method))
    estimate = model.evidence(solve.below + solve.shortfall, solve.logdet)
    stderr = 0.5 * (solve.logdet_stderr + solve.shortfall) + 1e-7 * (abs(estimate) + len(model))
    estimate = min(max(estimate, lower), upper)
    return model.with_rounding(
        Evidence(lower=lower, upper=upper, estimate=estimate, stderr=stderr, method=method)
    )
