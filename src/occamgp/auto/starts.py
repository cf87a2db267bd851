"""Starting values and limits for hyperparameters, in proportion to the data's own scales.

Nothing is standardised. All parameters are logarithms, so a change of units only shifts them.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from occamgp import parameters
from occamgp.auto.candidate import Candidate
from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.base import Columns, Combination, Product
from occamgp.kernels.stationary import check_columns
from occamgp.parameters import Vector

# As multiples of the target's variance, and of each input's standard deviation.
NOISE_FLOOR = 1e-6
_NOISE = (NOISE_FLOOR, 10.0)
_VARIANCE = (1e-8, 1e4)  # any higher, and rounding in K would show beside the noise floor
_LENGTHSCALE = (1e-6, 1e5)
_FIRST_NOISE = 0.1


@dataclass(frozen=True)
class Scales:
    """Each input's standard deviation (D,) and the target's variance; never zero."""

    inputs: Vector
    target: float


def _stationary_parts(kernel: Kernel, scales: Scales) -> Iterator[tuple[Stationary, Scales]]:
    if isinstance(kernel, Stationary):
        yield kernel, scales
    elif isinstance(kernel, Columns):
        seen = kernel.select(torch.from_numpy(scales.inputs)).numpy()
        yield from _stationary_parts(kernel.kernel, Scales(seen, scales.target))
    elif isinstance(kernel, Combination):
        for position, part in enumerate(kernel.children_in_order()):
            # Only the first factor of a product carries the target's units.
            unitless = isinstance(kernel, Product) and position > 0
            yield from _stationary_parts(part, Scales(scales.inputs, 1.0) if unitless else scales)


class Starts:
    """The starting points for one kernel, which is copied and left as it was."""

    def __init__(self, kernel: Kernel, scales: Scales, device: torch.device) -> None:
        kernel = copy.deepcopy(kernel).to(device=device, dtype=torch.float64)
        # For each parameter that has a scale: its log at that scale, limits, and usual start.
        known: dict[int, tuple[Vector, tuple[float, float], Vector]] = {}
        lengthscales = set()
        for position, (part, seen) in enumerate(_stationary_parts(kernel, scales)):
            spread = np.log(seen.inputs)
            if "lengthscale" in part._left_out:
                part.log_lengthscale = nn.Parameter(torch.tensor(spread, device=device))
            check_columns(part, len(spread))
            if part.log_lengthscale.numel() == 1:
                spread = np.array([0.5 * math.log(np.mean(seen.inputs**2))])
            # Equal parts of a sum would stay equal for ever, so each starts shorter than the last.
            usual = spread + 0.5 * math.log(len(seen.inputs)) - min(position, 3)
            level = np.array([math.log(seen.target)])
            known.setdefault(id(part.log_lengthscale), (spread, _LENGTHSCALE, usual))
            known.setdefault(id(part.log_variance), (level, _VARIANCE, level))
            lengthscales.add(id(part.log_lengthscale))
            for name in part._left_out:
                parameter = getattr(part, f"log_{name}")
                parameter.detach().copy_(torch.tensor(known[id(parameter)][2]).view_as(parameter))
            part._left_out = set()

        level = np.array([math.log(scales.target)])
        rows = []
        for parameter in parameters.trainable(kernel):
            given = parameters.flatten([parameter])
            low, high, usual = given - np.inf, given + np.inf, given
            if id(parameter) in known:
                base, limits, usual = known[id(parameter)]
                low, high = base + math.log(limits[0]), base + math.log(limits[1])
            is_length = np.full(len(given), id(parameter) in lengthscales)
            rows.append([given, usual, np.minimum(low, given), np.maximum(high, given), is_length])
        noise = level + math.log(_FIRST_NOISE)
        rows.append([noise, noise, *(level + math.log(limit) for limit in _NOISE), np.zeros(1)])
        given, self._usual, low, high, is_length = map(np.concatenate, zip(*rows, strict=True))
        self._is_length = is_length > 0
        self._has_scale = np.isfinite(low)
        self._given = given
        self.first = Candidate(kernel, given, (low, high))

    def alternatives(self, generator: np.random.Generator, count: int) -> Iterator[Candidate]:
        """Starts after the first: the usual one, then wigglier, smoother and random ones."""
        if not np.allclose(self._usual, self._given):
            yield self.first.moved_to(self._usual)
        planned = [(0.2, 0.1), (0.01, 0.1), (4.0, 0.01)]
        for attempt in range(count):
            if attempt < len(planned):
                stretch, quieter = np.log(planned[attempt])
            else:
                stretch = generator.normal(0.0, 1.2, len(self._usual))
                quieter = generator.uniform(-4.0, 1.0)
            point = self._usual + self._is_length * stretch
            point[-1] += quieter
            yield self.first.moved_to(point)

    def near(self, point: Vector) -> Candidate:
        """A start near another optimum, with lengthscales that had run off brought back.

        Far out, an input has no effect and so no gradient: it could never return by itself.
        """
        point = point.copy()
        lengths = self._is_length
        if lengths.any():
            offsets = (point - self._usual)[lengths]
            point[lengths] -= np.maximum(offsets - max(2.0, offsets.min() + 2.0), 0.0)
        point[:-1] = np.where(self._has_scale, np.minimum(point, self._usual + 5), point)[:-1]
        point[-1] = max(point[-1], self._usual[-1] - 7)
        return self.first.moved_to(point)
