"""The way to solve again with a fitted model's covariance."""

from functools import partial

import torch

from occamgp.auto import sizes
from occamgp.auto.inference import CONCLUDE_EXACTLY
from occamgp.auto.resumption import places, weights_for
from occamgp.gp import exact, neighbours
from occamgp.gp.certificates import Solver
from occamgp.gp.inducing import LowRank, select_points
from occamgp.gp.model import Model
from occamgp.gp.posterior import ExactPosterior, InducingPosterior, Posterior
from occamgp.linalg import dense


def is_dense(model: Model, posterior: Posterior) -> bool:
    """Whether an N x N matrix is affordable."""
    return len(model) <= CONCLUDE_EXACTLY or isinstance(posterior, ExactPosterior)


def solver_for(model: Model, posterior: Posterior) -> Solver:
    """With the preconditioner that served the fit, or on small tables the exact inverse."""
    start = weights_for(posterior, model.data)
    if isinstance(posterior, InducingPosterior) and not is_dense(model, posterior):
        low_rank = LowRank(model, places(posterior.inducing, model.data.inputs))
        return Solver(model, low_rank.precondition, low_rank, start)
    low_rank = LowRank(model, select_points(model, sizes.free_inducing_count(model)))
    if is_dense(model, posterior):
        invert = partial(
            dense.cholesky_solve, exact.factorise(model.tiles, model.points, model.noise)
        )
        return Solver(model, invert, low_rank, torch.zeros_like(start))
    index = neighbours.find_neighbours(model.tiles, model.points, sizes.CHEAP_NEIGHBOURS)
    guide = neighbours.NeighbourFactor(model.tiles, model.points, model.noise, index)
    return Solver(model, guide.precondition, low_rank, start)
