"""Sobol indices of the function, with intervals from draws of it (Oakley and O'Hagan 2004)."""

import numpy as np
import torch

from occamgp.errors import InputError
from occamgp.fitted.averaged import MixturePredictor
from occamgp.fitted.paths import Paths
from occamgp.fitted.regions import Region, spread_evenly
from occamgp.numerics.importance import resampled
from occamgp.runtime import threads
from occamgp.tables.table import Floats

_GROUPS, _DRAWS, _POINTS = 12, 16, 512  # each group of draws has its own points, and one component
MOST_INPUTS = 200


def _indices(paths: Paths, region: Region, generator: np.random.Generator) -> Floats:
    """(2, varying, draws) first-order by Saltelli et al. (2010), and total by Jansen (1999)."""
    size = len(region.values)
    first, second = map(region.rows_at, np.hsplit(spread_evenly(_POINTS, 2 * size, generator), 2))
    a, b = (paths(torch.from_numpy(rows)).numpy() for rows in (first, second))
    both, found = np.vstack([a, b]), np.empty((2, len(region.varying), a.shape[1]))
    for i, column in enumerate(region.varying):
        mixed = np.where(np.arange(size) == column, second, first)
        change = paths(torch.from_numpy(mixed)).numpy() - a
        found[:, i] = (
            ((b - both.mean(axis=0)) * change).mean(axis=0),
            np.square(change).mean(axis=0) / 2,
        )
    return np.asarray((found / (both.var(axis=0) + 1e-300)).clip(0, 1))


@torch.no_grad()
def sobol_indices(
    predictor: MixturePredictor, region: Region, generator: np.random.Generator
) -> Floats:
    """(2, varying, S) of S draws of the function, for inputs that vary independently."""
    if len(region.varying) > MOST_INPUTS:
        raise InputError(
            f"Sobol indices are limited to {MOST_INPUTS} inputs that vary, and there are "
            f"{len(region.varying):,}; hold some at one value in bounds, or see plots.relevance."
        )
    chosen = (predictor.parts[k][1] for k in resampled(predictor.weights, _GROUPS))
    with threads.team():
        found = [_indices(Paths(each, _DRAWS, generator), region, generator) for each in chosen]
    return np.concatenate(found, axis=2)
