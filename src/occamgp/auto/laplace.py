"""A Gaussian approximation to the hyperparameters' posterior, about their fitted values.

The prior is flat between each parameter's limits, and enters as a Gaussian of the same variance.
It matters only where the data say next to nothing.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from occamgp.auto import costs
from occamgp.auto.candidate import Candidate
from occamgp.auto.inference import is_large
from occamgp.auto.restraints import Ties, penalised
from occamgp.auto.solvers import solver_for
from occamgp.gp import exact, neighbours
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.gp.posterior import Posterior
from occamgp.linalg import cg
from occamgp.optimise import Evaluation
from occamgp.parameters import Vector

_STEP, _NEAR_LIMIT = 0.005, 0.01
_MOST_WORK = 3e11  # for the Hessian itself
_SAMPLE, _NEIGHBOURS = 16_000, 63  # of Vecchia's likelihood, which stands in on large tables


def _hessian(
    candidate: Candidate, data: Data, directions: Vector, objective: Callable[[Model], Evaluation]
) -> Vector:
    """Minus the objective's, by central differences of its gradient."""

    def gradient(point: Vector) -> Vector:
        model = candidate.model(data, point)
        return directions @ penalised(objective(model), point, model).gradient

    point = candidate.point
    changes = [gradient(point - step) - gradient(point + step) for step in _STEP * directions]
    return np.array(changes) / (2 * _STEP)


def _information(
    candidate: Candidate, data: Data, directions: Vector, posterior: Posterior
) -> Vector:
    """The average information (Gilmour et al. 1995): the Hessian's mean with its expectation."""
    point, model = candidate.point, candidate.model(data)
    solver = solver_for(model, posterior)
    v = solver.weights(1.0)

    def image(point: Vector) -> Tensor:
        return candidate.model(data, point).multiply(v[:, None])

    if (by_kernel := model.tiles.product_derivatives(model.points, v, v)[1]) is None:
        differences = [image(point + step) - image(point - step) for step in _STEP * directions]
        changes, model = torch.cat(differences, dim=1) / (2 * _STEP), candidate.model(data)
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


def deviations(candidate: Candidate, data: Data, posterior: Posterior) -> Vector:
    """(P,) the standard deviation of each entry of the point: 0 if it is held, NaN at a limit."""
    point, (low, high) = candidate.point, candidate.bounds
    ties = candidate.ties or Ties(np.arange(len(point)), point)
    here, (lowest, highest) = ties.reduce(point), ties.reduce_bounds(low, high)
    free = np.minimum(here - lowest, highest - here) > _NEAR_LIMIT
    directions = np.array([ties.expand(unit) - ties.offset for unit in np.eye(len(here))[free]])
    variances = np.zeros(len(point))
    if free.any():
        model = candidate.model(data)
        if 6 * len(directions) * costs.cholesky(model) <= _MOST_WORK:
            precision = _hessian(candidate, data, directions, exact.objective)
        elif is_large(data):
            index = neighbours.find_neighbours(model.tiles, model.points, _NEIGHBOURS, _SAMPLE)
            objective = partial(neighbours.likelihood, index=index)
            precision = _hessian(candidate, data, directions, objective)
        else:
            precision = _information(candidate, data, directions, posterior)
        # A fit that stopped short, or on a plateau, can leave directions that curve the wrong way.
        values, vectors = np.linalg.eigh(0.5 * (precision + precision.T))
        prior = np.maximum(12 / (highest - lowest)[free] ** 2, 1e-12)
        precision = (vectors * values.clip(min=0)) @ vectors.T + np.diag(prior)
        variances = np.sum(directions * np.linalg.solve(precision, directions), axis=0)
    return np.where((variances > 0) | (low == high), np.sqrt(variances.clip(min=0)), np.nan)
