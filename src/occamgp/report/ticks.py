"""Ticks whose labels are numbers as people write them, and have room."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import AutoLocator, Formatter, ScalarFormatter

from occamgp.numerals import rounded

_INCHES_PER_CHARACTER = 0.09


class PlainNumbers(Formatter):
    """43,200 and -121.45, with no offset or power of ten in a corner. A year has no comma."""

    _largest = 0.0

    def set_locs(self, locs: Sequence[float]) -> None:
        self._largest = float(np.abs(locs).max(initial=0.0))

    def __call__(self, x: float, pos: int | None = None) -> str:
        largest = max(abs(x), self._largest)
        words = rounded(x if abs(x) > 1e-9 * largest else 0.0, 12)
        return self.fix_minus(words if largest >= 1e4 else words.replace(",", ""))


class _Spaced(AutoLocator):
    """As many as fit side by side."""

    def __call__(self) -> Sequence[float]:
        axis: Any = self.axis
        (low, high), inches = axis.get_view_interval(), axis.axes.bbox.width / axis.figure.dpi
        for bins in range(8, 0, -1):
            self.set_params(nbins=bins, min_n_ticks=min(bins, 2))
            ticks = self.tick_values(low, high)
            longest = max(map(len, PlainNumbers().format_ticks(list(ticks))))
            room = (
                inches * (ticks[1] - ticks[0]) / (abs(high - low) or 1.0)
                if len(ticks) > 1
                else np.inf
            )
            if room > _INCHES_PER_CHARACTER * (longest + 1):
                break
        return ticks


def write_numbers_plainly(ax: Axes) -> None:
    """On each axis that has not been given dates, names or percentages."""
    for axis in (ax.xaxis, ax.yaxis):
        if type(axis.get_major_formatter()) is ScalarFormatter:
            axis.set_major_formatter(PlainNumbers())
            if axis is ax.xaxis and type(axis.get_major_locator()) is AutoLocator:
                axis.set_major_locator(_Spaced())
