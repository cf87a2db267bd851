"""Each hyperparameter's usual start and its limits, in proportion to the data's own scales.

Nothing is standardised. The parameters are logarithms, so a change of units only shifts them.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from occamgp.auto.periods import in_bulk, propose_periods
from occamgp.auto.problem import NOISE_FLOOR, Scales
from occamgp.errors import InputError
from occamgp.gp.data import Data
from occamgp.gp.noise import NoiseForm
from occamgp.kernels import Kernel, Linear, Periodic, RationalQuadratic, Stationary
from occamgp.kernels.base import Columns, Combination, Product
from occamgp.kernels.parametrised import Parametrised
from occamgp.parameters import Vector

# As multiples of the target's variance, and of each input's spread.
_NOISE = (NOISE_FLOOR, 10.0)
_VARIANCE = (1e-8, 1e4)  # any higher, and rounding in K would show beside the noise floor
_LENGTHSCALE = _PERIOD = (1e-6, 1e5)
_WITHOUT_UNITS = (1e-2, 1e3)
_FIRST_NOISE = 0.1
_NO_EFFECT = 1e30  # the lengthscale of a constant input, of which the data say nothing
_LARGEST_CURVE = 30.0  # coefficient in the log noise
PROPOSALS = 4  # of periods

LENGTHSCALE, VARIANCE, NOISE, OTHER = "lengthscale", "kernel variance", "noise variance", ""

Positions = NDArray[np.intp]


@dataclass(frozen=True)
class Range:
    """The logarithms of some parameters' usual start and limits.

    Attributes:
        columns: The input that each is of, if it is of one.
        proposals: For periods, (PROPOSALS, len(usual)) starts to try.
        spans: For periods, the widths of the inputs without their outliers.
    """

    role: str
    usual: Vector
    low: Vector
    high: Vector
    columns: Positions | None = None
    proposals: Vector | None = None
    spans: Vector | None = None


def _around(role: str, scale: float | Vector, usual: float, limits: tuple[float, float]) -> Range:
    start, low, high = (np.log(np.atleast_1d(scale) * each) for each in (usual, *limits))
    return Range(role, start, low, high)


def _held(free: Range, where: NDArray[np.bool_], factor: float) -> Range:
    """With some parameters fixed at `factor` times their usual start."""
    value = free.usual + math.log(factor)
    usual, low, high = (np.where(where, value, each) for each in (free.usual, free.low, free.high))
    return replace(free, usual=usual, low=low, high=high)


def noise_ranges(form: NoiseForm, scales: Scales) -> list[Range]:
    gap = _around(OTHER, scales.target, _FIRST_NOISE, _NOISE)
    ranges = [replace(gap, columns=np.array([column])) for column in form.gaps]
    flat = np.zeros(sum(form.curves))
    ranges.append(Range(OTHER, flat, flat - _LARGEST_CURVE, flat + _LARGEST_CURVE))
    if scales.known_noise is not None:
        return [*ranges, _around(NOISE, scales.known_noise, 1.0, (1.0, 1.0))]
    return [*ranges, _around(NOISE, scales.target, _FIRST_NOISE, _NOISE)]


def _parts(
    kernel: Kernel, columns: Positions, variance: float
) -> Iterator[tuple[Parametrised, Positions, float]]:
    """Each with the input columns that it sees, and the scale of its variance."""
    if isinstance(kernel, Parametrised):
        yield kernel, columns, variance
    elif isinstance(kernel, Columns):
        seen = kernel.select(torch.from_numpy(columns)).numpy()
        yield from _parts(kernel.kernel, seen, variance)
    elif isinstance(kernel, Combination):
        for position, part in enumerate(kernel.children_in_order()):
            # Only the first factor of a product carries the target's units.
            unitless = isinstance(kernel, Product) and position > 0
            yield from _parts(part, columns, 1.0 if unitless else variance)


def _lengthscales(part: Stationary, columns: Positions, scales: Scales, repeat: int) -> Range:
    spread, widest = scales.inputs[columns], scales.widest[columns]
    constant = scales.constant[columns]
    # Equal parts of a sum would stay equal for ever, so each starts shorter than the last.
    stretch = math.sqrt(max(1, int(np.sum(~constant)))) * math.exp(-min(repeat, 3))
    shared = part.log_lengthscale.numel() < len(columns)
    if shared:
        counted, constant = ~constant | constant.all(), np.atleast_1d(constant.all())
        spread, widest = (np.sqrt([np.mean(each[counted] ** 2)]) for each in (spread, widest))
    usual, low, high = stretch * spread, _LENGTHSCALE[0] * spread, _LENGTHSCALE[1] * widest
    found = Range(
        LENGTHSCALE, np.log(usual), np.log(low), np.log(high), None if shared else columns
    )
    if "lengthscale" not in part._left_out:  # hold only what an earlier fit held
        constant = constant & (part.lengthscale > 1e-10 * _NO_EFFECT * usual)
    return _held(found, constant, _NO_EFFECT)


def _periods(part: Periodic, columns: Positions, scales: Scales, data: Data, repeat: int) -> Range:
    columns = columns[: part._log("period").numel()]
    inputs, targets = data.inputs[:, columns].cpu().numpy(), data.targets.cpu().numpy()
    if "period" in part._left_out:
        found = np.log([propose_periods(x, targets, PROPOSALS + 2 * repeat) for x in inputs.T]).T
        # A second periodic part of one input is for another season, not for the first's overtone.
        proposals = found[repeat + 1 if repeat else 0 :][:PROPOSALS]
    else:
        proposals = np.tile(np.log(part.period), (PROPOSALS, 1))
    spans = np.array([np.ptp(x[in_bulk(x)]) for x in inputs.T])
    limits = _around(OTHER, scales.inputs[columns], 1.0, _PERIOD)
    return replace(limits, usual=proposals[0], proposals=proposals, spans=spans)


def _ranges_of(
    part: Parametrised, columns: Positions, variance: float, scales: Scales, data: Data, repeat: int
) -> dict[str, Range]:
    """By parameter name. `repeat` counts the earlier parts of its family on these columns."""
    constant = scales.constant[columns]
    found = {"variance": _around(VARIANCE, variance, 1.0, _VARIANCE)}
    if isinstance(part, Stationary):
        found["lengthscale"] = _lengthscales(part, columns, scales, repeat)
    if isinstance(part, RationalQuadratic):
        found["alpha"] = _around(OTHER, 1.0, 1.0, _WITHOUT_UNITS)
    if isinstance(part, Periodic):
        found["period"] = _periods(part, columns, scales, data, repeat)
        found["lengthscale"] = _around(OTHER, np.ones(part.lengthscale.size), 1.0, _WITHOUT_UNITS)
        if "lengthscale" in part._left_out:
            found["lengthscale"] = _held(found["lengthscale"], constant, _NO_EFFECT)
    if isinstance(part, Linear):
        squares = scales.widest[columns] ** 2 * len(columns)
        squares = squares if part.variance.size > 1 else squares.mean(keepdims=True)
        found["variance"] = _around(OTHER, variance / squares, 1.0, _VARIANCE)
        if "variance" in part._left_out:
            found["variance"] = _held(found["variance"], constant, _NO_EFFECT**-2)
    return found


def _shape(part: Parametrised, columns: Positions, scales: Scales, data: Data) -> None:
    """Size what was left out of a part to its columns, and tell it what they are."""
    for name in part._left_out.intersection(part._per_input):
        setattr(part, f"log_{name}", nn.Parameter(part._log(name).new_zeros(len(columns))))
    categorical = tuple(np.flatnonzero(scales.categorical[columns]).tolist())
    if isinstance(part, Stationary):
        part._geometry = replace(part._geometry, categorical=categorical)
    elif categorical:
        raise InputError(
            f"{type(part).__name__} cannot use column {columns[categorical[0]]}, a category; give "
            "it only numbers, with .on(columns)."
        )
    if isinstance(part, Linear) and "origin" in part._left_out:
        part._origin = data.counts @ data.inputs[:, columns] / data.rows
    part._check_columns(len(columns))


def fit_to_data(kernel: Kernel, scales: Scales, data: Data) -> dict[int, Range]:
    """Give a kernel the values left out of it. Returns the ranges, by each parameter's id."""
    known: dict[int, Range] = {}
    seen = Counter[tuple[bool, bool, bytes]]()
    for part, columns, variance in _parts(kernel, np.arange(len(scales.inputs)), scales.target):
        _shape(part, columns, scales, data)
        family = isinstance(part, Stationary), isinstance(part, Periodic), columns.tobytes()
        for name, found in _ranges_of(part, columns, variance, scales, data, seen[family]).items():
            parameter = part._log(name)
            known.setdefault(id(parameter), found)
            if name in part._left_out:
                parameter.detach().copy_(torch.tensor(found.usual).view_as(parameter))
        seen[family] += 1
        part._left_out = set()
    return known
