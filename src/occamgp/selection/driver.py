"""The one fit of a GP to a table, under any likelihood. Read it from the top."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

from occamgp.errors import InputError, NumericalError
from occamgp.inference.methods import is_variational
from occamgp.inference.svgp import SVGP
from occamgp.kernels.base import Kernel
from occamgp.runtime.run import Run
from occamgp.selection import automatic
from occamgp.selection.averaging import Average, at_the_mode, average, share_of_draws
from occamgp.selection.initialisation import initialise
from occamgp.selection.occam import log_prior_of, occam_penalty
from occamgp.selection.proposals import Proposal, SearchSpace, Trained
from occamgp.selection.resumption import Earlier
from occamgp.selection.structure_proposal import propose_structure
from occamgp.selection.tasks import Task
from occamgp.selection.warping import WarpSearch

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


class Driver:
    """A fit in progress, which can be made to give its best state at any moment."""

    def __init__(self, task: Task, space: SearchSpace, run: Run) -> None:
        self._task, self._space, self._run = task, space, run
        self._method = automatic.resolved(space.method, task.gp)
        self._warps: WarpSearch | None = None
        self._leader: Proposal | None = None  # the best so far, or the one in training
        self._trained: dict[Proposal, Trained] = {}
        self._compared: list[tuple[Kernel, float]] = []
        self._proposed: list[Proposal] = []
        self._last_cost, self._searched, self._plain_price = 0.0, len(space.kernels) > 1, 0.0

    def fit(self) -> Selection:
        """Learn any warp. Then train each proposal, keep the most probable, and average."""
        if self._space.warp:
            self._warps = WarpSearch(self._task, self._run)
            self._warps.search(self._space, self._run.share(2))
            self._task = self._warps.task()
        for proposal in self._proposals():
            self._train(proposal)
        return self._selection(self._average())

    def _proposals(self) -> Iterator[Proposal]:
        """Each is trained before the next is made, so a later one can build on it."""
        task, run = self._task, self._run
        starts = [task.starts(kernel) for kernel in self._space.kernels]
        self._lead(Proposal(starts[0].first, starts[0]))
        if automatic.needs_svgp(self._method, starts[0].first.gp, task.data, run.policy):
            self._method = SVGP.name
        plain, self._compared = initialise(
            task, starts, self._method, run, self._lead, adapt=self._space.adapt
        )
        if is_variational(self._method):  # the structure then builds on the trained plain kernel
            yield plain[0]
            yield from self._structured(plain[0])
            return
        structured = self._structured(plain[0])
        leading = [
            each for each in structured[:1] if each.structure and operator.gt(*each.structure)
        ]
        self._proposed = [*structured, *plain]
        for proposal in [*leading, *plain][: run.policy.most_trained]:
            if not self._trained or self._is_worth(proposal):
                yield proposal

    def _structured(self, plain: Proposal) -> list[Proposal]:
        """A kernel with seasons, a trend or sums, if one is wanted and beats the plain one."""
        if len(self._space.kernels) == 1 or self._task.data.classes:
            return []
        self._plain_price = self._price(plain)
        return propose_structure(self._task, plain, self._trained.get(plain), self._run)

    def _is_worth(self, proposal: Proposal) -> bool:
        promise = proposal.promise - self._price(proposal)
        return promise >= self._best.score and self._run.budget.allows(self._last_cost)

    def _price(self, proposal: Proposal) -> float:
        """What its Occam factor and its form's prior take from its evidence, up to a constant."""
        candidate, task, policy = proposal.candidate, self._task, self._run.policy
        if proposal.structure is not None:
            return self._plain_price + proposal.structure[1]
        if not task.priors or is_variational(self._method):
            return 0.0
        form = log_prior_of(candidate.template.kernel, len(task.scales.inputs), policy)
        if len(task.data) > policy.train_exactly_up_to:  # curvatures are rough there, and alike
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
        if self._leader is None:
            self._task = self._task if self._warps is None else self._warps.task()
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
