"""The training objectives of the approximate methods, and the evidence that each reports."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom
from occamgp.algebra.solve import Solve
from occamgp.errors import NumericalError
from occamgp.evidence import Evidence
from occamgp.numerics.cg import Operator
from occamgp.numerics.optimise import Evaluation
from occamgp.tiles.compiled import CompiledTiles


def sgpr_objective(model: FiniteGP, rows: Tensor, *, per_point: bool = True) -> Evaluation:
    """The collapsed bound of Titsias (2025), or with `per_point=False` that of Titsias (2009)."""
    terms, gradient, _ = Nystrom(model, rows).collapsed(model.targets, per_point=per_point)
    return Evaluation(model.evidence(terms, 0.0), model.evidence_gradient(gradient))


def svgp_objective(model: FiniteGP, rows: Tensor) -> Evaluation:
    """The SVGP bound at its best q(u), which is that of Titsias (2009); with a curvature.

    Unlike the per-point bound, it scales with a row's weight, and so can be taken on a batch.
    """
    nystrom = Nystrom(model, rows)
    terms, gradient, solved = nystrom.collapsed(model.targets, per_point=False)
    curvature = (
        partial(nystrom.curvature, solved) if isinstance(model.tiles, CompiledTiles) else None
    )
    return Evaluation(model.evidence(terms, 0.0), model.evidence_gradient(gradient), curvature)


def cglb_objective(nystrom: Nystrom, solve: Solve) -> Evaluation:
    """The bound of Artemev et al. (2021), with the per-point determinant, at a fixed v."""
    model, v = nystrom.model, solve.weights
    terms, gradient, steered = nystrom.collapsed(solve.residual)
    through_v, curvature = model.derivatives(v + 2 * steered, v, nystrom.precondition)
    value = model.evidence(solve.below + terms, 0.0)
    return Evaluation(value, model.evidence_gradient(gradient - through_v), curvature)


def vecchia_objective(
    model: FiniteGP, logdet: Evaluation, solve: Solve, invert: Operator
) -> Evaluation:
    """What the neighbour bound becomes once CG has converged; no bound itself until then.

    The proven residual term r'Qh^-1 r falls far more slowly than the error that it covers, so it
    is left to the final solve. `invert` stands in for Kh^-1 in the curvature.
    """
    through_v, curvature = model.derivatives(solve.weights, solve.weights, invert)
    value = model.evidence(solve.below + solve.shortfall, logdet.value)
    return Evaluation(value, model.evidence_gradient(logdet.gradient - through_v), curvature)


def bracket(
    method: str,
    nystrom: Nystrom,
    solve: Solve,
    logdet: tuple[float, float],
    *,
    collapsed: bool = False,
) -> Evidence:
    """The evidence, from a solve and (below, above) bounds on logdet Kh.

    With `collapsed` the lower bound is SGPR's, and the solve serves only the rest.
    """
    model = nystrom.model
    above, weights, residual = solve.above, solve.weights, solve.residual
    if collapsed:
        above, weights, residual = nystrom.quadratic(model.targets), 0 * weights, model.targets
    lower = model.evidence(above, logdet[1])
    upper = model.evidence(max(solve.below, nystrom.quadratic_below()), logdet[0])
    found = model.with_rounding(
        Evidence(lower=lower, upper=upper, method=method),
        weights + nystrom.precondition(residual[:, None])[:, 0],
    )
    if not found.lower <= found.upper + 1e-6 * (abs(lower) + model.data.rows):
        raise NumericalError("rounding has crossed the bounds")
    found = replace(found, lower=min(found.lower, found.upper), upper=max(found.lower, found.upper))
    if math.isnan(solve.logdet):
        return found
    estimate = model.evidence(solve.below + solve.shortfall, solve.logdet)
    # The preconditioner's guess at what CG has left is good only once little is left.
    unsolved = solve.shortfall if solve.converged else solve.above - solve.below
    rounding = 1e-7 * (abs(estimate) + len(model)) + abs(lower - found.lower)
    stderr = 0.5 * (solve.logdet_stderr + unsolved) + rounding
    return replace(found, estimate=min(max(estimate, found.lower), found.upper), stderr=stderr)
