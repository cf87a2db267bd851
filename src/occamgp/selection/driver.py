"""The one fit of a GP to a table, under any likelihood. Read it from the top."""

import math
import operator
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from occamgp.errors import InputError, NumericalError
from occamgp.inference.methods import AUTO, is_variational
from occamgp.inference.state_space import NEEDS_STATES, StateSpace
from occamgp.inference.svgp import SVGP
from occamgp.inference.vecchia import Vecchia
from occamgp.kernels.base import Kernel
from occamgp.kernels.temporal import has_time
from occamgp.likelihoods.ordinal import Ordinal
from occamgp.runtime.run import Run
from occamgp.selection import automatic
from occamgp.selection.averaging import Average, at_the_mode, average, share_of_draws
from occamgp.selection.grouped import (
    GroupSearch,
    groupings,
    lead,
    main_effects,
    slopes_of_groups,
    trained_locally,
)
from occamgp.selection.initialisation import initialise
from occamgp.selection.multistart import MultiStart
from occamgp.selection.observation import ObservationSearch, with_root
from occamgp.selection.occam import has_groups, log_prior_of, occam_penalty
from occamgp.selection.pilot import Pilot, carried
from occamgp.selection.proposals import Proposal, SearchSpace, Trained
from occamgp.selection.ranked import (
    RankedSearch,
    has_time_for_ranks,
    repays_its_cost,
    smooth_part,
    suits_ranks,
)
from occamgp.selection.resolution import may_miss_detail, with_neighbours
from occamgp.selection.resumption import Earlier
from occamgp.selection.series import SeriesSearch
from occamgp.selection.structure import StructureSearch
from occamgp.selection.structure_proposal import propose_structure
from occamgp.selection.tasks import Task
from occamgp.selection.timeline import Timeline, find_timeline
from occamgp.selection.wide import is_wide

INVALID_KERNEL = (
    "The kernel gives no valid covariance matrix on these inputs; check that it is finite and "
    "positive semi-definite"
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Selection:
    """A fit's outcome. `tried` holds each kernel that was compared, with its score."""

    task: Task
    best: Trained
    average: Average
    searched: bool
    tried: list[tuple[Kernel, float]]
    stop_reason: str
    never_negative: bool


class Driver:
    """A fit in progress, which can be made to give its best state at any moment."""

    def __init__(self, task: Task, space: SearchSpace, run: Run) -> None:
        self._task, self._space, self._run = task, space, run
        self._method = automatic.resolved(space.method, task.gp)
        self._observing: ObservationSearch | None = None
        self._never_negative = False
        self._leader: Proposal | None = None  # the best so far, or the one in training
        self._trained: dict[Proposal, Trained] = {}
        self._compared: list[tuple[Kernel, float]] = []
        self._proposed: list[Proposal] = []
        self._last_cost, self._searched, self._plain_price = 0.0, len(space.kernels) > 1, 0.0

    def fit(self) -> Selection:
        """Find how the target is observed. Then train each proposal, keep the best, and average."""
        for proposal in self._proposals():
            self._train(proposal, optimise=not proposal.optimised)
        return self._selection(self._average())

    def _proposals(self) -> Iterator[Proposal]:
        """Each is trained before the next is made, so a later one can build on it."""
        self._run.budget.reserve = automatic.least_final_work(
            self._task.gp, self._task.data, self._run.policy
        )
        timeline = self._timeline()
        if timeline is None or not (yield from self._in_time(timeline)):
            if self._method == StateSpace.name and len(self._space.kernels) > 1:
                raise InputError(NEEDS_STATES)
            yield from self._of_any_inputs()
        if timeline is None or not timeline.is_date:
            yield from self._in_groups()

    def _in_groups(self) -> Iterator[Proposal]:
        task, run, likelihood = self._task, self._run, self._task.gp.likelihood
        chooses = len(self._space.kernels) > 1 and self._space.method == AUTO and task.priors
        if not (chooses and self._trained and run.budget.allows(self._last_cost)):
            return
        if not likelihood.is_conjugate:
            if not task.data.classes or isinstance(likelihood, Ordinal):
                before = self._best
                with suppress(NumericalError):
                    yield from slopes_of_groups(task, before, run)
                # On many rows, slopes that have won leave the plainer sum too little hope.
                if self._best is before or len(task.data) <= run.policy.neighbours_from:
                    yield from main_effects(task, run)
        elif not task.data.classes and (groups := groupings(task, run)):
            ahead = partial(lead, best=self._best, task=task, run=run)
            if (found := GroupSearch(task, run).propose(groups, ahead)) is not None:
                yield trained_locally(found, task, run)

    def _timeline(self) -> Timeline | None:
        task, space, data = self._task, self._space, self._task.data
        chooses = len(space.kernels) > 1 and self._method in (AUTO, StateSpace.name)
        if not (chooses and task.priors and StateSpace.supports(task.gp) and data.inputs.is_cpu):
            return None
        numeric = np.flatnonzero(~task.scales.categorical & ~task.scales.constant).tolist()
        found = find_timeline(data.inputs.numpy(), numeric, space.times)
        return (
            found if found and (found.is_date or len(data) >= self._run.policy.index_from) else None
        )

    def _in_time(self, timeline: Timeline) -> Generator[Proposal, None, bool]:
        """Returns whether that leaves nothing to try. Plain kernels forecast dates badly."""
        task, space, run = self._task, self._space, self._run
        others = timeline.other_inputs(task.scales)
        if timeline.is_date and not others and len(task.data) <= run.policy.short_series:
            self._task = task = task if space.warp is not None else with_root(task)
        search = SeriesSearch(task, timeline, run, self._lead)
        if (series := search.pilot()) is None:
            return False
        leads = not others or series.evidence() > (smooth := self._smooth_pilot()).evidence()
        if not (leads or timeline.is_date):
            return False
        if leads:
            pilot = self._observe(series, ObservationSearch.of_targets)
            pilot = self._observe(pilot, ObservationSearch.of_noise)
        else:
            smooth = self._observe(smooth, ObservationSearch.of_targets)
            pilot = series.moved(self._observe(smooth, ObservationSearch.of_noise).task)
        self._space = replace(space, warp=False, heteroscedastic=False, outliers=False)
        starts = search.starts_of(pilot)
        yield Proposal(pilot.candidate, starts, optimised=True)
        dense = automatic.may_be_dense(task.data, run.policy)
        if self._method == AUTO and others and dense and run.budget.allows(0.0):
            yield search.with_interactions(pilot)
        if timeline.is_date or self._method != AUTO:
            return dense or leads or self._method != AUTO
        return len(task.data) > run.policy.structure_exactly_up_to or bool(others)

    def _of_any_inputs(self) -> Iterator[Proposal]:
        plain, ranked, pilot = None, None, None
        if self._space.observes or self._offers_ranks:
            pilot, plain = self._pilot()
            task, (ranked, leads) = self._task, self._ranked(pilot, plain is not None)
            plain = plain if self._task is task else None
            # A search with less time than the pilot has had would end behind it.
            if plain is None and not (budget := self._run.budget).has_time_for(
                budget.spent, final=False
            ):
                starts = self._task.starts(pilot.candidate.gp.kernel)
                plain = [Proposal(carried(pilot.candidate, starts), starts)]
            if ranked is not None and automatic.may_be_dense(task.data, self._run.policy):
                yield ranked
                if leads and self._is_settled(pilot):
                    return
                ranked = None
        plain = plain or self._plain(self._method, pilot)
        if is_variational(self._method):  # the structure then builds on the trained plain kernel
            yield from self._resolved(plain[0])
            yield from self._structured(self._best.proposal)
            return
        structured = self._structured(plain[0])
        leading = [
            each for each in structured[:1] if each.structure and operator.gt(*each.structure)
        ]
        self._proposed = [*structured, *plain]
        if leading and not automatic.may_be_dense(self._task.data, self._run.policy):
            leading, plain = [], leading  # training is dear, and the search has ranked them
        if ranked is not None and repays_its_cost(
            ranked, plain[0].candidate, self._task, self._run
        ):
            plain = [ranked]
        for proposal in [*leading, *plain][: self._run.policy.most_trained]:
            if not self._trained or self._is_worth(proposal):
                yield proposal

    def _resolved(self, plain: Proposal) -> Iterator[Proposal]:
        """With inducing points, or else with neighbours if those see more than the points could."""
        task, run, asked = self._task, self._run, self._space.method
        schedule = plain.inference.schedule if isinstance(plain.inference, SVGP) else None
        named, local = asked == Vecchia.name, None
        with suppress(NumericalError):
            if named or (asked == AUTO and schedule and may_miss_detail(schedule, task, run)):
                local = with_neighbours(
                    plain, list(map(task.starts, self._space.kernels)), task, run
                )
        if local is None or schedule is None:
            yield local or plain
            return
        needed = local.candidate.value - run.policy.least_neighbour_gain * len(task.data)
        if not (named or needed > plain.candidate.value + schedule.left):
            yield plain
        if not self._trained or needed > self._best.inferred.score:
            yield local

    @property
    def _offers_ranks(self) -> bool:
        chooses = len(self._space.kernels) > 1 and self._method == AUTO
        return chooses and suits_ranks(self._task, self._run)

    def _ranked(self, pilot: Pilot, searched: bool) -> tuple[Proposal | None, bool]:
        """A kernel of ranks that may win, and whether it leads. The leader shapes the noise."""
        found, lead = None, 0.0
        if self._offers_ranks and has_time_for_ranks(pilot, self._run):
            search = RankedSearch(self._task, self._run)
            found, lead = search.against(pilot.candidate) or (None, 0.0)
        dense = automatic.may_be_dense(self._task.data, self._run.policy)
        if found is not None and lead > 0 and dense and not searched:
            ranked = Pilot(self._task, found, self._run)
            found = self._observe(ranked, ObservationSearch.of_noise).candidate
        else:
            self._observe(pilot, ObservationSearch.of_noise)
        if found is None:
            return None, False
        starts = self._task.starts(found.gp.kernel)
        return Proposal(carried(found, starts), starts), lead > 0

    def _pilot(self) -> tuple[Pilot, list[Proposal] | None]:
        """On the task as it is then observed; and any plain proposals that still stand."""
        task, run, plain = self._task, self._run, None
        few = len(task.data) <= run.policy.exact_search_up_to
        if few or not self._space.adapt or is_wide(task.data, task.scales, run.policy):
            plain = self._plain(AUTO)  # cheap, or else the only way to a fair pilot
            pilot = Pilot(task, plain[0].candidate, run)
        else:
            pilot = self._smooth_pilot()
        pilot = self._observe(pilot, ObservationSearch.of_targets)
        return pilot, plain if pilot.task is task and not is_variational(self._method) else None

    def _smooth_pilot(self) -> Pilot:
        task, run = self._task, self._run
        starts = task.starts(smooth_part(task))
        self._lead(Proposal(starts.first, starts))
        return Pilot(task, MultiStart(task.data, run, lambda _: None).glance(starts), run)

    def _observe(self, pilot: Pilot, step: Callable[[ObservationSearch], Pilot]) -> Pilot:
        self._observing = search = ObservationSearch(pilot, self._space)
        pilot = step(search)
        if pilot.task is not self._task:
            self._run.budget.trace.clear()  # those values were of other targets
            self._task, self._leader = pilot.task, None
        self._observing = None
        self._never_negative |= search.never_negative
        return pilot

    def _is_settled(self, pilot: Pilot) -> bool:
        """Whether a long table's trained kernel of ranks leaves nothing to look for.

        Its blocks are blind to what lies between their rows, which the pilot's neighbours see.
        """
        short = len(self._task.data) <= 1.5 * self._run.policy.block_rows
        if not self._trained or short or self._task.scales.place:
            return False
        inferred = self._best.inferred
        weights = inferred.posterior.functions[0].weights
        seasonal = StructureSearch(self._task, self._run).sees_a_season(weights)
        if seasonal or not inferred.score > pilot.evidence():
            return False
        # Where most of an error is noise, a rougher function could gain nothing.
        errors, _, noise = pilot.errors
        is_noisy = inferred.gp.noise.variance > 0.5 * min(noise.mean(), errors.var())
        return is_noisy or inferred.score > pilot.roughened().evidence()

    def _plain(self, method: str, pilot: Pilot | None = None) -> list[Proposal]:
        task, run = self._task, self._run
        starts = [task.starts(kernel) for kernel in self._space.kernels]
        raced = run.policy.infer_exactly_up_to < len(task.data) <= run.policy.long_table
        raced &= not is_variational(method)
        if pilot is not None and raced and self._space.adapt and pilot.candidate.ties is None:
            point = carried(pilot.candidate, task.starts(pilot.candidate.gp.kernel)).point
            if len(point) == len(starts[0].usual):  # it has come from the usual start already
                starts[0].first = starts[0].near(point)
        self._lead(Proposal(starts[0].first, starts[0]))
        if automatic.needs_svgp(self._method, starts[0].first.gp, task.data, run.policy):
            self._method = method = SVGP.name
        plain, self._compared = initialise(
            task,
            starts,
            method,
            run,
            self._lead,
            adapt=self._space.adapt and self._method != StateSpace.name,
        )
        return plain

    def _structured(self, plain: Proposal) -> list[Proposal]:
        """A kernel with seasons, a trend or sums, if one is wanted and beats the plain one."""
        if len(self._space.kernels) == 1 or self._task.data.classes:
            return []
        self._plain_price = self._price(plain)
        return propose_structure(self._task, plain, self._trained.get(plain), self._run)

    def _is_worth(self, proposal: Proposal) -> bool:
        promise = proposal.promise - self._price(proposal)
        if len(self._task.data) > self._run.policy.infer_exactly_up_to:
            # Neighbours that promised the leader too much will have done so for this one.
            excess = self._best.proposal.promise - self._best.inferred.score
            promise -= self._run.policy.least_rival_gain * len(self._task.data)
            promise -= max(0.0, excess) / 2 if math.isfinite(excess) else 0.0
        return promise >= self._best.score and self._run.budget.allows(self._last_cost)

    def _price(self, proposal: Proposal) -> float:
        """What its Occam factor and its form's prior take from its evidence, up to a constant."""
        candidate, task, policy = proposal.candidate, self._task, self._run.policy
        if proposal.structure is not None:
            return self._plain_price + proposal.structure[1]
        if not task.priors or is_variational(self._method):
            # A sum of main effects holds the plain kernel, so that must beat it clearly.
            grouped = task.priors and has_groups(candidate.template.kernel)
            return -policy.observation_margin * grouped
        form = log_prior_of(candidate.template.kernel, len(task.scales.inputs), policy)
        # On many rows curvatures are rough, and alike among the plain kernels.
        if len(task.data) > policy.train_exactly_up_to and not (
            self._offers_ranks or has_time(candidate.template.kernel)
        ):
            return -candidate.log_prior - form
        return occam_penalty(candidate, task.data.rows) - form

    def _train(self, proposal: Proposal, *, optimise: bool = True) -> None:
        """Pick an inference, optimise, infer and refine; with more noise if rounding defeats it."""
        candidate, data, run, budget = (
            proposal.candidate,
            self._task.data,
            self._run,
            self._run.budget,
        )
        self._lead(proposal)
        before, noise_raised = budget.spent, False
        first_bracket = 0 if is_variational(self._method) else len(budget.brackets)
        while True:
            try:
                inference = proposal.inference = proposal.inference or automatic.pick(
                    self._method, candidate.gp, data, run, to_train=optimise
                )
                if optimise:
                    inference.optimise(candidate)
                for inferred in automatic.refinements(self._method, inference, candidate.gp):
                    budget.record_bracket(inferred.evidence.lower, inferred.evidence.upper)
                    self._trained[proposal] = Trained(
                        proposal=proposal,
                        inferred=inferred,
                        within=inferred.gap <= inference.allowed,
                        cut_short=inference.cut_short,
                        noise_raised=noise_raised,
                        price=self._price(proposal),
                        brackets=budget.brackets[first_bracket:],
                    )
                break
            except NumericalError as error:
                if noise_raised := candidate.add_noise():
                    continue
                if self._trained:
                    break
                raise self._breakdown() from error
        self._last_cost = budget.spent - before
        if not is_variational(self._method):
            proposal.inference = None  # it may hold a large factorisation

    @property
    def _best(self) -> Trained:
        return max(self._trained.values(), key=lambda each: each.score)

    def _average(self) -> Average:
        proposals = [*self._trained, *self._proposed]
        return average(self._task, proposals, self._best, self._run, searched=self._searched)

    def _selection(self, found: Average | None = None) -> Selection:
        best = self._best
        found = found or at_the_mode(self._task, best, self._run, searched=self._searched)
        tried = [
            (each.inferred.gp.kernel, each.score + best.price) for each in self._trained.values()
        ]
        finished = best.within and not best.cut_short
        return Selection(
            task=self._task,
            best=best,
            average=found,
            searched=self._searched,
            tried=[*tried, *self._compared],
            stop_reason=self._run.budget.stop_reason(finished=finished),
            never_negative=self._never_negative,
        )

    def resume(self, earlier: Earlier, *, optimise: bool) -> Selection:
        """In place of `fit`: go on from an earlier one's kernels, with no search."""
        task, run, self._searched = self._task, self._run, earlier.searched
        for each in [earlier, *earlier.other_kernels()] if optimise else [earlier]:
            starts = task.starts(each.gp.kernel)
            candidate = each.candidate(starts, optimise=optimise)
            inference = each.inference(
                self._method, candidate.gp, task.data, run, optimise=optimise
            )
            self._train(Proposal(candidate, starts, inference), optimise=optimise)
            if not share_of_draws(len(task.data), run.policy):
                break
        return self._selection(
            self._average() if optimise else earlier.reweighted(task, self._best, run)
        )

    def best_so_far(self) -> Selection:
        """After an interrupt: the best that is trained, or else the leader as it stands."""
        self._run.budget.interrupt()
        if self._observing is not None and self._observing.task is not self._task:
            self._task, self._leader = self._observing.task, None
        if self._leader is None:
            starts = self._task.starts(self._space.kernels[0])
            self._leader = Proposal(starts.first, starts)
        if not self._trained:
            self._train(self._leader, optimise=False)
        return self._selection()

    def _lead(self, proposal: Proposal) -> None:
        self._leader = proposal

    def _breakdown(self) -> InputError:
        if self._task.gp.likelihood.is_conjugate:
            return InputError(f"{INVALID_KERNEL}.")
        return InputError(
            f"{INVALID_KERNEL}, and that log_prob is finite for every value of the function."
        )
