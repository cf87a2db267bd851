"""The points from which a kernel's hyperparameters are climbed."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from occamgp import parameters
from occamgp.auto.candidate import Candidate
from occamgp.auto.problem import Scales
from occamgp.auto.ranges import (
    LENGTHSCALE,
    OTHER,
    PROPOSALS,
    VARIANCE,
    Range,
    fit_to_data,
    noise_ranges,
)
from occamgp.auto.restraints import Ties
from occamgp.gp.data import Data
from occamgp.kernels import Kernel
from occamgp.parameters import Vector

_PERIOD_STEP = 0.1  # cycles by which an optimiser's unit step shifts the last season


class Starts:
    """The starting points for one kernel, which is copied and left as it was.

    The kernel's parameters are followed by the noise's, or by those of the `own` ranges.

    Attributes:
        usual: (P,) the start that suits the data's scales.
        roles, columns: (P,) what each parameter is, and of which input; -1 if of none.
        is_length: (P,) which are lengthscales that may move.
    """

    def __init__(
        self, kernel: Kernel, scales: Scales, data: Data, own: list[Range] | None = None
    ) -> None:
        kernel = copy.deepcopy(kernel).to(device=data.inputs.device, dtype=torch.float64)
        known, ranges = fit_to_data(kernel, scales, data), []
        for parameter in parameters.trainable(kernel):
            value = parameters.flatten([parameter])
            ranges.append(
                known.get(id(parameter), Range(OTHER, value, value - np.inf, value + np.inf))
            )
        ranges += noise_ranges(data.noise_form, scales) if own is None else own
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
        self.first = Candidate(kernel, self._given, (low, high), ties)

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

    def at_limits(self, point: Vector) -> list[tuple[str, int, bool]]:
        """(role, input column, whether it is the upper one) of each parameter at a limit."""
        low, high = self.first.bounds
        reached = (np.minimum(point - low, high - point) < 0.01) & (low < high)
        return [
            (str(self.roles[i]), int(self.columns[i]), bool(high[i] - point[i] < 0.01))
            for i in np.flatnonzero(reached & (self.roles != OTHER))
        ]
