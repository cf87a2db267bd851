"""Products with K in single precision, for steps that only lead the way. No bound rests on them."""

import copy
import math

import numpy as np
import torch

from occamgp import ranks
from occamgp.gp.model import Model
from occamgp.gp.solve import Preconditioner

_FEWEST_ROWS, _TRIED_ROWS = 8192, 128
_FARTHEST = 1e4  # lengthscales from the centre
_MARGIN = 5.0  # a whole product adds up longer sums than a trial does


def in_singles(model: Model, guide: Preconditioner, nats: float) -> tuple[Model, float]:
    """The model with quicker products, and about how many nats they move the evidence.

    It is the model itself, and zero, if they would move it by more than `nats`. An error E in K
    moves y'Kh^-1 y by v'Ev and by v'E Kh^-1 Ev, for v = Kh^-1 y. One random vector gives the
    sizes of both E and Kh^-1.
    """
    tiles, points = model.tiles.in_singles(), model.points
    if tiles is None or len(model) < _FEWEST_ROWS or tiles.reach(points).max() > _FARTHEST:
        return model, 0.0
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], size=(len(model), 1)))
    rough, true = (
        t.cross_product(points[:_TRIED_ROWS], points, signs) for t in (tiles, model.tiles)
    )
    relative = (rough - true).square().mean().sqrt() * (signs * guide.precondition(signs)).mean()
    first_order = _MARGIN * math.sqrt(len(model)) * abs(float(ranks.agreed(relative[None])))
    if not (error := first_order + first_order**2) <= nats:
        return model, 0.0
    other = copy.copy(model)
    other.tiles = tiles
    return other, error
