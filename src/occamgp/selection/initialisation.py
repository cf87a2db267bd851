"""The cheap search for the plain kernels and hyperparameters that are worth training.

It maximises Vecchia's likelihood wherever the method could. Otherwise it maximises the method's
own objective on a subset of the rows, so that a variational fit never multiplies by all of K.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from occamgp.algebra.inverse_free import spread_points
from occamgp.algebra.observed import observed_by
from occamgp.errors import NumericalError
from occamgp.inference.batches import Batch
from occamgp.inference.candidate import Candidate
from occamgp.inference.exact import Exact
from occamgp.inference.methods import AUTO, METHODS
from occamgp.inference.one_hot import CodeRegression
from occamgp.inference.schedule import Schedule, first_count
from occamgp.inference.state_space import StateSpace
from occamgp.inference.variational import Variational
from occamgp.kernels.base import Kernel
from occamgp.kernels.ranked import has_ranks
from occamgp.kernels.temporal import has_time
from occamgp.runtime.run import Run
from occamgp.selection.long_tables import search_any_length
from occamgp.selection.multistart import walk_kernels
from occamgp.selection.proposals import Proposal
from occamgp.selection.starts import Starts
from occamgp.selection.subset import GAIN, STAGE, SubsetSearch
from occamgp.selection.tasks import Task

Lead = Callable[[Proposal], None]
Compared = list[tuple[Kernel, float]]


def initialise(
    task: Task, kernels: list[Starts], method: str, run: Run, lead: Lead, *, adapt: bool
) -> tuple[list[Proposal], Compared]:
    """The proposals, most promising first; and the scores of any kernels that it has ruled out.

    `lead` is told of each that is the best so far.
    """
    first = kernels[0]
    if task.priors and has_ranks(first.first.template.kernel) and method == CodeRegression.name:
        return [Proposal(first.likeliest(noise=1.5), first)], []
    if (
        len(kernels) == 1
        and first.first.prior
        and has_time(first.first.template.kernel)
        and method in (AUTO, StateSpace.name)
    ):
        return [
            Proposal(first.first, first),
            *(Proposal(each, first) for each in first.other_periods()),
        ], []
    if method == CodeRegression.name:
        return _by_codes(task, kernels, run, lead, adapt)
    if issubclass(kind := METHODS.get(method, Exact), Variational):
        try:
            return _by_elbo(task, kernels, kind, run, lead, adapt)
        except NumericalError:  # training will then add noise, or name the cause
            return [Proposal(first.first, first)], []
    ranked = search_any_length(task, kernels, run, lambda c: lead(Proposal(c, first)), adapt=adapt)
    return [Proposal(candidate, first, promise=promise) for promise, candidate in ranked], []


def _walk_from(best: Candidate, kernels: list[Starts], value: Callable[[Candidate], float]) -> None:
    """`walk_kernels`, with each started from the `best` of the first."""

    def attempt(starts: Starts) -> float:
        start = replace(starts.first, point=best.point, bounds=best.bounds, ties=best.ties)
        return value(replace(start.compressing(best.compressed), curvature=best.curvature))

    walk_kernels(kernels, attempt, best.value)


def _by_elbo(
    task: Task, kernels: list[Starts], kind: type[Variational], run: Run, lead: Lead, adapt: bool
) -> tuple[list[Proposal], Compared]:
    starts, policy, budget = kernels[0], run.policy, run.budget
    elbo = kind(task.data, run).elbo_for(task.gp)

    def proposal(schedule: Schedule) -> Proposal:
        return Proposal(schedule.candidate, starts, kind(task.data, run, schedule))

    data = elbo.data
    sample = data if len(data) <= 1.5 * policy.subset_rows else data.sample(policy.subset_rows)
    # Points chosen by distance alone are fair to every start.
    observed, count = (
        observed_by(starts.first.gp, sample),
        first_count(len(sample), elbo.functions, policy),
    )
    batch = Batch(sample, spread_points(observed.tiles, observed.points, count))
    first = SubsetSearch(
        sample,
        task.scales,
        len(data),
        lambda candidate, most: elbo.optimise(candidate, batch, stage=STAGE, gain=GAIN, most=most),
        run,
        lambda candidate: lead(proposal(Schedule(elbo, candidate))),
    ).search(starts, adapt=adapt)
    if sample is not data:
        budget.trace.clear()  # those values were of the sample
        if first.curvature is not None:
            first.curvature = first.curvature * data.rows / sample.rows
    found = [Schedule(elbo, first, revived=starts.revived)]
    lead(proposal(found[0]))

    def value(candidate: Candidate) -> float:
        other = Schedule(elbo, candidate, revived=starts.revived, count=found[0].count)
        if budget.allows(sum(elbo.costs(candidate, other.count, found[0].rows))):
            try:
                other.grow_points(most=other.count)
            except NumericalError:
                return -math.inf
            found.append(other)
            found.sort(key=lambda schedule: -schedule.candidate.value)
            lead(proposal(found[0]))
        return candidate.value

    if len(kernels) > 1:
        found[0].grow_points(work=policy.kernel_comparison_work)
        _walk_from(first, kernels, value)
    return [proposal(found[0])], _scores(each.candidate for each in found[1:])


def _by_codes(
    task: Task, kernels: list[Starts], run: Run, lead: Lead, adapt: bool
) -> tuple[list[Proposal], Compared]:
    inference, starts, policy = CodeRegression(task.data, run), kernels[0], run.policy
    sample = task.data.sample(policy.codes_search_rows)
    rows = min(len(task.data), policy.codes_training_rows)

    def optimise(candidate: Candidate, most: int) -> None:
        inference.optimise_on(candidate, len(sample), STAGE, most)

    def on_leader(candidate: Candidate) -> None:
        lead(Proposal(candidate, starts, inference))

    def value(candidate: Candidate) -> float:
        optimise(candidate, 30)
        tried.append(candidate)
        tried.sort(key=lambda each: -each.value)
        on_leader(tried[0])
        return candidate.value

    caution = policy.codes_caution * inference.targets.shape[1]
    search = SubsetSearch(sample, task.scales, rows, optimise, run, on_leader, caution=caution)
    tried = [search.search(starts, adapt=adapt)]
    _walk_from(tried[0], kernels, value)
    if (best := tried[0]).curvature is not None:
        best.curvature = best.curvature * rows / len(sample)
    run.budget.trace.clear()
    # The values of a sample do not compare with the evidence of all the rows.
    return [Proposal(best, starts, inference)], _scores(tried[1:]) * (len(sample) == len(task.data))


def _scores(candidates: Iterable[Candidate]) -> Compared:
    return [(each.template.kernel, each.value) for each in candidates if math.isfinite(each.value)]
