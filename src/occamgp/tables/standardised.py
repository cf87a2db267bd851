"""A table's columns as plain numbers of unit size, for models that learn from their geometry."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from occamgp.model.scales import is_constant, robust_deviation
from occamgp.tables.features import Features
from occamgp.tables.table import Floats

MOST_LEVELS = 64
_STRAIGHT = 6.0  # standard deviations, beyond which a tail is drawn in


@dataclass(frozen=True, kw_only=True, eq=False)
class Standardiser:
    """Each result (K,) is one of `Features.inputs`: scaled, or else compared with a level.

    Attributes:
        sources: Which input.
        centres: Its median, or the level.
        scales: Its deviation, or 0 for a level.
    """

    sources: NDArray[np.int64]
    centres: Floats
    scales: Floats

    def __call__(self, inputs: Floats) -> Floats:
        steps = inputs[:, self.sources] - self.centres
        scaled = _STRAIGHT * np.arcsinh(steps / (_STRAIGHT * np.where(self.scales, self.scales, 1)))
        return np.where(self.scales > 0, scaled, steps == 0)


def learn_standardiser(features: Features, inputs: Floats) -> tuple[Standardiser, list[int]]:
    """From the training `inputs`. It also lists the categories whose rarer levels are merged."""
    found: list[tuple[int, float, float]] = []
    merged = []
    for source, (values, coded) in enumerate(
        zip(inputs.T, features.categorical_inputs, strict=True)
    ):
        if is_constant(values.min(), values.max()):
            continue
        if not coded:
            found.append((source, float(np.median(values)), robust_deviation(values)))
            continue
        levels, counts = np.unique(values, return_counts=True)
        commonest = levels[np.argsort(-counts, kind="stable")[:MOST_LEVELS]]
        found += [(source, level, 0.0) for level in commonest]
        merged += [source] * (len(levels) > MOST_LEVELS + 1)
    sources, centres, scales = np.array(found or [(0, inputs[0, 0], 1e100)]).T.copy()
    return Standardiser(sources=sources.astype(np.int64), centres=centres, scales=scales), merged
