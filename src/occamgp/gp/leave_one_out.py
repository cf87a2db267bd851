"""Each row's surprise when it is predicted from the others, at fixed hyperparameters.

Rasmussen and Williams (2006), section 5.4.2. Rows with equal inputs are left out together.
"""

import torch
from torch import Tensor

from occamgp.gp import exact
from occamgp.gp.model import Model
from occamgp.linalg import dense


def exact_residuals(model: Model) -> Tensor:
    """(N,) errors in predicted standard deviations: (Kh^-1 y)_i / sqrt(Kh^-1_ii)."""
    factor = exact.factorise(model.tiles, model.points, model.noise)
    weights = dense.cholesky_solve(factor, model.targets[:, None])[:, 0]
    return weights * dense.inverse_lower(factor, threaded=True).diagonal().rsqrt()


def local_residuals(model: Model, sample: int, neighbours: int) -> Tensor:
    """As `exact_residuals` for `sample` rows, each given only its nearest others.

    Under the model they are still standard normal.
    """
    points, size = model.points, len(model)
    rows = torch.arange(min(sample, size), device=points.device)
    count = min(neighbours + 1, size)
    found = model.tiles.nearest(points[rows], points, torch.full_like(rows, size), count)
    own = rows[:, None].to(found.dtype)
    # A row's own place is marked absent, and moved to the front to be cut off.
    others = found.masked_fill(found == own, -1).sort(dim=1).values[:, 1:]
    index = torch.cat([others, own], dim=1)
    return model.tiles.condition(points, model.noise, model.targets, index).residuals
