"""One target's rows, and the scales by which starts and limits are set."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from occamgp.gp.data import Data, Groups
from occamgp.gp.noise import NoiseForm
from occamgp.gp.warps import Warp
from occamgp.parameters import Vector

NOISE_FLOOR = 1e-6  # of the target's variance
_CATEGORY_SPREAD = 0.5  # that of an evenly split column of zeros and ones


@dataclass(frozen=True, kw_only=True)
class Scales:
    """None is ever zero.

    Attributes:
        inputs, widest: (D,) each input's spread without its outliers, and with them.
        constant, categorical: (D,) which inputs are so.
        target: The target's variance.
        known_noise: The noise variance, if it is not to be learned.
    """

    inputs: Vector
    widest: Vector
    constant: NDArray[np.bool_]
    categorical: NDArray[np.bool_]
    target: float
    known_noise: float | None = None


def _deviation(values: Vector) -> Vector:
    """Each column's standard deviation; for a constant column its size, or 1 if that is zero."""
    size = np.abs(values).max(axis=0)
    for_constant = np.where(size > 1e-100, size, 1.0)
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), for_constant)


def is_constant(low: Vector, high: Vector) -> NDArray[np.bool_]:
    """Whether a column's range is only rounding, as between 0.3 and 0.1 + 0.2."""
    return np.asarray(high - low <= 2.0**-50 * np.abs(high))


def robust_deviation(column: Vector) -> float:
    """The standard deviation, or less if that is due to a few wild values."""
    distances = np.abs(column - np.median(column))
    typical = float(np.median(distances[distances > 0])) if distances.any() else np.inf
    return max(min(float(_deviation(column)), 6 * typical), 1e-100)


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


def scales_of(
    inputs: Vector, categorical: NDArray[np.bool_], variance: float, known_noise: float | None
) -> Scales:
    robust = np.array([robust_deviation(column) for column in np.ascontiguousarray(inputs.T)])
    return Scales(
        inputs=np.where(categorical, _CATEGORY_SPREAD, robust),
        widest=np.where(categorical, _CATEGORY_SPREAD, np.maximum(_deviation(inputs), robust)),
        constant=is_constant(inputs.min(axis=0), inputs.max(axis=0)),
        categorical=categorical,
        target=variance,
        known_noise=known_noise,
    )


class Problem:
    """Inputs (N, D) and targets (N,), all finite.

    Attributes:
        known_noise: (N,) the noise variances given, raised to the floor; or None.
    """

    def __init__(
        self,
        inputs: Vector,
        targets: Vector,
        *,
        categorical: NDArray[np.bool_],
        noise_features: Vector,
        noise_form: NoiseForm,
        known_noise: Vector | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self.targets, self.known_noise = targets, known_noise
        level, relative, self._trust = None, None, trust_in(targets, known_noise)
        variance = moments(targets, self._trust)[1]
        if known_noise is not None:
            self.known_noise = np.maximum(known_noise, NOISE_FLOOR * variance)
            level = float(np.median(self.known_noise))
            relative = self.known_noise / level
        self._groups = Groups(
            inputs,
            seed,
            device,
            relative_noise=relative,
            noise_features=noise_features,
            noise_form=noise_form,
        )
        self._scales = scales_of(inputs, categorical, variance, level)

    def centred(self, warp: Warp | None) -> tuple[Data, Scales, float]:
        """The data and scales of the warped targets less their mean, and that mean."""
        targets = self.targets if warp is None else warp(self.targets)
        mean, variance = moments(targets, self._trust)
        scales = replace(self._scales, target=variance)
        data = self._groups.merge(targets - mean)
        if any(data.noise_form.curves):
            form = replace(data.noise_form, floor=NOISE_FLOOR * scales.target)
            data = replace(data, noise_form=form)
        return data, scales, mean
