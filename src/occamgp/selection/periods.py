"""Periods proposed from a spectrum.

The evidence has a narrow peak at each plausible period, so a gradient can only refine one. The
periodogram here needs no even sampling: each row is spread over a fine grid, and one FFT then gives
all frequencies at once (after Press and Rybicki 1989).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray
from scipy.fft import next_fast_len, rfft
from scipy.signal import find_peaks

from occamgp.model.scales import robust_deviation
from occamgp.parameters import Vector

_MOST_CYCLES, _PER_PEAK, _CELLS_PER_CYCLE = 8192, 5, 6
MOST_OVERTONES = 12
_FEWEST_CYCLES, _TREND_DEGREE = 1.5, 3
_FEWEST_FOR_A_SEASON = 2.5  # cycles; fewer are as likely a smooth curve's bends
_NARROWEST_BAND = 16 * _PER_PEAK  # of frequencies, from which to judge the background


def in_bulk(x: Vector) -> NDArray[np.bool_]:
    """Which values are no wild outliers, any one of which would dominate the span."""
    return np.asarray(np.abs(x - np.median(x)) <= 10 * robust_deviation(x))


@dataclass(frozen=True)
class Line:
    """A peak in a spectrum. `surprise` is about minus the log chance that noise reaches it."""

    period: float
    surprise: float


class Spectrum:
    """Periodograms along one input x (N,). `usable` says whether it has enough distinct values."""

    def __init__(self, x: Vector) -> None:
        self._kept = in_bulk(x)
        distinct = np.unique(x[self._kept])
        self.span = float(distinct[-1] - distinct[0])
        self.distinct = len(distinct)
        self.usable = len(distinct) >= 2 * (_TREND_DEGREE + 1)
        if self.usable:
            self._x = (x[self._kept] - distinct[0]) / self.span
            # Past the limit of their spacing, evenly spaced rows only repeat their spectrum.
            # Uneven ones see further, thanks to the pairs that lie close together.
            closest = max(
                np.quantile(np.diff(distinct), 0.05) / self.span, 1 / (12 * len(distinct))
            )
            most = min(0.5 / closest, _MOST_CYCLES)
            self._frequencies = int(most * _PER_PEAK) + 1

    def _power(self, y: Vector) -> Vector:
        """Entry i is for i / _PER_PEAK cycles over the span."""
        y = y[self._kept] / max(np.abs(y).max(), 1e-300)
        y = y - Polynomial.fit(self._x, y, _TREND_DEGREE, full=True)[0](self._x)
        size = next_fast_len(max(4096, _CELLS_PER_CYCLE * self._frequencies), real=True)
        share, cell = np.modf(self._x * size / _PER_PEAK)
        grid = np.bincount(cell.astype(np.intp), y * (1 - share), size)
        grid += np.bincount(cell.astype(np.intp) + 1, y * share, size)
        return np.asarray(np.abs(rfft(grid)[: self._frequencies + 1]) ** 2 + 1e-300)

    def _peaks(self, power: Vector, fewest_cycles: float) -> list[int]:
        peaks = find_peaks(np.pad(power[:-1], 1), distance=2 * _PER_PEAK)[0] - 1
        return [int(peak) for peak in peaks if peak >= fewest_cycles * _PER_PEAK]

    def _period(self, power: Vector, peak: int) -> float:
        """At the top of the parabola through the peak and its neighbours."""
        before, top, after = np.log(power[peak - 1 : peak + 2])
        shift = 0.5 * (after - before) / max(2 * top - before - after, 1e-9)
        return float(self.span * _PER_PEAK / (peak + np.clip(shift, -0.5, 0.5)))

    def _slowest_alias(self, power: Vector, peak: int, peaks: Iterable[int]) -> float:
        """Rows that come in bursts cannot tell some periods apart; the longest is the likeliest."""
        own = self._period(power, peak)
        for other in sorted(
            each for each in peaks if each < peak and power[each] > 0.8 * power[peak]
        )[:20]:
            period = self._period(power, other)
            beats = self.span * (1 / own + np.array([-1, 1]) / period)
            if np.abs(np.exp(2j * np.pi * np.outer(beats, self._x)).mean(axis=1)).max() > 0.85:
                return period
        return own

    def strongest(self, y: Vector, count: int) -> list[float]:
        """The periods of up to `count` peaks, the highest first."""
        power = self._power(y)
        peaks = sorted(self._peaks(power, _FEWEST_CYCLES), key=lambda peak: -power[peak])
        found: list[float] = []
        for peak in peaks[: 50 * count]:
            period = self._slowest_alias(power, peak, peaks)
            found += [period] * (period not in found)
            if len(found) == count:
                break
        return found

    def sharpest(
        self, y: Vector, known: list[float], tried: list[float], least: float = -math.inf
    ) -> Line | None:
        """The peak that stands highest above its own part of the spectrum, however that slopes.

        It is near none of the periods `tried`, nor any overtone of those `known`, and its surprise
        is above the `least`.
        """
        power, centres, levels, start = self._power(y), [], [], _PER_PEAK
        while start < len(power):
            stop = start + max(_NARROWEST_BAND, start // 2)
            stop = len(power) if stop + _NARROWEST_BAND > len(power) else stop
            centres.append((start + stop) / 2)
            levels.append(math.log(np.median(power[start:stop]) / math.log(2)))
            start = stop
        peaks = np.array(self._peaks(power, _FEWEST_FOR_A_SEASON), dtype=np.intp)
        for period in [*known, *tried]:
            cycles, own = peaks / _PER_PEAK, self.span / period
            overtone = np.maximum(1, np.round(cycles / own)) if period in known else 1
            peaks = peaks[np.abs(cycles - overtone * own) > min(2.0, own / 4)]
        if not len(peaks):
            return None
        # What lies a thousand times below the highest peak may be only its leakage.
        background = np.maximum(np.exp(np.interp(peaks, centres, levels)), 1e-3 * power.max())
        heights = power[peaks] / background
        if not (surprise := heights.max() - math.log(len(power))) > least:
            return None
        top = int(peaks[heights.argmax()])
        period = self._slowest_alias(power, top, peaks.tolist())
        # A sharp pattern has many overtones of like power, so look for the line below them.
        own = self.span * _PER_PEAK / period
        overtone = np.round(own / peaks)
        fits = np.abs(own - overtone * peaks) <= np.minimum(0.7 * overtone + 1, peaks / 4)
        fits &= (power[peaks] > 0.3 * power[top]) & (heights > 0.2 * heights.max())
        period *= overtone[fits & (overtone <= MOST_OVERTONES)].max(initial=1)
        return Line(period, surprise)


def propose_periods(x: Vector, y: Vector, count: int) -> Vector:
    """(count,) periods in x's units, the likeliest first."""
    spectrum = Spectrum(x)
    if not (found := spectrum.strongest(y, count) if spectrum.usable else []):
        return np.full(count, 2 * spectrum.span or 1.0)
    # The strongest line may be an overtone of the true period.
    return np.resize([found[0], 2 * found[0], *found[1:]], count)
