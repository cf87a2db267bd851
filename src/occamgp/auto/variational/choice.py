"""From kernels to choose among, to the training of the best."""

import math
from collections.abc import Callable

from occamgp.auto.candidate import Candidate
from occamgp.auto.problem import Scales
from occamgp.auto.starts import Starts
from occamgp.auto.variational.batches import Batch
from occamgp.auto.variational.bounds import Bound
from occamgp.auto.variational.schedule import Schedule, first_count
from occamgp.auto.variational.search import GAIN, STAGE, Search, walk_kernels
from occamgp.errors import NumericalError
from occamgp.gp.inverse_free import spread_points

_SAMPLE = 1024
# Few inducing points favour smooth kernels, so these are compared at the size that this allows.
_COMPARING_WORK = 1.5e11


def _searched(
    bound: Bound, scales: Scales, starts: Starts, adapt: bool, lead: Callable[[Candidate], None]
) -> Candidate:
    data, first = bound.data, starts.first
    sample = data if len(data) <= 1.5 * _SAMPLE else data.sample(_SAMPLE)
    observed = bound.observe(first, sample, first.point)
    # Points chosen by distance alone are fair to every start.
    count = first_count(len(sample), bound.functions)
    batch = Batch(sample, spread_points(observed.tiles, observed.points, count))

    def climb(candidate: Candidate, most: int) -> None:
        bound.climb(candidate, batch, stage=STAGE, gain=GAIN, most=most)

    search = Search(sample, scales, len(data), climb, bound.budget, lead, classes=bound.classes)
    best = search.search(starts, adapt=adapt)
    if sample is not data:
        bound.budget.climbed.clear()  # those values were of the sample
        if best.curvature is not None:
            best.curvature = best.curvature * data.rows / sample.rows
    return best


def choose(
    bound: Bound,
    scales: Scales,
    kernels: list[Starts],
    on_leader: Callable[[Schedule], None],
    *,
    adapt: bool,
) -> list[Schedule]:
    """Best first, each paused. `on_leader` is told of each that is the best so far."""
    first = _searched(bound, scales, kernels[0], adapt, lambda c: on_leader(Schedule(bound, c)))
    found = [Schedule(bound, first, starts=kernels[0])]
    on_leader(found[0])
    if len(kernels) == 1:
        return found
    found[0].grow_points(work=_COMPARING_WORK)

    def value(candidate: Candidate) -> float:
        rival = Schedule(bound, candidate, starts=kernels[0], count=found[0].count)
        if bound.budget.allows(sum(bound.costs(candidate, rival.count, found[0].rows))):
            try:
                rival.grow_points(most=rival.count)
            except NumericalError:
                return -math.inf
            found.append(rival)
            found.sort(key=lambda schedule: -schedule.candidate.value)
            on_leader(found[0])
        return candidate.value

    walk_kernels(first, kernels, value)
    return found
