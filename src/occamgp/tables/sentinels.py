"""Numbers such as -999 that stand for a missing value, as they lie far outside the others."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from occamgp.tables.table import Floats

_NINES = [float("9" * n + end) for n in range(2, 10) for end in ("", ".9", ".99", ".999")]
# Surveys tell "refused" from "not asked" by such as 98 and 888.
_OTHERS = [float(d * n + end) for n in range(1, 6) for d, end in ("77", "88", "97", "98")]
# The ends of integer types, and the fill values of well logs and climate files.
_FILLS = [32767, 32768, 65535, 2**31 - 1, 2**31, 999.25, 1e20, 1e30, 9.96921e36]
# In float32 too, but for the long nines, which would become round numbers.
_IN_FLOAT32 = np.array([*(each for each in _NINES if each < 1e4), *_FILLS], np.float32)
_SIZES = np.unique([*_NINES, *_OTHERS, *_FILLS, *_IN_FLOAT32])
_LARGEST_SINGLE = 3.4e38, 3.41e38  # however it was rounded
_FEWEST_OTHERS = 5
# New rows may well reach -99 or 999, so a code that training did not show must lie beyond these.
_UNSEEN_BELOW, _UNSEEN_ABOVE = -998.0, 1e19


def could_be(values: Floats, genuine: Collection[float] = ()) -> NDArray[np.bool_]:
    sizes = np.abs(values)
    found = _SIZES[np.searchsorted(_SIZES, sizes).clip(max=len(_SIZES) - 1)] == sizes
    found |= (sizes >= _LARGEST_SINGLE[0]) & (sizes < _LARGEST_SINGLE[1])
    return np.asarray(found & ~np.isin(values, list(genuine)) if genuine else found)


def usual_range(values: Floats, genuine: Collection[float] = ()) -> list[float] | None:
    """The two limits beyond which a code is a missing value; None if too few values tell."""
    suspect = could_be(values, genuine)
    others = values[np.isfinite(values) & ~suspect]
    if len(others) < _FEWEST_OTHERS or len(others := np.unique(others)) < 2:
        return None
    least, most, lower_quarter = others[0], others[-1], others[-(-len(others) // 4)]
    # A column that is never negative needs no further sign. Prices and counts have long upper
    # tails, so a high code must stand well clear of the steps between the other values.
    low = 0.0 if least >= 0 else least - min(most - least, 3 * (lower_quarter - least))
    high = most + max(3 * (most - least), 20 * np.diff(others).max())
    if np.mean(np.abs(others) % 1 > 0.89) > 0.5:  # prices such as 4.99, among which 99.99 is one
        high = _UNSEEN_ABOVE
    low = low if (values[suspect] < low).any() else min(low, _UNSEEN_BELOW)
    high = high if (values[suspect] > high).any() else max(high, _UNSEEN_ABOVE)
    return [float(low), float(min(high, 1e300))]


def found_in(
    values: Floats, usual: Sequence[float] | None, genuine: Collection[float] = ()
) -> NDArray[np.bool_]:
    """(N,) which values are codes beyond the `usual_range`."""
    low, high = usual or (-np.inf, np.inf)
    beyond = (values < low) | (values > high)
    return beyond & could_be(values, genuine) if beyond.any() else beyond
