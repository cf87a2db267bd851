"""Which long-tailed inputs to compress, by the evidence.

A stationary kernel has one lengthscale for an input's crowded bulk and its sparse tail. If the
target follows the input's logarithm no lengthscale suits both; if it follows the input itself,
compressing would do harm.
"""

from collections.abc import Callable, Iterable

import numpy as np

from occamgp.auto.candidate import Candidate
from occamgp.auto.problem import Scales
from occamgp.gp.data import Data
from occamgp.kernels.geometry import Compression
from occamgp.parameters import Vector

MARGIN = 3.0  # nats that a compression must gain, if the evidence is exact
_SAMPLE, _FEWEST_VALUES = 4000, 6
_LOPSIDED = 5.0  # how many times longer one tail must be than the other
_WILD = 20.0  # typical distances from the median, beyond which a value is an outlier

Climb = Callable[[Candidate], Candidate]


def _compressions(column: int, values: Vector) -> list[Compression]:
    """A mild and a strong compression, or none if the tails are short."""
    if len(np.unique(values)) < _FEWEST_VALUES:
        return []
    low, middle, high = np.quantile(values, [0.02, 0.5, 0.98]).tolist()
    for side, near, far in ((1, low, high), (-1, high, low)):
        if abs(far - middle) > _LOPSIDED * abs(middle - near):
            end = float(values.min() if side > 0 else values.max())
            anchor = end if abs(near - end) <= abs(middle - near) else near
            offsets = side * (values - anchor)
            widths = np.quantile(offsets[offsets > 0], [0.5, 0.03]).tolist()
            return [Compression(column, anchor, width, middle) for width in widths]
    distances = np.abs(values - middle)
    typical = float(np.median(distances[distances > 0]))
    if distances.max() > _WILD * typical:
        return [Compression(column, middle, factor * typical, middle) for factor in (4, 0.5)]
    return []


class Tails:
    """`climb` optimises a candidate, and `margin` is the nats that one compression must gain."""

    def __init__(self, data: Data, scales: Scales, climb: Climb, margin: float) -> None:
        inputs, self._climb, self._margin = data.inputs[:_SAMPLE].cpu().numpy(), climb, margin
        numeric = np.flatnonzero(~scales.categorical & ~scales.constant).tolist()
        found = {column: _compressions(column, inputs[:, column]) for column in numeric}
        self._options = {column: options for column, options in found.items() if options}

    def all_or_none(self, start: Candidate) -> Candidate:
        """The best of compressing no such input, all of them mildly, and all strongly."""
        best = self._climb(start.moved_to(start.point))
        for level in zip(*self._options.values(), strict=True):
            trial = self._climb(start.compressing(level))
            if trial.value > best.value + self._margin:
                best = trial
        return best

    def one_by_one(
        self, best: Candidate, columns: Iterable[int], proceed: Callable[[], bool]
    ) -> Candidate:
        """Try each of these inputs' other options, while `proceed` allows."""
        for column in (column for column in columns if column in self._options):
            others = [each for each in best.compressed if each.column != column]
            present = [each for each in best.compressed if each.column == column]
            for option in ([], *([each] for each in self._options[column])):
                if option == present or not proceed():
                    continue
                trial = self._climb(best.compressing([*others, *option]))
                added = len(trial.compressed) - len(best.compressed)
                if trial.value > best.value + self._margin * (added or 0.3):
                    best = trial
        return best
