"""The points from which a GP's hyperparameters are optimised."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from occamgp import parameters
from occamgp.inference.candidate import Candidate
from occamgp.inference.ties import Ties
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.model.priors import Hyperprior
from occamgp.model.scales import Scales
from occamgp.parameters import LENGTHSCALE, NOISE, OTHER, VARIANCE, ParameterRange, Vector
from occamgp.selection.ranges import PROPOSALS, fit_to_data
from occamgp.selection.time_ranges import TimeScales

_PERIOD_STEP = 0.1  # cycles by which an optimiser's unit step shifts the last season


class Starts:
    """The starting points for a GP with one kernel, which is copied and left as it was.

    Attributes:
        usual: (P,) the start that suits the data's scales.
        roles, columns: (P,) what each parameter is, and of which input; -1 if of none.
        is_length: (P,) which are lengthscales that may move.
    """

    def __init__(self, gp: GP, scales: Scales, data: Dataset, *, priors: bool = False) -> None:
        kernel = copy.deepcopy(gp.kernel).to(device=data.inputs.device, dtype=torch.float64)
        in_time = TimeScales.of(kernel, scales, data)
        known, ranges = fit_to_data(kernel, scales, data, in_time), []
        for parameter in parameters.trainable(kernel):
            value = parameters.flatten([parameter])
            ranges.append(
                known.get(
                    id(parameter), ParameterRange(OTHER, value, value - np.inf, value + np.inf)
                )
            )
        ranges += [*gp.likelihood.parameter_ranges(scales.target), *gp.mean.parameter_ranges()]
        if in_time is not None:
            ranges = [in_time.for_noise(each) if each.role == NOISE else each for each in ranges]
        self.usual = np.concatenate([each.usual for each in ranges])
        self.roles = np.concatenate([np.full(len(each.usual), each.role) for each in ranges])
        self.columns = np.concatenate(
            [np.full(len(r.usual), -1) if r.columns is None else r.columns for r in ranges]
        )
        given = parameters.flatten(parameters.trainable(kernel))
        self._given = np.append(given, self.usual[len(given) :])
        low = np.minimum(np.concatenate([each.low for each in ranges]), self._given)
        high = np.maximum(np.concatenate([each.high for each in ranges]), self._given)
        self.is_length = (self.roles == LENGTHSCALE) & (low < high)
        self._proposals = np.hstack(
            [
                np.tile(r.usual, (PROPOSALS, 1)) if r.proposals is None else r.proposals
                for r in ranges
            ]
        )
        # Over many cycles the evidence is far more sensitive to a period than to anything else.
        spans = np.concatenate([0 * r.usual if r.spans is None else r.spans for r in ranges])
        ties = None
        if spans.any():
            steps = 1 / np.maximum(1.0, spans * np.exp(-self._given * (spans > 0)) / _PERIOD_STEP)
            ties = Ties(np.arange(len(spans)), self._given, steps)
        prior = Hyperprior.of(ranges) if priors else None
        self.first = Candidate(replace(gp, kernel=kernel), self._given, (low, high), ties, prior)

    def other_periods(self) -> list[Candidate]:
        """The usual start with each further proposal, if the kernel has periods to find."""
        changed = [point for point in self._proposals if (point != self.usual).any()]
        return [self.first.moved_to(point) for point in changed]

    def stretched(self, lengthscales: float | Vector, noise: float) -> Candidate:
        """The usual start, with these logarithms added."""
        point = self.usual.copy()
        point[self.is_length] += lengthscales
        point[-1] += noise
        return self.first.moved_to(point)

    def likeliest(self, noise: float) -> Candidate:
        """The prior's centre, but for the usual noise with this logarithm added."""
        assert self.first.prior is not None
        return self.first.moved_to(np.append(self.first.prior.centre[:-1], self.usual[-1] + noise))

    def shared_out(self) -> Candidate:
        """The given start, with variances that would each explain the target divided among them."""
        is_whole = (self.roles == VARIANCE) & (self._given == self.usual)
        return self.first.moved_to(self._given - math.log(max(1, is_whole.sum())) * is_whole)

    def mostly_noise(self) -> Candidate:
        """The usual start, with nine tenths of the kernel's variance given to the noise."""
        point = self.usual - math.log(10) * (self.roles == VARIANCE)
        return self.first.moved_to(point + math.log(9) * (self.roles == NOISE))

    def alternatives(self, generator: np.random.Generator, count: int) -> Iterator[Candidate]:
        """Starts after the first: the usual one, then wigglier, smoother and random ones."""
        if not np.allclose(self.usual, self._given):
            yield self.first.moved_to(self.usual)
        planned = [(0.2, 0.1), (0.01, 0.1), (4.0, 0.01)]
        for attempt in range(count):
            if attempt < len(planned):
                yield self.stretched(*np.log(planned[attempt]))
            else:
                stretch = generator.normal(0.0, 1.2, int(self.is_length.sum()))
                yield self.stretched(stretch, generator.uniform(-4.0, 1.0))

    def near(self, point: Vector) -> Candidate:
        """A start near another optimum, with lengthscales that had run off brought back.

        Far out, an input has no effect and so no gradient: it could never return by itself.
        """
        point = point.copy()
        lengths = self.is_length
        if lengths.any():
            offsets = (point - self.usual)[lengths]
            point[lengths] -= np.maximum(offsets - max(2.0, offsets.min() + 2.0), 0.0)
        has_scale = lengths | (self.roles == VARIANCE)
        point = np.where(has_scale, np.minimum(point, self.usual + 5), point)
        point[-1] = max(point[-1], self.usual[-1] - 7)
        return self.first.moved_to(point)

    def revived(self, point: Vector) -> Vector | None:
        """The point of `near`, if any lengthscale had run off."""
        near = self.near(point).point
        return near if np.abs(near - point)[self.is_length].max(initial=0.0) > 1 else None

    def at_limits(self, point: Vector) -> list[tuple[str, int, bool]]:
        """(role, input column, whether it is the upper one) of each parameter at a limit."""
        low, high = self.first.bounds
        reached = (np.minimum(point - low, high - point) < 0.01) & (low < high)
        return [
            (str(self.roles[i]), int(self.columns[i]), bool(high[i] - point[i] < 0.01))
            for i in np.flatnonzero(reached & (self.roles != OTHER))
        ]
