"""Starting values and limits for hyperparameters, in proportion to the data's own scales.

Nothing is standardised. All parameters are logarithms, so a change of units only shifts them.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from occamgp import parameters
from occamgp.auto.candidate import Candidate
from occamgp.auto.problem import NOISE_FLOOR, Scales
from occamgp.gp.data import Data
from occamgp.gp.noise import NoiseForm
from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.base import Columns, Combination, Product
from occamgp.kernels.stationary import check_columns
from occamgp.parameters import Vector

# As multiples of the target's variance, and of each input's spread.
_NOISE = (NOISE_FLOOR, 10.0)
_VARIANCE = (1e-8, 1e4)  # any higher, and rounding in K would show beside the noise floor
_LENGTHSCALE = (1e-6, 1e5)
_FIRST_NOISE = 0.1
_NO_EFFECT = 1e30  # the lengthscale of a constant input, of which the data say nothing
_LARGEST_CURVE = 30.0  # coefficient in the log noise

LENGTHSCALE, VARIANCE, NOISE, OTHER = "lengthscale", "kernel variance", "noise variance", ""


@dataclass(frozen=True)
class _Range:
    """Some parameters' usual start and limits; `columns` is the input that each is of, or -1."""

    role: str
    usual: Vector
    low: Vector
    high: Vector
    columns: NDArray[np.intp] | None = None


def _around(role: str, scale: float, usual: float, limits: tuple[float, float]) -> _Range:
    return _Range(role, *(np.log([scale * each]) for each in (usual, *limits)))


def _stationary_parts(
    kernel: Kernel, columns: NDArray[np.intp], variance: float
) -> Iterator[tuple[Stationary, NDArray[np.intp], float]]:
    """Each with the input columns that it sees, and the scale of its variance."""
    if isinstance(kernel, Stationary):
        yield kernel, columns, variance
    elif isinstance(kernel, Columns):
        seen = kernel.select(torch.from_numpy(columns)).numpy()
        yield from _stationary_parts(kernel.kernel, seen, variance)
    elif isinstance(kernel, Combination):
        for position, part in enumerate(kernel.children_in_order()):
            # Only the first factor of a product carries the target's units.
            unitless = isinstance(kernel, Product) and position > 0
            yield from _stationary_parts(part, columns, 1.0 if unitless else variance)


def _lengthscales(
    part: Stationary, columns: NDArray[np.intp], scales: Scales, position: int
) -> _Range:
    spread, widest = scales.inputs[columns], scales.widest[columns]
    constant = scales.constant[columns]
    # Equal parts of a sum would stay equal for ever, so each starts shorter than the last.
    stretch = math.sqrt(max(1, int(np.sum(~constant)))) * math.exp(-min(position, 3))
    shared = part.log_lengthscale.numel() < len(columns)
    if shared:
        counted = ~constant | constant.all()
        spread, widest = (np.sqrt([np.mean(each[counted] ** 2)]) for each in (spread, widest))
    usual, low, high = stretch * spread, _LENGTHSCALE[0] * spread, _LENGTHSCALE[1] * widest
    if "lengthscale" in part._left_out:
        usual, low, high = (np.where(constant, _NO_EFFECT * spread, v) for v in (usual, low, high))
    return _Range(
        LENGTHSCALE, np.log(usual), np.log(low), np.log(high), None if shared else columns
    )


def _noise_ranges(form: NoiseForm, scales: Scales) -> list[_Range]:
    gap = _around(OTHER, scales.target, _FIRST_NOISE, _NOISE)
    ranges = [replace(gap, columns=np.array([column])) for column in form.gaps]
    flat = np.zeros(sum(form.curves))
    ranges.append(_Range(OTHER, flat, flat - _LARGEST_CURVE, flat + _LARGEST_CURVE))
    if scales.known_noise is not None:
        return [*ranges, _around(NOISE, scales.known_noise, 1.0, (1.0, 1.0))]
    return [*ranges, _around(NOISE, scales.target, _FIRST_NOISE, _NOISE)]


def _fit_to_data(kernel: Kernel, scales: Scales) -> dict[int, _Range]:
    """Give a kernel the values left out of it. Returns the ranges, by each parameter's id."""
    known: dict[int, _Range] = {}
    everything = np.arange(len(scales.inputs))
    for position, found in enumerate(_stationary_parts(kernel, everything, scales.target)):
        part, columns, variance = found
        if "lengthscale" in part._left_out:
            part.log_lengthscale = nn.Parameter(part.log_variance.new_zeros(len(columns)))
        categorical = tuple(np.flatnonzero(scales.categorical[columns]).tolist())
        part._geometry = replace(part._geometry, categorical=categorical)
        check_columns(part, len(columns))
        known.setdefault(id(part.log_lengthscale), _lengthscales(part, columns, scales, position))
        known.setdefault(id(part.log_variance), _around(VARIANCE, variance, 1.0, _VARIANCE))
        for name in part._left_out:
            parameter = getattr(part, f"log_{name}")
            parameter.detach().copy_(torch.tensor(known[id(parameter)].usual).view_as(parameter))
        part._left_out = set()
    return known


class Starts:
    """The starting points for one kernel, which is copied and left as it was.

    Attributes:
        usual: (P,) the start that suits the data's scales.
        roles, columns: (P,) what each parameter is, and of which input; -1 if of none.
        is_length: (P,) which are lengthscales that may move.
    """

    def __init__(self, kernel: Kernel, scales: Scales, data: Data) -> None:
        kernel = copy.deepcopy(kernel).to(device=data.inputs.device, dtype=torch.float64)
        known, ranges = _fit_to_data(kernel, scales), []
        for parameter in parameters.trainable(kernel):
            value = parameters.flatten([parameter])
            ranges.append(
                known.get(id(parameter), _Range(OTHER, value, value - np.inf, value + np.inf))
            )
        ranges += _noise_ranges(data.noise_form, scales)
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
        self.first = Candidate(kernel, self._given, (low, high))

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
