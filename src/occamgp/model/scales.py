"""The scales of the inputs and the target, by which starts and limits are set."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from occamgp.kernels.sphere import Sphere
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks

_CATEGORY_SPREAD = 0.5  # that of an evenly split column of zeros and ones


@dataclass(frozen=True, kw_only=True)
class Scales:
    """None is ever zero.

    Attributes:
        inputs, widest: (D,) each input's spread without its outliers, and with them.
        constant, categorical: (D,) which inputs are so.
        target: The target's variance.
        place: The inputs that run east and north, if the rows are on a map.
        sphere: If those are a longitude and a latitude.
    """

    inputs: Vector
    widest: Vector
    constant: NDArray[np.bool_]
    categorical: NDArray[np.bool_]
    target: float
    place: tuple[int, int] | None = None
    sphere: Sphere | None = None

    @property
    def seam(self) -> int | None:
        """A longitude that goes round the globe. It has no order, as its ends meet."""
        return None if self.sphere is None or self.sphere.centre else self.sphere.longitude

    @property
    def ordered(self) -> list[int]:
        """The inputs that vary along a line."""
        return [
            int(c) for c in np.flatnonzero(~self.categorical & ~self.constant) if c != self.seam
        ]


def _deviation(values: Vector) -> Vector:
    """Each column's standard deviation; for a constant column its size, or 1 if that is zero."""
    size = np.abs(values).max(axis=0)
    for_constant = np.where(size > 1e-100, size, 1.0)
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), for_constant)


def is_constant(low: Vector, high: Vector) -> NDArray[np.bool_]:
    """Whether a column's range is only rounding, as between 0.3 and 0.1 + 0.2."""
    return np.asarray(high - low <= 2.0**-50 * np.abs(high))


def typical_distances(distances: Vector) -> Vector:
    """(D,) the median of those distances (D, N) that are not zero; infinite if all are."""
    ordered, count = np.sort(distances, axis=1), distances.shape[1]
    zeros = np.count_nonzero(ordered == 0, axis=1)
    places = np.column_stack([(zeros + count - 1) // 2, (zeros + count) // 2]).clip(max=count - 1)
    return np.where(zeros < count, np.take_along_axis(ordered, places, axis=1).mean(axis=1), np.inf)


def _robust_deviations(columns: Vector) -> Vector:
    """(D,) for columns (D, N)."""
    typical = typical_distances(np.abs(columns - np.median(columns, axis=1, keepdims=True)))
    return np.asarray(np.maximum(np.minimum(_deviation(columns.T), 6 * typical), 1e-100))


def robust_deviation(column: Vector) -> float:
    """The standard deviation, or less if that is due to a few wild values."""
    return float(_robust_deviations(column[None])[0])


def trust_in(targets: Vector, known_noise: Vector | None) -> Vector:
    """(N,) weights. A row known to be far noisier than the targets must not set their scale."""
    if known_noise is None:
        return np.ones(len(targets))
    return np.maximum(1 / np.maximum(1.0, known_noise / robust_deviation(targets) ** 2), 1e-100)


def moments(targets: Vector, trust: Vector) -> tuple[float, float]:
    """The mean and variance. Sorted sums do not depend on the order of the rows."""
    weights = trust / np.sort(trust).sum()
    middle = float(np.median(targets))
    mean = middle + float(np.sort(weights * (targets - middle)).sum())  # exact for a constant
    variance = float(np.sort(weights * (targets - mean) ** 2).sum())
    return mean, variance or float(_deviation(targets)) ** 2


def scales_of(inputs: Vector, categorical: NDArray[np.bool_], variance: float) -> Scales:
    spans = chunks(inputs.shape[1], 1 + 2**18 // len(inputs))
    robust = np.concatenate([_robust_deviations(inputs[:, span].T.copy()) for span in spans])
    return Scales(
        inputs=np.where(categorical, _CATEGORY_SPREAD, robust),
        widest=np.where(categorical, _CATEGORY_SPREAD, np.maximum(_deviation(inputs), robust)),
        constant=is_constant(inputs.min(axis=0), inputs.max(axis=0)),
        categorical=categorical,
        target=variance,
    )
