"""The way to solve again with a fitted model's covariance."""

from functools import partial

import torch

from occamgp.algebra import exact, vecchia
from occamgp.algebra.certificates import Solver
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.algebra.posterior import ExactPosterior, InducingPosterior, ScalarPosterior
from occamgp.inference import sizes
from occamgp.numerics import dense
from occamgp.policy import Policy
from occamgp.selection.resumption import places, weights_for


def is_dense(model: FiniteGP, posterior: ScalarPosterior, policy: Policy) -> bool:
    """Whether an N x N matrix is affordable."""
    return len(model) <= policy.infer_exactly_up_to or isinstance(posterior, ExactPosterior)


def solver_for(model: FiniteGP, posterior: ScalarPosterior, policy: Policy) -> Solver:
    """With the preconditioner that served the fit, or on small tables the exact inverse."""
    start = weights_for(posterior, model.data)
    if isinstance(posterior, InducingPosterior) and not is_dense(model, posterior, policy):
        nystrom = Nystrom(model, places(posterior.inducing, model.data.inputs))
        return Solver(model, nystrom.precondition, nystrom, start)
    nystrom = Nystrom(model, select_points(model, sizes.free_inducing_count(model, policy)))
    if is_dense(model, posterior, policy):
        invert = partial(
            dense.cholesky_solve, exact.factorise(model.tiles, model.points, model.noise)
        )
        return Solver(model, invert, nystrom, torch.zeros_like(start))
    index = vecchia.find_neighbours(model.tiles, model.points, policy.cheap_neighbours)
    preconditioner = vecchia.VecchiaFactor(model.tiles, model.points, model.noise, index)
    return Solver(model, preconditioner.precondition, nystrom, start)
