"""The whole fit: search, train the promising candidates on a bound, and keep the best."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from occamgp.auto import inference
from occamgp.auto.candidate import Candidate
from occamgp.auto.large import search, searched_rows
from occamgp.auto.methods import Conclusion, Method, Settings
from occamgp.auto.problem import Scales
from occamgp.auto.resumption import Earlier
from occamgp.auto.starts import Starts
from occamgp.auto.structure import Structure, StructureSearch
from occamgp.auto.variational.bounds import INVERSE_FREE, SVGP
from occamgp.auto.variational.choice import choose
from occamgp.auto.variational.gaussian import Variational, bound_for
from occamgp.auto.variational.schedule import Schedule
from occamgp.auto.wide import is_wide, selection_threshold, tied_inputs
from occamgp.errors import InputError, NumericalError
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.kernels import Kernel
from occamgp.parameters import Vector

_MOST_TRAINED = 5
# A fit to at least this many rows, gaining under these nats per row, leaves this share as noise.
_ENOUGH_ROWS, _SLIGHT_GAIN, _NOISE_SHARE = 50, 0.1, 0.8


@dataclass(frozen=True)
class Fitted:
    """One candidate's result.

    Attributes:
        noise_raised: Whether rounding forced the noise upwards.
        at_limits: As `Starts.at_limits`.
        tied: The inputs that share a lengthscale.
        only_noise: The evidence of a model with no function.
        luck: The nats that the kernel's free parameters seldom gain on pure noise.
        structure: The nats that its structure gained in the search, and the penalty for it.
        brackets: Those of `Budget.brackets` that are its own.
    """

    candidate: Candidate
    kernel: Kernel
    noise_variance: float
    noise_shape: Vector
    conclusion: Conclusion
    path: str
    cut_short: bool
    noise_raised: bool
    at_limits: list[tuple[str, int, bool]]
    tied: list[int]
    only_noise: float
    luck: float
    structure: tuple[float, float] | None
    brackets: list[tuple[float, float, float]]

    @property
    def score(self) -> float:
        """The estimate less any known uncertainty, or else the lower bound; less the penalty."""
        evidence = self.conclusion.evidence
        cautious = evidence.estimate - np.nan_to_num(evidence.stderr)
        return float(np.fmax(cautious, evidence.lower)) - (
            self.structure[1] if self.structure else 0.0
        )


class Fit:
    """A fit in progress, which can be made to yield its best state at any moment.

    With `adapt` the kernels are plain stationary ones, whose inputs may be compressed or tied.
    Given several, it also searches for structure; the last `flags` inputs only mark gaps.

    Attributes:
        results: One per candidate trained.
    """

    def __init__(
        self,
        data: Data,
        scales: Scales,
        kernels: list[Kernel],
        method: str,
        settings: Settings,
        *,
        adapt: bool,
        flags: int = 0,
    ) -> None:
        self._data, self._name, self._settings = replace(data, room=settings.room), method, settings
        self._scales, self._adapt, self._flags = scales, adapt, flags
        self._starts = [Starts(kernel, scales, data) for kernel in kernels]
        self._leader = self._starts[0].first
        self._structure: Structure | None = None
        self._method: Method | None = None
        self.results: dict[int, Fitted] = {}

    def _structured(self, plain: Candidate) -> Structure | None:
        if len(self._starts) == 1 or is_wide(data := searched_rows(self._data), self._scales):
            return None
        finder = StructureSearch(data, self._scales, self._settings.budget, self._flags)
        return finder.search(self._starts[0], plain)

    def _run_variationally(self) -> Fitted:
        """These methods search on their own bound, and so never take a product with all of K."""

        def lead(schedule: Schedule) -> None:
            self._leader = schedule.candidate
            self._method = Variational(self._name, self._settings, schedule)

        bound = bound_for(self._name, self._data, self._settings)
        try:
            choose(bound, self._scales, self._starts, lead, adapt=self._adapt)
        except NumericalError:
            self._lead(self._starts[0].first)  # which `_finish` gives more noise
        self._finish(0, train=True)
        if self._name != INVERSE_FREE:  # the search for structure factorises
            self._structure = self._structured(self._leader.moved_to(self._leader.point))
        if self._structure is not None:
            self._lead(self._structure.candidate)
            self._finish(1, train=True)
        return self.best()

    def run(self) -> Fitted:
        if inference.is_large(self._data) and inference.needs_svgp(
            self._name, self._leader.model(self._data)
        ):
            self._name = SVGP
        if self._name in inference.VARIATIONAL:
            return self._run_variationally()
        data, budget = self._data, self._settings.budget
        ranked = search(
            data, self._scales, self._starts, self._settings, self._lead, adapt=self._adapt
        )
        last_cost, plain = 0.0, ranked[0][1]
        self._structure = self._structured(plain)
        if self._structure is not None:
            ranked.insert(0, (math.inf, self._structure.candidate))
        for number, (promise, candidate) in enumerate(ranked[:_MOST_TRAINED]):
            if self.results and (promise < self.best().score or not budget.allows(last_cost)):
                break
            before = budget.spent
            self._lead(candidate)
            self._finish(number, train=True)
            last_cost = budget.spent - before
        if self._interpolates_noise() and budget.allows(last_cost):
            self._call_it_noise(plain if self._structure else self._leader)
        return self.best()

    def _only_noise(self, model: Model) -> float:
        """The better of the fitted noises alone and, unless they are known, one common noise."""
        noise, rows = model.noise, self._data.rows
        fitted = model.evidence(float((model.targets**2 / noise).sum()), float(noise.log().sum()))
        common = -0.5 * rows * (math.log(2 * math.pi * self._scales.target) + 1)
        return fitted if self._scales.known_noise is not None else max(fitted, common)

    def _luck(self, candidate: Candidate, starts: Starts) -> float:
        free = candidate.free_in_kernel
        # Beside the variance and the shared lengthscale, each was picked from among many.
        picked = free - 2 if tied_inputs(candidate, starts) else 0
        return 5.0 + free + picked * (selection_threshold(self._scales) - 1)

    def _interpolates_noise(self) -> bool:
        """With short enough lengthscales a kernel is noise too, and by luck it often wins."""
        best, data, scales = self.best(), self._data, self._scales
        if not self._adapt or data.noise_form.size or scales.known_noise is not None:
            return False
        if not data.targets.any():  # a constant has no variance to call noise
            return False
        slight = best.score - best.only_noise < min(best.luck, _SLIGHT_GAIN * len(data))
        return slight and len(data) >= _ENOUGH_ROWS and best.noise_variance < 0.5 * scales.target

    def _call_it_noise(self, plain: Candidate) -> None:
        candidate, number = plain.moved_to(self._starts[0].usual), _MOST_TRAINED
        low, high = candidate.bounds
        low = np.append(low[:-1], math.log(_NOISE_SHARE * self._scales.target))
        self._lead(replace(candidate, point=np.maximum(candidate.point, low), bounds=(low, high)))
        self._finish(number, train=True)
        if number in self.results:
            self.results = {number: self.results[number]}

    def resume(self, earlier: Earlier, *, train: bool) -> Fitted:
        """Go on from an earlier fit's kernel, which is this one's only kernel, with no search."""
        self._leader = earlier.candidate(self._starts[0], train=train)
        self._method = earlier.method(
            self._name, self._leader.model(self._data), self._settings, train=train
        )
        self._finish(0, train=train)
        return self.best()

    def salvage(self) -> Fitted:
        """After an interrupt: the best result, concluding the leading candidate if need be."""
        self._settings.budget.interrupt()
        if not self.results:
            self._finish(0, train=False)
        return self.best()

    def best(self) -> Fitted:
        return max(self.results.values(), key=lambda result: result.score)

    def stop_reason(self) -> str:
        best, settings = self.best(), self._settings
        within = best.conclusion.gap <= settings.allowed(self._data)
        return settings.budget.stop_reason(finished=within and not best.cut_short)

    def _lead(self, candidate: Candidate) -> None:
        self._leader, self._method = candidate, None

    def _finish(self, number: int, *, train: bool) -> None:
        """Train and conclude the leader, with more noise if rounding defeats the algebra."""
        candidate, data, raised = self._leader, self._data, False
        budget, starts, structure = self._settings.budget, self._starts[0], None
        if self._structure is not None and candidate is self._structure.candidate:
            starts, structure = (
                self._structure.starts,
                (self._structure.gain, self._structure.penalty),
            )
        recorded = 0 if self._name in inference.VARIATIONAL else len(budget.brackets)
        while True:
            try:
                if self._method is None:
                    self._method = inference.choose_method(
                        self._name, candidate.model(data), self._settings, to_train=train
                    )
                if train:
                    self._method.train(candidate, data)
                model, cut_short = candidate.model(data), self._method.cut_short
                for conclusion in inference.conclusions(self._name, self._method, model):
                    budget.record_bracket(conclusion.evidence.lower, conclusion.evidence.upper)
                    self.results[number] = Fitted(
                        candidate=candidate,
                        kernel=copy.deepcopy(candidate.kernel),
                        noise_variance=model.noise_variance,
                        noise_shape=model.noise_shape.copy(),
                        conclusion=conclusion,
                        path=model.tiles.name,
                        cut_short=cut_short,
                        noise_raised=raised,
                        at_limits=starts.at_limits(candidate.point),
                        tied=tied_inputs(candidate, starts),
                        only_noise=self._only_noise(model),
                        luck=self._luck(candidate, starts),
                        structure=structure,
                        brackets=budget.brackets[recorded:],
                    )
                return
            except NumericalError as error:
                low, high = candidate.bounds
                if candidate.point[-1] >= high[-1]:
                    if self.results:
                        return
                    raise InputError(inference.INVALID_KERNEL) from error
                candidate.point, low = candidate.point.copy(), low.copy()
                candidate.point[-1] = low[-1] = min(candidate.point[-1] + math.log(10), high[-1])
                candidate.bounds, raised = (low, high), True
