"""Which long-tailed inputs to compress, by the evidence.

A stationary kernel has one lengthscale for an input's crowded bulk and its sparse tail. If the
target follows the input's logarithm no lengthscale suits both; if it follows the input itself,
compressing would do harm.
"""

from collections.abc import Callable, Iterable

import numpy as np

from occamgp.inference.candidate import Candidate
from occamgp.kernels.geometry import Compression
from occamgp.model.dataset import Dataset
from occamgp.model.scales import Scales, typical_distances
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks

_SAMPLE, _FEWEST_VALUES = 4000, 6
_LOPSIDED = 5.0  # how many times longer one tail must be than the other
_WILD = 20.0  # typical distances from the median, beyond which a value is an outlier

Optimise = Callable[[Candidate], Candidate]


def _compressions(columns: list[int], values: Vector) -> dict[int, list[Compression]]:
    """A mild and a strong compression for each column of `values` (D, N) that has a long tail."""
    values = np.sort(values, axis=1)
    lows, middles, highs = np.quantile(values, [0.02, 0.5, 0.98], axis=1)
    distances = np.abs(values - middles[:, None])
    typicals = typical_distances(distances)
    rising = highs - middles > _LOPSIDED * (middles - lows)
    falling = middles - lows > _LOPSIDED * (highs - middles)
    long = rising | falling | (distances.max(axis=1) > _WILD * typicals)
    varied = np.count_nonzero(np.diff(values, axis=1), axis=1) + 1 >= _FEWEST_VALUES
    found = {}
    for i in np.flatnonzero(long & varied):
        anchor = middle = float(middles[i])
        widths = [factor * float(typicals[i]) for factor in (4, 0.5)]
        if rising[i] or falling[i]:
            side, near, end = (
                (1, lows[i], values[i, 0]) if rising[i] else (-1, highs[i], values[i, -1])
            )
            anchor = float(end if abs(near - end) <= abs(middle - near) else near)
            offsets = side * (values[i] - anchor)
            widths = np.quantile(offsets[offsets > 0], [0.5, 0.03]).tolist()
        found[columns[i]] = [Compression(columns[i], anchor, width, middle) for width in widths]
    return found


class CompressionSearch:
    """It can `optimise` a candidate, and `margin` is the nats that one compression must gain."""

    def __init__(self, data: Dataset, scales: Scales, optimise: Optimise, margin: float) -> None:
        inputs, self._optimise, self._margin = data.inputs[:_SAMPLE].cpu().numpy(), optimise, margin
        numeric = [c for c in scales.ordered if c not in (scales.place or ())]
        self._options: dict[int, list[Compression]] = {}
        for span in chunks(len(numeric), 1 + 2**18 // len(inputs)):
            self._options |= _compressions(numeric[span], inputs.T[numeric[span]])

    def all_or_none(self, start: Candidate) -> Candidate:
        """The best of compressing no such input, all of them mildly, and all strongly."""
        best = self._optimise(start.moved_to(start.point))
        for level in zip(*self._options.values(), strict=True):
            trial = self._optimise(start.compressing(level))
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
                trial = self._optimise(best.compressing([*others, *option]))
                added = len(trial.compressed) - len(best.compressed)
                if trial.value > best.value + self._margin * (added or 0.3):
                    best = trial
        return best
