"""Products with K in single precision, for steps that only lead the way. No bound rests on them."""

import math

import numpy as np
import torch

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.solve import Preconditioner
from occamgp.policy import Policy
from occamgp.runtime import ranks

_TRIED_ROWS = 128
_FARTHEST = 1e4  # lengthscales from the centre


def in_float32(
    model: FiniteGP, preconditioner: Preconditioner, nats: float, policy: Policy
) -> tuple[FiniteGP, float]:
    """The model with quicker products, and about how many nats they move the evidence.

    They stay in float64 if they would move it by more than `nats`. An error E in K
    moves y'Kh^-1 y by v'Ev and by v'E Kh^-1 Ev, for v = Kh^-1 y. One random vector gives the
    sizes of both E and Kh^-1.
    """
    tiles, points = model.tiles.in_float32(), model.points
    in_float64 = model if model.products.is_exact else model.roughened(model.tiles), 0.0
    if tiles is None or len(model) < policy.float32_from or tiles.reach(points).max() > _FARTHEST:
        return in_float64
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], size=(len(model), 1)))
    rough, true = (
        t.cross_product(points[:_TRIED_ROWS], points, signs) for t in (tiles, model.tiles)
    )
    relative = (rough - true).square().mean().sqrt() * (
        signs * preconditioner.precondition(signs)
    ).mean()
    first_order = (
        policy.float32_margin * math.sqrt(len(model)) * abs(float(ranks.agreed(relative[None])))
    )
    if not (error := first_order + first_order**2) <= nats:
        return in_float64
    return model.roughened(tiles), error
