"""Periods proposed from the target's spectrum.

The evidence has a narrow peak at each plausible period, so a gradient can only refine one. The
periodogram of Lomb (1976) and Scargle (1982) needs no even sampling.
"""

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray
from scipy.signal import find_peaks, lombscargle

from occamgp.auto.problem import robust_deviation
from occamgp.parameters import Vector
from occamgp.rows import chunks

_ROWS, _MOST_FREQUENCIES, _PER_PEAK = 2000, 20_000, 5
_FEWEST_CYCLES, _TREND_DEGREE = 1.5, 3


def _power(x: Vector, y: Vector, cycles: Vector) -> Vector:
    spans = chunks(len(cycles), 500)  # SciPy holds every row at every frequency
    return np.concatenate([lombscargle(x, y, 2 * np.pi * cycles[span]).ravel() for span in spans])


def in_bulk(x: Vector) -> NDArray[np.bool_]:
    """Which values are no wild outliers, any one of which would dominate the span."""
    return np.asarray(np.abs(x - np.median(x)) <= 10 * robust_deviation(x))


def propose_periods(x: Vector, y: Vector, count: int) -> Vector:
    """(count,) periods in x's units, the likeliest first, for rows in random order."""
    x, y = x[in_bulk(x)], y[in_bulk(x)]
    distinct = np.unique(x)
    span = float(distinct[-1] - distinct[0])
    if len(distinct) < 2 * (_TREND_DEGREE + 1):
        return np.full(count, 2 * span or 1.0)
    x, y = (x[:_ROWS] - distinct[0]) / span, y[:_ROWS]
    y = y - Polynomial.fit(x, y, min(_TREND_DEGREE, len(np.unique(x)) - 1))(x)
    # Past the limit of the usual spacing, evenly spaced rows only repeat their spectrum.
    most = min(0.5 * span / np.median(np.diff(distinct)), _MOST_FREQUENCIES / _PER_PEAK)
    cycles = np.arange(_FEWEST_CYCLES, max(most, 2.0), 1 / _PER_PEAK)
    power = _power(x, y, cycles)
    peaks = find_peaks(np.pad(power, 1), distance=2 * _PER_PEAK)[0] - 1
    found = []
    for peak in sorted(peaks, key=lambda peak: -power[peak])[:count] or [0]:
        near = cycles[peak] + np.linspace(-1, 1, 41) / _PER_PEAK
        found.append(span / near[_power(x, y, near).argmax()])
    # The strongest line may be an overtone of the true period.
    return np.resize([found[0], 2 * found[0], *found[1:]], count)
