"""Each hyperparameter's usual start, limits and prior, in proportion to the data's own scales.

Nothing is standardised. The parameters are logarithms, so a change of units only shifts them.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from occamgp.errors import InputError
from occamgp.kernels import (
    Intercepts,
    Kernel,
    Linear,
    Periodic,
    RationalQuadratic,
    Season,
    Stationary,
    Trees,
)
from occamgp.kernels.base import Columns, Combination, Product
from occamgp.kernels.loadings import Loadings
from occamgp.kernels.parametrised import Parametrised
from occamgp.kernels.ranked import Ranked, has_ranks
from occamgp.kernels.sphere import Sphere
from occamgp.kernels.temporal import Accumulating
from occamgp.model.dataset import Dataset
from occamgp.model.scales import Scales
from occamgp.parameters import LENGTHSCALE, OTHER, VARIANCE, ParameterRange
from occamgp.selection.periods import in_bulk, propose_periods
from occamgp.selection.time_ranges import TimeScales

# As multiples of the target's variance, and of each input's spread.
_VARIANCE = (1e-8, 1e4)  # any higher, and rounding in K would show beside the noise floor
_LENGTHSCALE = _PERIOD = (1e-6, 1e5)
_WITHOUT_UNITS = (1e-2, 1e3)
_SKEW = math.exp(-30), math.exp(30)
_NO_EFFECT = 1e30  # the lengthscale of a constant input, of which the data say nothing
# Priors: the median over the start, and the logarithm's standard deviation. A smooth function looks
# like a piece of one that varies far more, so its variance may be well above the targets'.
_VARIANCE_PRIOR = 4.0, 3.5
# Lengthscales grow with the root of the number of inputs (Hvarfner, Hellsten and Nardi 2024). The
# third number is for a level that they share, so that each input learns from the others.
_LENGTHSCALE_PRIOR = 2.5, 1.2, 1.0
_PERIOD_PRIOR, _UNITLESS_PRIOR = (0.3, 2.0), (1.0, 1.5)
# In a kernel that has ranks, several parts share the variance. An input's weight in a part varies
# by a shift of its own, one for the whole part, and the input's relevance, which all parts share.
_PART_PRIOR, _EFFECT = (0.4, 2.0), 0.5
_OWN, _LEVEL, _RELEVANCE = 0.8, 1.5, 1.5
_CODE_PRIOR = 0.01, 2.5  # of whole numbers as categories, which few of them are
_LOADING = 2.0, 100.0  # its prior's deviation and its limit, in those of its target
PROPOSALS = 4  # of periods


Positions = NDArray[np.intp]


def _held(free: ParameterRange, where: NDArray[np.bool_], factor: float) -> ParameterRange:
    """With some parameters fixed at `factor` times their usual start."""
    value = free.usual + math.log(factor)
    usual, low, high = (np.where(where, value, each) for each in (free.usual, free.low, free.high))
    return replace(free, usual=usual, low=low, high=high)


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


def _lengthscales(
    part: Stationary, columns: Positions, scales: Scales, repeat: int
) -> ParameterRange:
    spread, widest = scales.inputs[columns], scales.widest[columns]
    constant = scales.constant[columns]
    # Equal parts of a sum would stay equal for ever, so each starts shorter than the last.
    stretch = math.sqrt(max(1, int(np.sum(~constant)))) * math.exp(-min(repeat, 3))
    shared = part.log_lengthscale.numel() < len(columns)
    if shared:
        counted, constant = ~constant | constant.all(), np.atleast_1d(constant.all())
        spread, widest = (np.sqrt([np.mean(each[counted] ** 2)]) for each in (spread, widest))
    usual, low, high = stretch * spread, _LENGTHSCALE[0] * spread, _LENGTHSCALE[1] * widest
    found = ParameterRange(
        LENGTHSCALE, np.log(usual), np.log(low), np.log(high), None if shared else columns
    ).with_prior(*_LENGTHSCALE_PRIOR)
    found = replace(found, power=-2.0)
    if "lengthscale" not in part.left_out:  # hold only what an earlier fit held
        constant = constant & (part.lengthscale > 1e-10 * _NO_EFFECT * usual)
    return _held(found, constant, _NO_EFFECT)


def _periods(
    part: Periodic | Season, columns: Positions, scales: Scales, data: Dataset, repeat: int
) -> ParameterRange:
    columns = columns[: part.log_of("period").numel()]
    inputs, targets = data.inputs[:, columns].cpu().numpy(), data.targets.cpu().numpy()
    if "period" in part.left_out:
        found = np.log([propose_periods(x, targets, PROPOSALS + 2 * repeat) for x in inputs.T]).T
        # A second periodic part of one input is for another season, not for the first's overtone.
        proposals = found[repeat + 1 if repeat else 0 :][:PROPOSALS]
    else:
        proposals = np.tile(np.log(part.period), (PROPOSALS, 1))
    spans = np.array([np.ptp(x[in_bulk(x)]) for x in inputs.T])
    limits = ParameterRange.around(OTHER, scales.inputs[columns], 1.0, _PERIOD).with_prior(
        *_PERIOD_PRIOR
    )
    return replace(limits, usual=proposals[0], proposals=proposals, spans=spans)


def _ranges_of(
    part: Parametrised,
    columns: Positions,
    variance: float,
    scales: Scales,
    data: Dataset,
    repeat: int,
) -> dict[str, ParameterRange]:
    """By parameter name. `repeat` counts the earlier parts of its family on these columns."""
    if isinstance(part, Loadings):
        now, most = part.value_of("loading"), np.full(part.loading.numel(), _LOADING[1])
        return {
            "loading": ParameterRange(OTHER, now, -most, most, centre=0 * now, spread=_LOADING[0])
        }
    constant = scales.constant[columns]
    found = {"variance": ParameterRange.around(VARIANCE, variance, 1.0, _VARIANCE)}
    if isinstance(part, Stationary):
        found["lengthscale"] = _lengthscales(part, columns, scales, repeat)
    if "skew" in part.value_names:
        own = ParameterRange.around(OTHER, 1.0, 1.0, _SKEW)
        found["skew"] = own.with_prior(*_UNITLESS_PRIOR)
    if isinstance(part, RationalQuadratic):
        found["alpha"] = ParameterRange.around(OTHER, 1.0, 1.0, _WITHOUT_UNITS)
    if isinstance(part, Periodic):
        found["period"] = _periods(part, columns, scales, data, repeat)
        found["lengthscale"] = ParameterRange.around(
            OTHER, np.ones(part.lengthscale.size), 1.0, _WITHOUT_UNITS
        )
        if "lengthscale" in part.left_out:
            found["lengthscale"] = _held(found["lengthscale"], constant, _NO_EFFECT)
    if isinstance(part, Season) and "period" not in part.fixed_names():
        found["period"] = _periods(part, columns, scales, data, repeat)
    if isinstance(part, Linear):
        squares = scales.widest[columns] ** 2 * len(columns)
        squares = squares if part.variance.size > 1 else squares.mean(keepdims=True)
        own = ParameterRange.around(OTHER, variance / squares, 1.0, _VARIANCE)
        found["variance"] = replace(own, power=1.0)
        if "variance" in part.left_out:
            found["variance"] = _held(found["variance"], constant, _NO_EFFECT**-2)
    if isinstance(part, Ranked):
        (name,) = part.per_input
        count, is_trees = max(1, int(np.sum(~constant))), isinstance(part, Trees)
        usual = np.full(part.log_of(name).numel(), count if is_trees else variance / (3 * count))
        own = ParameterRange.around(OTHER, usual, 1.0, _LENGTHSCALE if is_trees else _VARIANCE)
        found[name] = replace(own, power=-1.0 if is_trees else 1.0)
        if name in part.left_out:
            found[name] = _held(found[name], constant, _NO_EFFECT ** -found[name].power)
    priors = {"variance": _VARIANCE_PRIOR}
    return {
        name: each if each.spread else each.with_prior(*priors.get(name, _UNITLESS_PRIOR))
        for name, each in found.items()
    }


def _related(
    found: ParameterRange, part: Parametrised, columns: Positions, scales: Scales
) -> ParameterRange:
    """In a kernel that has ranks, an input that matters to one part tends to matter to all."""
    if found.role == VARIANCE:
        return found.with_prior(*_PART_PRIOR)
    if not found.power or len(found.usual) < len(columns):
        return found
    own, size = _OWN, abs(found.power)
    if found.power > 0:
        found = found.with_prior(_EFFECT, own)
    if isinstance(part, Ranked) and part.is_category.sum() > scales.categorical[columns].sum():
        found, own = found.with_prior(*_CODE_PRIOR), _CODE_PRIOR[1]
    return replace(
        found, columns=columns, spread=own / size, level=_LEVEL / size, relevance=_RELEVANCE
    )


def _put_on(sphere: Sphere, part: Stationary, columns: list[int]) -> None:
    if set(sphere.columns) <= set(columns):
        east, north = map(columns.index, sphere.columns)
        own = replace(sphere, longitude=east, latitude=north)
        part.geometry = replace(part.geometry, sphere=own)
        part.geometry = part.compressing(part.geometry.compressed).geometry


def _shape(part: Parametrised, columns: Positions, scales: Scales, data: Dataset) -> None:
    """Size what was left out of a part to its columns, and tell it what they are."""
    for name in part.left_out.intersection(part.per_input):
        setattr(part, f"log_{name}", nn.Parameter(part.log_of(name).new_zeros(len(columns))))
    categorical = tuple(np.flatnonzero(scales.categorical[columns]).tolist())
    if isinstance(part, Stationary):
        part.geometry = replace(part.geometry, categorical=categorical)
        if scales.sphere and "lengthscale" in part.left_out:
            _put_on(scales.sphere, part, columns.tolist())
    elif isinstance(part, Ranked):
        if not len(part.knots):
            part.rank_among(data.inputs[:, columns], scales.categorical[columns])
    elif categorical and not isinstance(part, Intercepts | Loadings):
        raise InputError(
            f"{type(part).__name__} cannot use column {columns[categorical[0]]}, a category; give "
            "it only numbers, with .on(columns)."
        )
    if isinstance(part, Linear) and "origin" in part.left_out:
        part.origin = data.counts @ data.inputs[:, columns] / data.rows
    part.check_columns(len(columns))
    if isinstance(part, Accumulating) and "origin" in part.left_out:
        first, last = data.inputs[:, columns[0]].aminmax()
        part.origin = first - (last - first).clamp(min=1e-100)


def fit_to_data(
    kernel: Kernel, scales: Scales, data: Dataset, in_time: TimeScales | None
) -> dict[int, ParameterRange]:
    """Give a kernel the values left out of it. Returns the ranges, by each parameter's id."""
    known: dict[int, ParameterRange] = {}
    seen = Counter[tuple[bool, bool, bytes]]()
    related = has_ranks(kernel)
    for part, columns, variance in _parts(kernel, np.arange(len(scales.inputs)), scales.target):
        _shape(part, columns, scales, data)
        family = (
            isinstance(part, Stationary),
            isinstance(part, Periodic | Season),
            columns.tobytes(),
        )
        ranges = _ranges_of(part, columns, variance, scales, data, seen[family])
        timed = {} if in_time is None else in_time.ranges_of(part, columns, ranges, variance)
        for name, found in (ranges | timed).items():
            parameter, relate = part.log_of(name), related and name not in timed
            known.setdefault(
                id(parameter), _related(found, part, columns, scales) if relate else found
            )
            if name in part.left_out:
                parameter.detach().copy_(torch.tensor(found.usual).view_as(parameter))
        seen[family] += 1
        part.left_out = set()
    return known
