"""The search for hyperparameters on a table too long for the pilot: on a subset, and then on all.

A subset is blind to whatever lies between its rows. So its candidates climb again on sampled rows
that keep their neighbours among all the rows, and so does a start with far shorter lengthscales.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from occamgp.auto import costs, pilot
from occamgp.auto.budget import Budget
from occamgp.auto.candidate import Candidate
from occamgp.auto.inference import is_large
from occamgp.auto.methods import Settings
from occamgp.auto.problem import Scales
from occamgp.auto.starts import Starts
from occamgp.gp import neighbours
from occamgp.gp.data import Data

_SUBSET, _SAMPLE, _NEIGHBOURS = 10_000, 4000, 31
_GLANCE, _STAGE = 8, "refining the starts among all the rows"


def searched_rows(data: Data) -> Data:
    return data.sample(_SUBSET) if is_large(data) else data


def search(
    data: Data,
    scales: Scales,
    kernels: list[Starts],
    settings: Settings,
    on_leader: Callable[[Candidate], None],
    *,
    adapt: bool,
) -> list[tuple[float, Candidate]]:
    """As `pilot.search`, for a table of any length."""
    ranked = pilot.search(searched_rows(data), scales, kernels, settings, on_leader, adapt=adapt)
    if not is_large(data):
        return ranked
    settings.budget.climbed.clear()  # those values were of the subset
    found = [candidate for _, candidate in ranked]
    return [(math.inf, _among_all(found, kernels[0], data, settings.budget))]


def _shorter(leader: Candidate, starts: Starts, data: Data) -> list[Candidate]:
    """With lengthscales of a few spacings between rows, if the subset could not have seen those."""
    lengths = starts.is_length
    if not lengths.any():
        return []
    change = math.log(10) - math.log(len(data)) / lengths.sum()
    if change > math.log(0.1):
        return []
    start = starts.stretched(change, 0.0).compressing(leader.compressed)
    return [start] if np.any((start.point < leader.point - 1)[lengths]) else []


def _among_all(found: list[Candidate], starts: Starts, data: Data, budget: Budget) -> Candidate:
    """The leader stays as it is unless more than chance is to be gained."""
    leader, model = found[0], found[0].model(data)
    if not budget.take(costs.search(model, _SAMPLE, _NEIGHBOURS)):
        return leader
    # The same neighbours for all, so that their values differ only by the kernels.
    index = neighbours.find_neighbours(model.tiles, model.points, _NEIGHBOURS, _SAMPLE)
    weight, cost = len(data) / _SAMPLE, costs.conditionals(model, _SAMPLE, _NEIGHBOURS)
    del model

    def climbed(start: Candidate, most: int) -> Candidate:
        candidate, objective = (
            start.moved_to(start.point),
            partial(neighbours.likelihood, index=index),
        )
        candidate.climb(data, objective, budget, stage=_STAGE, cost=cost, gain=weight, most=most)
        return candidate

    leader.value = climbed(leader, 1).value
    trials = [climbed(each, _GLANCE) for each in [*found, *_shorter(leader, starts, data)]]
    best = max(trials, key=lambda candidate: candidate.value)
    if best.value > leader.value + weight * (3 + best.free_in_kernel):
        return climbed(best, 30)
    return leader
