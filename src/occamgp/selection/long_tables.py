"""The search for hyperparameters on a long table: on a subset, and then among all the rows.

A subset is blind to whatever lies between its rows. So its candidates are optimised again on
sampled rows that keep their neighbours among all, and so is a start with far shorter lengthscales.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from occamgp.algebra import vecchia
from occamgp.inference import costs, sizes
from occamgp.inference.candidate import Candidate
from occamgp.model.dataset import Dataset
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.selection import multistart
from occamgp.selection.starts import Starts
from occamgp.selection.sums import from_each_term
from occamgp.selection.tasks import Task

_STAGE = "refining the starts among all the rows"


def searched_rows(data: Dataset, policy: Policy) -> Dataset:
    return data.sample(policy.long_subset) if len(data) > policy.long_table else data


def search_any_length(
    task: Task, kernels: list[Starts], run: Run, lead: Callable[[Candidate], None], *, adapt: bool
) -> list[tuple[float, Candidate]]:
    """As `multistart.search`."""
    subset = searched_rows(task.data, run.policy)
    # A subset's search is a small part of a long fit, and all the rest builds on what it finds.
    race = subset is task.data and len(subset) > run.policy.infer_exactly_up_to
    ranked = multistart.search(subset, task.scales, kernels, run, lead, adapt=adapt, race=race)
    if subset is task.data:
        return ranked
    run.budget.trace.clear()  # those values were of the subset
    found = [candidate for _, candidate in ranked]
    return [(math.inf, _among_all(found, kernels[0], task.data, run))]


def shorter(leader: Candidate, starts: Starts, data: Dataset) -> list[Candidate]:
    """With lengthscales of a few spacings between rows, if the subset could not have seen those."""
    lengths = starts.is_length
    if not lengths.any():
        return []
    change = math.log(10) - math.log(len(data)) / lengths.sum()
    if change > math.log(0.1):
        return []
    start = starts.stretched(change, 0.0).compressing(leader.compressed)
    return [start] if np.any((start.point < leader.point - 1)[lengths]) else []


def _among_all(found: list[Candidate], starts: Starts, data: Dataset, run: Run) -> Candidate:
    """The leader stays as it is unless more than chance is to be gained."""
    leader, model, budget = found[0], found[0].model(data), run.budget
    sample, count = run.policy.long_sample, run.policy.search_neighbours
    if not budget.take(costs.search(model, sample, count)):
        return leader
    # The same neighbours for all, so that their values differ only by the kernels.
    objective = vecchia.coarse_to_fine(model, count, sample, sizes.strata(model, run.policy))
    weight, cost = len(data) / sample, costs.conditionals(model, sample, count)
    del model

    def optimised(start: Candidate, most: int) -> Candidate:
        candidate = replace(start, value=-math.inf, curvature=None)
        candidate.optimise(data, objective, budget, stage=_STAGE, cost=cost, gain=weight, most=most)
        return candidate

    leader.value = optimised(leader, 1).value
    trials = [
        optimised(each, run.policy.glance) for each in [*found, *shorter(leader, starts, data)]
    ]
    trials += from_each_term(starts, lambda start: optimised(start, 30))
    best = max(trials, key=lambda candidate: candidate.value)
    if best.value > leader.value + weight * (3 + best.free_in_kernel):
        return optimised(best, 30)
    return leader
