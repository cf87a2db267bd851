"""The posterior over kernels and their hyperparameters: a mixture, and the integrated evidence.

Each kernel's hyperparameters are sampled by importance, starting from Laplace's approximation at
its modes. With more rows there are fewer draws, as the posterior is nearer to that guess. Then the
mixture gives way to the mode, and the integrated evidence to Laplace's.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, ndtri, softmax

from occamgp.algebra.batched import Evidences
from occamgp.algebra.posterior import Component
from occamgp.errors import NumericalError
from occamgp.inference import costs
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.exact import Exact
from occamgp.inference.methods import EXACT, METHODS
from occamgp.inference.state_space import StateSpace
from occamgp.kernels.base import Kernel
from occamgp.kernels.text import unparse
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.importance import ImportanceSampler, resampled, tempered
from occamgp.parameters import Vector
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.selection.occam import NEGLIGIBLE, Mode, log_prior_of, measure_curvature, occam_penalty
from occamgp.selection.proposals import Proposal, Trained
from occamgp.selection.tasks import Task

_CALL = 8e7  # the work of setting up one evaluation that is not batched


@dataclass(frozen=True, kw_only=True, eq=False)
class Average:
    """Attributes:
    components: Empty where the mode alone predicts.
    gain, stderr: The integrated evidence less that at the mode, and the error of that, in nats.
    kernels: Each that has a part in it, with its posterior probability.
    """

    components: list[Component]
    gain: float
    stderr: float
    kernels: list[tuple[Kernel, float]]


def share_of_draws(rows: int, policy: Policy) -> float:
    """The weight that the mixture gives to sampled settings; the rest goes to the mode."""
    return float(np.interp(math.log(rows), np.log(policy.averaging_fades), [1.0, 0.0]))


def shifted(data: Dataset, origin: GP, gp: GP) -> Dataset:
    """From targets less the mean of `origin`, those less the mean of `gp`."""
    return replace(
        data, targets=data.targets - float(gp.mean.constant[0] - origin.mean.constant[0])
    )


class _Family:
    """One kernel, with the `modes` that were found for it."""

    def __init__(self, candidate: Candidate, mode: Mode, log_prior: float) -> None:
        self.candidate, self.modes, self.log_prior = candidate, [mode], log_prior
        self.guess = candidate.value + mode.log_occam_factor + log_prior
        self._constants = np.empty((2, 0))

    def _thetas(self, points: Vector) -> Vector:
        free = np.tile(self.candidate.free_point, (len(points), 1))
        free[:, self.modes[0].active], ties = points, self.candidate.ties
        return free if ties is None else ties.expand(free)

    def _log_joint(self, points: Vector) -> Vector:
        mode, found = self.modes[0], np.zeros((3, len(points)))
        inside = ((mode.low <= points) & (points <= mode.high)).all(axis=1)
        found[0] = -np.inf
        if inside.any():
            found[:, inside] = self._evidences(self._thetas(points[inside]))
        self._constants = np.hstack([self._constants, found[1:]])
        return np.asarray(
            found[0] + mode.prior.log_ratio(points) + mode.log_normaliser + self.log_prior
        )

    def start(self, task: Task, run: Run) -> None:
        gp, size = self.candidate.template, len(self.modes[0].point)
        # A mean that has a covariance of its own already allows for its constant's error.
        spread = task.scales.target * (gp.mean.has_constant and gp.mean.covariance is None)
        self._evidences = Evidences(gp, task.data, spread, run.policy)
        self.sampler = ImportanceSampler(
            self._log_joint, size, np.random.default_rng([run.seed, 5])
        )
        if (system := self._evidences.system) is not None:
            self.cost = max(
                costs.filtering(system), run.policy.averaging_work / run.policy.series_draws
            )
            return
        # The cost sets the number of draws, which a constant input should not change.
        varying = int(np.sum(~task.scales.constant))
        one = costs.cholesky_with(self.candidate.model(task.data), varying)
        self.cost = 3 * one + 1e6 if self._evidences.is_batched else one + _CALL

    @property
    def log_integral(self) -> float:
        return self.sampler.log_integral if len(self.sampler.points) else -math.inf

    def draw(self, count: int) -> None:
        if len(self.sampler.points):
            self.sampler.draw_adapted(count)
            return
        if count >= 32:  # a few from the prior, in case the modes mislead
            self.sampler.draw(
                self.modes[0].prior.centre, self.modes[0].prior.covariance(), count // 6
            )
        for mode in reversed(self.modes):
            self.sampler.draw(mode.point, mode.root @ mode.root.T, 1 + count // len(self.modes))

    def components(self, weight: float, count: int, task: Task, run: Run) -> Iterator[Component]:
        """So many with this weight in all, less any that rounding defeats."""
        for gp in self._settings(count):
            data, system = shifted(task.data, task.gp, gp), self._evidences.system
            inference = Exact(data, run) if system is None else StateSpace(data, run, system)
            with suppress(NumericalError):
                yield component_of(weight / count, inference.infer(gp))

    def _settings(self, count: int) -> Iterator[GP]:
        """Equally likely ones. They are spread evenly over the noise, which matters most."""
        points = self.sampler.points
        order = np.argsort(points[:, -1], kind="stable")
        chosen = order[resampled(tempered(self.sampler.log_weights, count)[order], count)]
        scores = ndtri((np.arange(count) + 0.5) / count)[np.argsort(np.arange(count) * 0.618 % 1)]
        moves = self._constants[0, chosen] + self._constants[1, chosen] * scores
        for theta, move in zip(self._thetas(points[chosen]), moves, strict=True):
            gp = self.candidate.template.at(theta)
            yield replace(gp, mean=gp.mean.centred_on(gp.mean.constant + move))


def _families(
    task: Task, proposals: Sequence[Proposal], best: Proposal, policy: Policy, *, searched: bool
) -> list[_Family]:
    """Those that may matter, the first of which has the `best` proposal."""
    found: dict[tuple[object, ...], _Family] = {}
    inputs = len(task.scales.inputs)
    for candidate in (each.candidate for each in dict.fromkeys([best, *proposals])):
        kernel = candidate.template.kernel
        measure_curvature(candidate, task.data, policy)
        if not math.isfinite(candidate.value) or (mode := Mode.of(candidate)) is None:
            continue
        key = unparse(kernel, list(map(str, range(inputs)))), candidate.compressed
        if key not in found:
            found[key] = _Family(candidate, mode, searched * log_prior_of(kernel, inputs, policy))
        elif candidate.ties is found[key].candidate.ties and np.array_equal(
            mode.active, found[key].modes[0].active
        ):
            found[key].modes.append(mode)
    top = max((each.guess for each in found.values()), default=0.0)
    return [each for i, each in enumerate(found.values()) if not i or each.guess > top - NEGLIGIBLE]


def _sampled(families: list[_Family], task: Task, run: Run) -> list[_Family]:
    """Those that have draws. Each round shares its work out by the probabilities so far."""
    policy, rounds = run.policy, run.policy.averaging_rounds
    # Past the batched sizes a draw is dear, Laplace's guess is good and few components are kept.
    rows = max(len(task.data), 100)
    work = policy.averaging_work * math.sqrt(min(rows, policy.batched_up_to**2 / rows) / 100)
    for each in families:
        each.start(task, run)
    logs = np.array([each.guess for each in families]) / 2  # which hedges against their errors
    for _ in range(rounds):
        for each, share in zip(families, softmax(logs), strict=True):
            count = int(share * np.clip(work / each.cost, *policy.draws) / rounds)
            if count >= 4 and run.budget.take(count * each.cost, final=True):
                each.draw(count)
        families = [each for each in families if math.isfinite(each.log_integral)]
        if not families:
            break
        logs = np.array([each.log_integral for each in families]) / 1.5
    return families


def component_of(weight: float, inferred: Inferred) -> Component:
    (posterior,), value = inferred.posterior.functions, inferred.evidence.estimate
    return Component(weight=weight, gp=inferred.gp, posterior=posterior, evidence=value)


def normalised(components: list[Component]) -> list[Component]:
    total = sum(each.weight for each in components)
    return [replace(each, weight=each.weight / total) for each in components]


def at_the_mode(task: Task, best: Trained, run: Run, *, searched: bool) -> Average:
    """By Laplace's approximation, with a curvature that may err by a nat for each parameter."""
    candidate, kernel = best.proposal.candidate, best.inferred.gp.kernel
    if not METHODS.get(best.inferred.evidence.method, Inference).factorises:
        candidate = replace(candidate, curvature=None)
    gain = searched * log_prior_of(kernel, len(task.scales.inputs), run.policy)
    gain -= occam_penalty(candidate, task.data.rows)
    stderr = math.sqrt(len(candidate.free_point))
    return Average(components=[], gain=gain, stderr=stderr, kernels=[(kernel, 1.0)])


def average(
    task: Task, proposals: Sequence[Proposal], best: Trained, run: Run, *, searched: bool
) -> Average:
    """`searched` says whether the kernel's form was the fit's own choice, and so has a prior."""
    mode, policy, share = (
        at_the_mode(task, best, run, searched=searched),
        run.policy,
        share_of_draws(len(task.data), run.policy),
    )
    if not (
        share and task.priors and best.inferred.evidence.method in EXACT and task.data.targets.any()
    ):
        return mode
    families = _families(task, proposals, best.proposal, policy, searched=searched)
    if not families or not len(families[0].modes[0].point):
        return mode
    run.budget.report("averaging over the hyperparameters")
    if not (families := _sampled(families, task, run)):
        return mode
    logs = np.array([each.log_integral for each in families])
    count = int(np.clip(policy.components[1] * 100 / len(task.data), *policy.components))
    if best.inferred.evidence.method == StateSpace.name:
        count = policy.series_components
    counts = np.bincount(resampled(shares := softmax(logs), count), minlength=len(families))
    components = [
        found
        for each, own, probability in zip(families, counts, shares, strict=True)
        for found in each.components(share * probability, own, task, run)
    ]
    components += [component_of(1 - share, best.inferred)] * (share < 1)
    error = float(np.linalg.norm(shares * [each.sampler.stderr for each in families]))
    gain = float(logsumexp(logs)) - best.inferred.evidence.estimate
    return Average(
        components=normalised(components),
        gain=share * gain + (1 - share) * mode.gain,
        stderr=share * error + (1 - share) * mode.stderr,
        kernels=[
            (each.candidate.gp.kernel, float(p)) for each, p in zip(families, shares, strict=True)
        ],
    )
