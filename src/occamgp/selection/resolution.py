"""Under a likelihood that is not Gaussian, the kernel that neighbours find beside inducing points.

Few inducing points see a smooth function, and leave any detail to the likelihood. So their kernel
is trained again, beside the usual start and one with lengthscales of a few spacings between rows.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from occamgp.errors import NumericalError
from occamgp.inference import sizes
from occamgp.inference.candidate import Candidate
from occamgp.inference.schedule import Schedule
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.kernels import Matern12
from occamgp.parameters import VARIANCE
from occamgp.runtime.run import Run
from occamgp.selection.long_tables import shorter
from occamgp.selection.proposals import Proposal
from occamgp.selection.starts import Starts
from occamgp.selection.tasks import Task


def _is_field(task: Task, run: Run) -> bool:
    return bool((~task.scales.constant).sum() <= run.policy.field_inputs)


def may_miss_detail(schedule: Schedule, task: Task, run: Run) -> bool:
    """Among few inputs, detail can be so fine that more points have gained nothing yet."""
    policy, data = run.policy, task.data
    if len(data) <= policy.neighbours_from or not StandInVecchia.supports(task.gp):
        return False
    schedule.grow_points(work=policy.kernel_comparison_work)
    return _is_field(task, run) or not sizes.enough_inducing(
        0, schedule.left, schedule.bound.allowed, policy
    )


def _as_kind(best: Candidate, starts: Starts) -> Candidate:
    start = replace(starts.first, point=best.point, bounds=best.bounds, ties=best.ties)
    return start.compressing(best.compressed)


def _noise_may_hide_roughness(best: Candidate) -> bool:
    """Learned noise takes up what a smooth kernel misses, and then its sites favour that kernel."""
    learns = len(best.gp.likelihood.free_parameters()) > 0
    return learns and not isinstance(best.gp.kernel, Matern12)


def with_neighbours(plain: Proposal, kernels: list[Starts], task: Task, run: Run) -> Proposal:
    """From the `plain` one that inducing points have begun on. It comes back optimised."""
    inference, first = StandInVecchia(task.data, run), plain.candidate
    first = first.moved_to(first.point)
    starts, tried = plain.starts, [first]
    if first.ties is None or _is_field(task, run):
        for each in [starts.stretched(0.0, 0.0), *shorter(first, starts, task.data)]:
            point = np.where(starts.is_length | (starts.roles == VARIANCE), each.point, first.point)
            tried.append(starts.first.moved_to(point).compressing(first.compressed))
    inference.train(tried, run.policy.glance)
    best = max(tried, key=lambda each: each.log_posterior)
    others = [each for each in kernels if type(each.first.gp.kernel) is not type(best.gp.kernel)]
    if len(kernels) > 1 and math.isfinite(best.value):
        inference.train(
            tried := [best, *(_as_kind(best, each) for each in others)], run.policy.glance
        )
        best = max(tried, key=lambda each: each.log_posterior)
    inference.optimise(best)
    found = Proposal(best, plain.starts, inference, optimised=True)
    rough = [each for each in kernels if isinstance(each.first.gp.kernel, Matern12)]
    settled = math.isfinite(best.value) and not inference.cut_short
    if not (rough and settled and _is_field(task, run) and _noise_may_hide_roughness(best)):
        return found
    rival, own = _as_kind(best, rough[0]), StandInVecchia(task.data, run, inference)
    with suppress(NumericalError):
        own.optimise(rival)
        # Heavy tails can inflate a training value, so the settled estimates have the last word.
        if rival.log_posterior > best.log_posterior and (
            own.infer(rival.gp).evidence.estimate > inference.infer(best.gp).evidence.estimate
        ):
            return Proposal(rival, plain.starts, own, optimised=True)
    return found
