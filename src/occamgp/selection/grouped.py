"""Kernels for rows that come in groups, such as subjects or sites: a mixed model as a GP.

A population's function of the other inputs is shared. Each group adds an intercept, a slope and a
curve of its own, so a new group gets the population's spread.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import f as f_distribution

from occamgp.inference.base import Inference
from occamgp.inference.candidate import Candidate
from occamgp.inference.local import LocalVecchia
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.kernels import Intercepts, Kernel, Linear, Matern32
from occamgp.kernels.base import Sum, parts_of
from occamgp.parameters import Vector
from occamgp.runtime.run import Run
from occamgp.selection.automatic import system_of
from occamgp.selection.occam import NEGLIGIBLE
from occamgp.selection.pilot import Pilot
from occamgp.selection.proposals import Proposal, Trained
from occamgp.selection.ranked import possible_codes, smooth_part
from occamgp.selection.structure import TREND_RANGES, Structure, StructureSearch
from occamgp.selection.tasks import Task, pseudo_task

_SAMPLE, _CHANCE = 20_000, 1e-3  # rows, and how seldom levels would differ so much by chance
_MOST_GROUPINGS = _MOST_SLOPES = 3
_HOPELESS = 30.0, 0.005  # nats, and more for each row, by which a first guess may trail
_ORDERED = 0.6  # the correlation of neighbouring numbers' effects, beyond which they are no codes


def _levels(values: Any) -> tuple[Any, Any]:
    """Each row's level, and each level's number of rows."""
    return np.unique(values, return_inverse=True, return_counts=True)[1:]


def _within(values: Vector, groups: Vector) -> Vector:
    """Less their group's mean."""
    which, counts = _levels(groups)
    return np.asarray(values - (np.bincount(which, values) / counts)[which])


def _chance(values: Vector, groups: Any, numbers: Vector) -> float:
    """That groups would differ so much in level, or in that and the slope of one number."""
    count, inside = int(groups.max()) + 1, _within(values, groups)
    left = [(1, inside @ inside)]
    for each in numbers.T[: _MOST_SLOPES * (len(values) > 3 * count)]:
        x = _within(each, groups)
        slopes = np.bincount(groups, x * inside) ** 2 / (np.bincount(groups, x * x) + 1e-9)
        left.append((2, inside @ inside - slopes.sum()))
    freedoms = np.array([(size * (count - 1), len(values) - size * count) for size, _ in left]).T
    squares = np.array([each for _, each in left]) + 1e-300
    ratios = (values @ values - squares) / freedoms[0] / (squares / freedoms[1])
    return float(f_distribution.sf(ratios, *freedoms).min())


def groupings(task: Task, run: Run) -> list[int]:
    """The categories and whole-number codes whose groups differ, the finest first."""
    some, scales, found = task.proxy.sample(_SAMPLE), task.scales, {}
    inputs, y = some.inputs.cpu().numpy(), some.targets.cpu().numpy()
    for column in [*np.flatnonzero(scales.categorical).tolist(), *possible_codes(task)]:
        which, counts = _levels(inputs[:, column])
        if not run.policy.fewest_groups <= len(counts) <= len(y) / 2:
            continue
        others = inputs[:, [c for c in scales.ordered if c != column][: len(y) // 10]]
        design = np.column_stack(
            [np.ones(len(y)), (others - others.mean(0)) / (others.std(0) + 1e-300)]
        )
        rest = y - design @ np.linalg.lstsq(design, y)[0]
        means = np.bincount(which, rest) / counts
        in_order = means[1:] @ means[:-1] > _ORDERED * (means @ means)
        if _chance(rest, which, design[:, 1:]) < _CHANCE and (
            scales.categorical[column] or not in_order
        ):
            found[column] = len(counts)
    return sorted(found, key=lambda column: -found[column])[:_MOST_GROUPINGS]


def _of_each(group: list[int]) -> Kernel:
    return Intercepts(fixed="variance").on(group)


def _population(task: Task, without: list[int]) -> list[Kernel]:
    inputs = task.data.inputs
    columns = [c for c in range(inputs.shape[1]) if c not in without]
    found = [smooth_part(task, columns).on(columns)] if columns else []
    numbers = [c for c in task.scales.ordered if c not in without]
    if numbers and task.gp.mean.covariance is None:
        found.append(Linear().levelling_off(inputs[:, numbers], TREND_RANGES).on(numbers))
    return found


def main_effects(task: Task, run: Run) -> Iterator[Proposal]:
    """Under a likelihood that has no kernel of ranks: a linear model, and what that leaves out."""
    scales = task.scales
    levelled = [
        *np.flatnonzero(scales.categorical & ~scales.constant).tolist(),
        *possible_codes(task),
    ]
    if np.sum(~scales.constant) < 2 or not 0 < len(levelled) <= run.policy.structure_inputs:
        return
    finest = groupings(task, run)[:1]
    terms = [*_population(task, finest), *(Intercepts().on(c) for c in levelled)]
    starts = task.starts(Sum(terms))
    yield Proposal(starts.shared_out(), starts, _for_many(task, finest, run))


def _for_many(task: Task, groups: list[int], run: Run) -> Inference | None:
    """Inducing points would need one for each group, at a cost of their square for every row."""
    levels = max((len(task.data.inputs[:, each].unique()) for each in groups), default=0)
    many = levels > run.policy.first_inducing and len(task.data) > run.policy.neighbours_from
    return StandInVecchia(task.data, run) if many and StandInVecchia.supports(task.gp) else None


def slopes_of_groups(task: Task, best: Trained, run: Run) -> Iterator[Proposal]:
    """Under any likelihood: the search on Gaussian stand-ins proposes, and the bound decides."""
    if not (groups := groupings(task, run)) or not run.budget.allows(0.0):
        return
    pseudo, recorded = pseudo_task(task, best.inferred, run), len(run.budget.trace)
    found = GroupSearch(pseudo, run).beyond(best.inferred.gp.kernel, groups)
    del run.budget.trace[recorded:]  # those values were of the stand-ins
    if found is not None:
        starts = task.starts(found.candidate.gp.kernel)
        theta = replace(best.inferred.gp, kernel=starts.first.template.kernel).theta
        yield Proposal(starts.first.moved_to(theta), starts, _for_many(task, groups, run))


class GroupSearch(StructureSearch):
    """Under Gaussian noise."""

    def _allowed_work(self) -> float:
        return self._policy.group_work

    def _sloped(self, group: int) -> list[int]:
        """The numbers that vary within groups, the most telling first."""
        some = self._data.sample(_SAMPLE)
        inputs, found = some.inputs.cpu().numpy(), {}
        y = _within(some.targets.cpu().numpy(), inputs[:, group])
        for column in (each for each in self._numeric if each != group):
            x = _within(inputs[:, column], inputs[:, group])
            if x.std() > 0.3 * inputs[:, column].std():
                found[column] = abs(x @ y) / np.linalg.norm(x)
        return sorted(found, key=lambda column: -found[column])[:_MOST_SLOPES]

    def _own_terms(self, group: int, columns: list[int]) -> Iterator[list[Kernel]]:
        """Ways for a group to depart from the population: about the middle, or from the start."""
        inputs, share = self._data.inputs[:, columns], 0.1 * self._scales.target

        def slope(origin: Vector) -> Kernel:
            variance = share / np.square(inputs.cpu().numpy() - origin).mean(axis=0) / len(columns)
            own = Linear(variance=variance, origin=origin).levelling_off(inputs, TREND_RANGES)
            return own.on(columns) * _of_each([group])

        middle, start = (each.cpu().numpy() for each in (inputs.mean(dim=0), inputs.amin(dim=0)))
        yield [slope(middle), Matern32(variance=share).on(columns) * _of_each([group])]
        yield [slope(start), slope(start) * Matern32(fixed="variance").on(columns)]

    def _from(self, terms: list[Kernel]) -> Structure:
        starts = self._task.starts(Sum(terms))
        candidate: Candidate = starts.shared_out()
        self._optimise(candidate, 2 * self._glance)
        penalty = self._price(candidate) if math.isfinite(candidate.value) else 0.0
        return Structure(starts, candidate, penalty=penalty)

    def _first_guesses(self, groups: list[int]) -> Iterator[Structure]:
        for group in groups[:2]:
            shared = [*_population(self._task, [group]), *(Intercepts().on(c) for c in groups)]
            columns = self._sloped(group)
            for own in self._own_terms(group, columns) if columns else [[]]:
                if self._proceed():
                    yield self._from([*shared, *own])

    def _add_treatments(self, group: int) -> None:
        """Slopes for each category that whole groups share, such as a diet.

        The groups' own slopes absorb those at little cost in evidence. The effect would then be
        reported as surely nothing, so these terms need not repay their price.
        """
        inputs = self._data.sample(_SAMPLE).inputs.cpu().numpy()
        treatments = [
            column
            for column in np.flatnonzero(self._scales.categorical).tolist()
            if 1 < len(np.unique(inputs[:, column])) < len(np.unique(inputs[:, group]))
            and np.abs(_within(inputs[:, column], inputs[:, group])).max() < 1e-6
        ]
        slopes = [
            (part, columns)
            for term in self._terms()
            if any(type(part) is Intercepts for part, _ in parts_of(term, self._columns))
            for part, columns in parts_of(term, self._columns)
            if type(part) is Linear
        ]
        if not (treatments and slopes and self._proceed()):
            return
        (slope, columns), before = slopes[0], self._best
        added = (deepcopy(slope).on(columns) * _of_each([c]) for c in treatments[:_MOST_GROUPINGS])
        self._best = replace(before, penalty=math.inf)  # so that any result takes its place
        self._try([*self._terms(), *added])
        if not self._best.candidate.value > before.candidate.value:
            self._best = before

    def propose(self, groups: list[int], lead: Callable[[Candidate], float]) -> Proposal | None:
        """If one has a `lead` over the best model so far."""
        self._budget.report("searching among groups")
        guesses = (each for each in self._first_guesses(groups) if math.isfinite(each.worth))
        hopeless = _HOPELESS[0] + _HOPELESS[1] * len(self._task.data)
        if (first := next(guesses, None)) is None or lead(first.candidate) < -hopeless:
            return None
        found = [first, *guesses]
        self._best, self._plain_price = max(found, key=lambda each: each.worth), 0.0
        self._plain = self._best
        if len(groups) > 1:  # levels that have the same names in each of another's, as if nested
            self._try(
                [*self._terms(), Intercepts(variance=0.1 * self._scales.target).on(groups[:2])]
            )
        self._simplify(last=True)
        self._add_treatments(groups[0])
        best = self._best
        return Proposal(best.candidate, best.starts) if lead(best.candidate) > 0 else None

    def beyond(self, kernel: Kernel, groups: list[int]) -> Proposal | None:
        """One with slopes or curves, if it may beat this kernel."""
        if not self._sloped(groups[0]):
            return None
        rival = self._task.starts(kernel).first
        self._optimise(rival, self._glance)
        needed = rival.value - 3 * self._policy.observation_margin  # the stand-ins favour it
        return self.propose(groups, lambda found: found.value - needed)


def trained_locally(found: Proposal, task: Task, run: Run) -> Proposal:
    """A row's neighbours hold its whole group, so no product with K is needed to train on many."""
    data, policy = task.data, run.policy
    if len(data) <= policy.train_exactly_up_to or system_of(found.candidate.gp, data, policy):
        return found
    fewer = replace(run, policy=replace(policy, local_sample=policy.vecchia_sample))
    LocalVecchia(data, fewer).optimise(found.candidate)
    return replace(found, optimised=True)


def lead(found: Candidate, best: Trained, task: Task, run: Run) -> float:
    """In nats. On many rows both are judged by the neighbours of a sample."""
    if len(task.data) <= run.policy.structure_exactly_up_to:
        return found.value - best.inferred.score + NEGLIGIBLE
    rival = best.proposal.candidate
    return Pilot(task, found, run).evidence() - Pilot(task, rival, run).evidence()
