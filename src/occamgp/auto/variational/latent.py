"""The whole fit under a likelihood that is not Gaussian."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp import parameters
from occamgp.auto.candidate import Candidate
from occamgp.auto.inference import INVALID_KERNEL
from occamgp.auto.methods import Settings
from occamgp.auto.problem import scales_of
from occamgp.auto.ranges import OTHER, Range
from occamgp.auto.resumption import resumed
from occamgp.auto.starts import Starts
from occamgp.auto.structure import StructureSearch
from occamgp.auto.variational.batches import shuffled
from occamgp.auto.variational.bounds import INVERSE_FREE, Remembered
from occamgp.auto.variational.choice import choose
from occamgp.auto.variational.natural import Natural
from occamgp.auto.variational.relaxed import InverseFree
from occamgp.auto.variational.schedule import Schedule
from occamgp.auto.wide import is_wide, tied_inputs
from occamgp.errors import InputError, NumericalError
from occamgp.evidence import Evidence
from occamgp.gp.data import Data, Groups, unmerged
from occamgp.gp.observed import LatentRows
from occamgp.gp.posterior import Posterior
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.parameters import Vector

_FARTHEST_OFFSET = 10.0  # in the likelihood's spreads
_STRUCTURE_ROWS = 20_000
# A structure has paid its penalty on the stand-ins. The bound need only confirm it, by this share.
_CONFIRMING = 1 / 3


@dataclass(frozen=True, kw_only=True, eq=False)
class Learned:
    """What a fit with no Gaussian noise found; the other names are as in `auto.fit.Fitted`.

    Attributes:
        left: The nats that more inducing points seem still to offer, and `allowed` their limit.
        tried: The kernels that were compared, each with its last bound less any penalty.
    """

    kernel: Kernel
    evidence: Evidence
    inducing: int
    jitter: float
    path: str
    left: float
    allowed: float
    cut_short: bool
    at_limits: list[tuple[str, int, bool]]
    tied: list[int]
    tried: list[tuple[Kernel, float]]
    structure: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Latent:
    """The posteriors of the C functions less their `offsets` (C,), and the fitted likelihood."""

    posteriors: list[Posterior]
    offsets: Vector
    likelihood: Likelihood

    def rows(self, kernel: Kernel, data: Data) -> LatentRows:
        likelihood = copy.deepcopy(self.likelihood).to(data.inputs.device)
        seen = likelihood._seen
        return LatentRows(data, kernel, likelihood, (self.offsets - seen.centre) / seen.spread)


def in_random_order(
    inputs: Vector, targets: Vector, seed: int, device: torch.device, *, classes: bool
) -> Data:
    order = shuffled(inputs, targets, seed, classes=classes)
    return unmerged(inputs[order], targets[order], device)


@contextmanager
def _refusing_breakdowns() -> Iterator[None]:
    try:
        yield
    except NumericalError as error:
        raise InputError(
            f"{INVALID_KERNEL[:-1]}, and that log_prob is finite for every value of the function."
        ) from error


class LatentFit:
    """A fit in progress, which can be made to yield its best state at any moment.

    The kernels and the likelihood are copied. `adapt` and `flags` are as in `auto.fit.Fit`.
    """

    def __init__(
        self,
        data: Data,
        categorical: NDArray[np.bool_],
        kernels: list[Kernel],
        likelihood: Likelihood,
        method: str,
        *,
        adapt: bool,
        classes: bool,
        flags: int = 0,
    ) -> None:
        self._data, self._method, self._adapt = data, method, adapt
        self._classes, self._flags = classes, flags
        self._likelihood = copy.deepcopy(likelihood).to(data.inputs.device, torch.float64)
        low, high = self._likelihood._start(data.targets)
        seen, own = self._likelihood._seen, parameters.trainable(self._likelihood)
        self._functions, steps = len(seen.centre), np.zeros(len(seen.centre))
        self._own = [
            Range(OTHER, parameters.flatten(own), low, high),
            Range(OTHER, steps, steps - _FARTHEST_OFFSET, steps + _FARTHEST_OFFSET),
        ]
        self._scales = scales_of(data.inputs.cpu().numpy(), categorical, seen.spread**2, None)
        self._starts = [self._starts_of(kernel) for kernel in kernels]
        self._tried: list[tuple[Schedule, float]] = []  # each with its penalty
        self._structured: tuple[Starts, float, float] | None = None
        self._leader: Schedule | None = None

    def _starts_of(self, kernel: Kernel) -> Starts:
        sample = self._data.sample(_STRUCTURE_ROWS)
        values = self._likelihood._first_sites(sample.targets)[1][:, -1]  # for finding periods
        return Starts(
            kernel, self._scales, replace(sample, targets=values - values.mean()), self._own
        )

    def _observe(self, candidate: Candidate, data: Data, point: Vector) -> LatentRows:
        parameters.assign(candidate.kernel, point)
        parameters.assign(self._likelihood, point[-sum(len(each.usual) for each in self._own) :])
        return LatentRows(data, candidate.kernel, self._likelihood, point[-self._functions :])

    def _bound(self, settings: Settings) -> Natural | InverseFree:
        kind = InverseFree if self._method == INVERSE_FREE else Natural
        return kind(
            self._data, settings, self._observe, functions=self._functions, classes=self._classes
        )

    def _lead(self, schedule: Schedule) -> None:
        self._leader = schedule

    def run(self, settings: Settings) -> tuple[Learned, Latent]:
        with _refusing_breakdowns():
            bound = self._bound(settings)
            found = choose(bound, self._scales, self._starts, self._lead, adapt=self._adapt)
            self._tried = [(schedule, 0.0) for schedule in found]
            found[0].run()
        searches = len(self._starts) > 1 and not self._classes and self._method != INVERSE_FREE
        if searches and not is_wide(self._data, self._scales):
            self._try_structure(found[0], settings)
        return self._result()

    def resume(
        self, settings: Settings, earlier: Latent, tied: list[int], *, train: bool
    ) -> tuple[Learned, Latent]:
        """Go on from an earlier fit, whose kernel is this one's only kernel, with no search."""
        starts, seen = self._starts[0], self._likelihood._seen
        own = parameters.flatten(parameters.trainable(earlier.likelihood))
        own = np.append(own, (earlier.offsets - seen.centre) / seen.spread)
        candidate = resumed(starts, own, tied, train=train)
        count = len(earlier.posteriors[0].inputs)
        self._leader = Schedule(self._bound(settings), candidate, train=train, count=count)
        with _refusing_breakdowns():
            self._leader.run()
        return self._result()

    def salvage(self, settings: Settings) -> tuple[Learned, Latent]:
        """After an interrupt: the best state so far."""
        settings.budget.interrupt()
        self._leader = self._leader or Schedule(self._bound(settings), self._starts[0].first)
        return self._result()

    def _working_data(self, plain: Schedule, seed: int) -> Data:
        """Gaussian stand-ins for the targets at the plain fit, as in reweighted least squares."""
        candidate, sample = plain.candidate, self._data.sample(_STRUCTURE_ROWS)
        observed = self._observe(candidate, sample, candidate.point)
        mean, variance = Remembered.of(observed, plain.salvage().posteriors).marginals(sample)
        sites = observed.sites_at(mean, variance)
        working: tuple[Tensor, Tensor] = self._likelihood._working(sample.targets, mean, *sites)
        values, precisions = (each[:, 0].cpu().numpy() for each in working)
        kept = precisions > 0
        if kept.sum() < len(kept) / 2:
            raise NumericalError("too few rows have a Gaussian stand-in")
        inputs, precisions = sample.inputs.cpu().numpy()[kept], precisions[kept]
        groups = Groups(
            inputs, seed, sample.inputs.device, relative_noise=precisions.mean() / precisions
        )
        return groups.merge(values[kept] - np.average(values[kept], weights=precisions))

    def _try_structure(self, plain: Schedule, settings: Settings) -> None:
        """The search for Gaussian noise proposes a kernel, and the bound decides."""
        try:
            data = self._working_data(plain, settings.seed)
            starts = Starts(plain.candidate.kernel, self._scales, data)
            finder = StructureSearch(data, self._scales, settings.budget, self._flags)
            record = len(settings.budget.climbed)
            found = finder.search(starts, starts.first)
            del settings.budget.climbed[record:]  # those values were of the stand-ins
            if found is None:
                return
            found.candidate.model(data)
            starts, own = (
                self._starts_of(found.candidate.kernel),
                sum(len(r.usual) for r in self._own),
            )
            point = np.append(starts.first.point[:-own], plain.candidate.point[-own:])
            rival = Schedule(plain.bound, starts.first.moved_to(point), count=plain.count)
            gain = rival.run().value - plain.candidate.value
        except NumericalError:
            return
        self._tried.append((rival, penalty := _CONFIRMING * found.penalty))
        if gain > penalty:
            self._leader, self._structured = rival, (starts, gain, penalty)

    def _result(self) -> tuple[Learned, Latent]:
        assert self._leader is not None
        leader, structured = self._leader, self._structured
        best, candidate = leader.salvage(), leader.candidate
        observed = self._observe(candidate, self._data.sample(1), candidate.point)
        starts = self._starts[0] if structured is None else structured[0]
        learned = Learned(
            kernel=candidate.kernel,
            evidence=best.evidence,
            inducing=len(best.posteriors[0].inputs),
            jitter=best.jitter,
            path=observed.tiles.name,
            left=leader.left,
            allowed=leader.bound.allowed,
            cut_short=leader.cut_short,
            at_limits=starts.at_limits(candidate.point),
            tied=tied_inputs(candidate, starts),
            tried=[
                (each.candidate.kernel, each.candidate.value - penalty)
                for each, penalty in self._tried
                if math.isfinite(each.candidate.value)
            ],
            structure=None if structured is None else structured[1:],
        )
        likelihood = copy.deepcopy(self._likelihood).cpu()
        return learned, Latent(best.posteriors, observed.offsets.cpu().numpy(), likelihood)
