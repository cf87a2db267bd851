"""A Gaussian approximation to the hyperparameters' posterior, about their fitted values.

A parameter with no prior counts as flat between its limits, and enters as a Gaussian of the same
variance. That matters only where the data say next to nothing.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import exact, state_space, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.posterior import ScalarPosterior
from occamgp.inference import costs, sizes
from occamgp.inference.candidate import Candidate
from occamgp.inference.ties import Ties, penalised
from occamgp.model.dataset import Dataset
from occamgp.numerics import cg
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.policy import Policy
from occamgp.selection.solvers import solver_for

_STEP, _NEAR_LIMIT = 0.005, 0.01


def _hessian(
    candidate: Candidate,
    data: Dataset,
    directions: Vector,
    objective: Callable[[FiniteGP], Evaluation],
) -> Vector:
    """Minus the objective's, by central differences of its gradient."""

    def gradient(point: Vector) -> Vector:
        model = FiniteGP(candidate.gp_at(point), data)
        return directions @ penalised(objective(model), point, model).gradient

    point = candidate.point
    changes = [gradient(point - step) - gradient(point + step) for step in _STEP * directions]
    return np.array(changes) / (2 * _STEP)


def _information(
    candidate: Candidate,
    data: Dataset,
    directions: Vector,
    posterior: ScalarPosterior,
    policy: Policy,
) -> Vector:
    """The average information (Gilmour et al. 1995): the Hessian's mean with its expectation."""
    point, model = candidate.point, candidate.model(data)
    solver = solver_for(model, posterior, policy)
    v = solver.weights(1.0)

    def image(point: Vector) -> Tensor:
        return FiniteGP(candidate.gp_at(point), data).multiply(v[:, None])

    if (by_kernel := model.tiles.product_derivatives(model.points, v, v)[1]) is None:
        differences = [image(point + step) - image(point - step) for step in _STEP * directions]
        changes = torch.cat(differences, dim=1) / (2 * _STEP)
    else:
        changes = model.changes(v, by_kernel) @ v.new_tensor(directions.T)
    enough = 1e-4 * (changes * solver.precondition(changes)).sum(dim=0)
    solved = cg.solve(
        model.multiply,
        solver.precondition,
        changes,
        lambda state, some: state.energy > enough[some],
    )
    rest = Evaluation(
        0.0, 0 * point, lambda: model.with_repeats(np.zeros((len(point), len(point))))
    )
    curvature = penalised(rest, point, model).curvature
    assert curvature is not None
    through_targets: Vector = 0.5 * (changes.T @ solved).cpu().numpy()
    return through_targets + directions @ curvature() @ directions.T


def deviations(
    candidate: Candidate, data: Dataset, posterior: ScalarPosterior, policy: Policy
) -> Vector:
    """(P,) the standard deviation of each entry of the point: 0 if it is held, NaN at a limit."""
    point, (low, high) = candidate.point, candidate.bounds
    ties = candidate.ties or Ties(np.arange(len(point)), point)
    here, (lowest, highest) = ties.reduce(point), ties.reduce_bounds(low, high)
    free = np.minimum(here - lowest, highest - here) > _NEAR_LIMIT
    directions = np.array([ties.expand(unit) - ties.offset for unit in np.eye(len(here))[free]])
    variances = np.zeros(len(point))
    if free.any():
        model = candidate.model(data)
        if 6 * len(directions) * costs.cholesky(model) <= policy.hessian_work:
            precision = _hessian(candidate, data, directions, exact.objective)
        elif model.system is not None:
            found = penalised(state_space.objective(model, model.system), point, model)
            assert found.curvature is not None
            precision = directions @ found.curvature() @ directions.T
        elif len(data) > policy.long_table:  # Vecchia's likelihood stands in
            objective = vecchia.coarse_to_fine(
                model, policy.local_neighbours, policy.local_sample, sizes.strata(model, policy)
            )
            precision = _hessian(candidate, data, directions, objective)
        else:
            precision = _information(candidate, data, directions, posterior, policy)
        # A fit that stopped short, or on a plateau, can leave directions that curve the wrong way.
        values, vectors = np.linalg.eigh(0.5 * (precision + precision.T))
        precision = (vectors * values.clip(min=0)) @ vectors.T
        flat = np.maximum(12 / (highest - lowest)[free] ** 2, 1e-12)
        if (prior := candidate.free_prior) is not None:
            precision += prior.precision()[np.ix_(free, free)]
            flat *= np.isinf(prior.spread[free])
        precision += np.diag(flat)
        variances = np.sum(directions * np.linalg.solve(precision, directions), axis=0)
    return np.where((variances > 0) | (low == high), np.sqrt(variances.clip(min=0)), np.nan)
