"""The whole fit: search, train the promising candidates on a bound, and keep the best."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from occamgp.auto import inference
from occamgp.auto.budget import BOUNDED_EFFORT, TOLERANCE
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods import Conclusion, Method, Settings
from occamgp.auto.pilot import search
from occamgp.auto.problem import Scales
from occamgp.auto.starts import Starts
from occamgp.auto.wide import selection_threshold, tied_inputs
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
    """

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

    @property
    def score(self) -> float:
        """The estimate, less its uncertainty; the lower bound if that is all there is."""
        evidence = self.conclusion.evidence
        cautious = evidence.estimate - evidence.stderr
        return evidence.lower if math.isnan(cautious) else max(cautious, evidence.lower)


class Fit:
    """A fit in progress, which can be made to yield its best state at any moment.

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
    ) -> None:
        self._data, self._name, self._settings = data, method, settings
        self._scales, self._adapt = scales, adapt
        self._starts = [Starts(kernel, scales, data) for kernel in kernels]
        self._leader = self._starts[0].first
        self._method: Method | None = None
        self.results: dict[int, Fitted] = {}

    def run(self) -> Fitted:
        data, budget = self._data, self._settings.budget
        ranked = search(
            data, self._scales, self._starts, self._settings, self._lead, adapt=self._adapt
        )
        last_cost = 0.0
        for number, (promise, candidate) in enumerate(ranked[:_MOST_TRAINED]):
            if self.results and (promise < self.best().score or not budget.allows(last_cost)):
                break
            before = budget.spent
            self._lead(candidate)
            self._finish(number, train=True)
            last_cost = budget.spent - before
        if self._interpolates_noise() and budget.allows(last_cost):
            self._call_it_noise()
        return self.best()

    def _only_noise(self, model: Model) -> float:
        """The better of the fitted noises alone and, unless they are known, one common noise."""
        noise, rows = model.noise, self._data.rows
        fitted = model.evidence(float((model.targets**2 / noise).sum()), float(noise.log().sum()))
        common = -0.5 * rows * (math.log(2 * math.pi * self._scales.target) + 1)
        return fitted if self._scales.known_noise is not None else max(fitted, common)

    def _luck(self, candidate: Candidate) -> float:
        free = candidate.free_in_kernel
        # Beside the variance and the shared lengthscale, each was picked from among many.
        picked = free - 2 if tied_inputs(candidate, self._starts[0]) else 0
        return 5.0 + free + picked * (selection_threshold(self._scales) - 1)

    def _interpolates_noise(self) -> bool:
        """With short enough lengthscales a kernel is noise too, and by luck it often wins."""
        best, data, scales = self.best(), self._data, self._scales
        if not self._adapt or data.noise_form.size or scales.known_noise is not None:
            return False
        slight = best.score - best.only_noise < min(best.luck, _SLIGHT_GAIN * len(data))
        return slight and len(data) >= _ENOUGH_ROWS and best.noise_variance < 0.5 * scales.target

    def _call_it_noise(self) -> None:
        candidate, number = self._leader.moved_to(self._starts[0].usual), _MOST_TRAINED
        low, high = candidate.bounds
        low = np.append(low[:-1], math.log(_NOISE_SHARE * self._scales.target))
        self._lead(replace(candidate, point=np.maximum(candidate.point, low), bounds=(low, high)))
        self._finish(number, train=True)
        if number in self.results:
            self.results = {number: self.results[number]}

    def salvage(self) -> Fitted:
        """After an interrupt: the best result, concluding the leading candidate if need be."""
        self._settings.budget.interrupt()
        if not self.results:
            self._finish(0, train=False)
        return self.best()

    def best(self) -> Fitted:
        return max(self.results.values(), key=lambda result: result.score)

    def stop_reason(self) -> str:
        settings = self._settings
        if settings.budget.refusal not in (None, BOUNDED_EFFORT):
            return str(settings.budget.refusal)
        best = self.best()
        within = best.conclusion.gap <= settings.allowed(self._data)
        return TOLERANCE if within and not best.cut_short else BOUNDED_EFFORT

    def _lead(self, candidate: Candidate) -> None:
        self._leader, self._method = candidate, None

    def _finish(self, number: int, *, train: bool) -> None:
        """Train and conclude the leader, with more noise if rounding defeats the algebra."""
        candidate, data, raised = self._leader, self._data, False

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
                    self.results[number] = Fitted(
                        kernel=copy.deepcopy(candidate.kernel),
                        noise_variance=model.noise_variance,
                        noise_shape=model.noise_shape.copy(),
                        conclusion=conclusion,
                        path=model.tiles.name,
                        cut_short=cut_short,
                        noise_raised=raised,
                        at_limits=self._starts[0].at_limits(candidate.point),
                        tied=tied_inputs(candidate, self._starts[0]),
                        only_noise=self._only_noise(model),
                        luck=self._luck(candidate),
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
