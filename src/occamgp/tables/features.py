"""From encoded columns with gaps to what one target's kernel and noise see."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from occamgp.errors import InputError
from occamgp.likelihoods.gaussian import NoiseForm
from occamgp.model.scales import is_constant
from occamgp.runtime.threads import chunks
from occamgp.tables import imputation
from occamgp.tables.layout import CATEGORY, LARGEST, Layout
from occamgp.tables.table import Floats, quoted

MOST_NOISE_INPUTS = 500
_KNOTS = 17
_MISSING_CODE = -1.0
_FEWEST_ROWS = 5  # from which to learn a flag's lengthscale, or a category's noise
_WELL_LEARNED = 20  # gaps in a column, beyond which their noise needs no further allowance
_NOISE_TERMS, _MOST_PER_INPUT = 96, 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Features:
    """A gap is imputed, with a flag as a further input; in a category it is a level.

    Attributes:
        knots: (D, 17) each column's quantiles, or its commonest codes.
        categorical: (D,) which columns are categories.
        gaps: (D,) how many training rows lacked each.
        flagged: (D,) which have a flag.
        precision: Of the varying numeric columns, for `imputation`; empty for medians.
        curves: (D,) how many terms each has in the log noise.
        code: Among targets that share a GP, this one's number, which is then a last input.
    """

    knots: Floats
    categorical: NDArray[np.bool_]
    gaps: NDArray[np.int64]
    flagged: NDArray[np.bool_]
    precision: Floats
    curves: NDArray[np.int64]
    code: int | None = None

    @property
    def noise_form(self) -> NoiseForm:
        gaps, curves = np.flatnonzero(self.gaps), self.curves[self.curves > 0]
        return NoiseForm(tuple(gaps.tolist()), tuple(curves.tolist()))

    @property
    def constant(self) -> NDArray[np.bool_]:
        """(D,) which columns had a single value; in a category, a gap is a second."""
        return np.asarray(
            is_constant(self.knots.min(axis=1), self.knots.max(axis=1))
            & ~(self.categorical & (self.gaps > 0))
        )

    @property
    def categorical_inputs(self) -> NDArray[np.bool_]:
        """For each of the `inputs`."""
        found = np.pad(self.categorical, (0, int(self.flagged.sum())))
        return found if self.code is None else np.append(found, True)

    @property
    def typical(self) -> Floats:
        """(D,) each column's median, or its commonest code."""
        return np.where(self.categorical, self.knots[:, 0], self.knots[:, _KNOTS // 2])

    def input_names(self, layout: Layout) -> list[str]:
        names = layout.names
        flags = [f"{names[column]} is missing" for column in np.flatnonzero(self.flagged)]
        return names + flags + ["target"] * (self.code is not None)

    def inputs(self, encoded: Floats) -> Floats:
        """(N, D + flags), all finite, and then any `code`."""
        found = self._filled(encoded)
        return (
            found
            if self.code is None
            else np.pad(found, ((0, 0), (0, 1)), constant_values=self.code)
        )

    def _filled(self, encoded: Floats) -> Floats:
        missing = np.isnan(encoded)
        if not missing.any():
            return np.concatenate([encoded, missing[:, self.flagged]], axis=1)
        filling = np.where(self.categorical, _MISSING_CODE, self.typical)
        inputs = np.hstack([np.where(missing, filling, encoded), missing[:, self.flagged]])
        if self.precision.size:
            numeric = _varying_numbers(self.knots, self.categorical)
            cells = np.ix_(missing.any(axis=1), numeric)
            inputs[cells] = imputation.impute(encoded[cells], self.knots[numeric], self.precision)
        return inputs

    def with_curves(self, encoded: Floats, columns: list[int]) -> "Features":
        """With a noise that varies with these columns of the training rows (N, D)."""
        terms = np.zeros_like(self.curves)
        terms[columns] = np.count_nonzero(np.diff(self.knots[columns], axis=1), axis=1)
        for column in (each for each in columns if self.categorical[each]):
            values = encoded[:, column]
            counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
            terms[column] = max(
                0, min(int(np.sum(counts >= _FEWEST_ROWS)), _KNOTS, len(counts) - 1)
            )
        if (varying := np.count_nonzero(terms)) > MOST_NOISE_INPUTS:
            raise InputError(
                f"Input-dependent noise is limited to {MOST_NOISE_INPUTS} inputs, and there are "
                f"{varying:,}; keep fewer, or fit without it."
            )
        most = np.clip(_NOISE_TERMS // max(1, int(varying)), 1, _MOST_PER_INPUT)
        return replace(self, curves=np.where(self.categorical, terms, np.minimum(terms, most)))

    def noise_features(self, encoded: Floats) -> Floats:
        """(N, Q) for `noise_form`."""
        parts = [np.isnan(encoded[:, self.gaps > 0]).astype(np.float64)]
        for column in np.flatnonzero(self.curves):
            values, knots, count = encoded[:, column, None], self.knots[column], self.curves[column]
            if self.categorical[column]:
                parts.append((values == knots[:count]).astype(np.float64))
                continue
            # Cosines of the rank: blind to outliers, level beyond the data, and ever smaller.
            harmonics = np.arange(1, count + 1)
            waves = np.cos(np.pi * harmonics * imputation.ranks(values, knots))
            parts.append(np.nan_to_num(waves) * np.sqrt(2) / harmonics)
        return np.hstack(parts)

    def curve_slopes(self, encoded: Floats, coefficients: Floats) -> Floats:
        """(N, D) the derivatives of the curves' features times their `coefficients`."""
        slopes, shares = np.zeros(encoded.shape), np.split(coefficients, np.cumsum(self.curves))
        for column in np.flatnonzero(self.curves * ~self.categorical):
            values, knots = encoded[:, column], self.knots[column]
            harmonics = np.arange(1, self.curves[column] + 1)
            waves = np.sin(np.pi * np.outer(imputation.ranks(values, knots), harmonics))
            by_rank = -np.pi * np.sqrt(2) * np.nan_to_num(waves) @ shares[column]
            slopes[:, column] = by_rank * imputation.rank_slopes(values, knots)
        return slopes

    def stand_ins(
        self, encoded: Floats, *, every: bool = False, unseen: bool = False
    ) -> tuple[NDArray[np.intp], Iterator[Floats]]:
        """The rows with gaps of which training saw too few to judge by, and fillings of them.

        With `every`, any missing number counts, and with `unseen` so does a new category.
        Over the fillings each such column runs through its quantiles, in an order of its own.
        """
        new = unseen and (encoded < _MISSING_CODE) & self.categorical
        if not ((open_ := np.isnan(encoded)).any() or np.any(new)):
            return np.empty(0, np.intp), iter(())
        open_ = open_ & ~self.categorical & (every | (self.gaps < _WELL_LEARNED)) | new
        rows = np.flatnonzero(open_.any(axis=1))
        values = np.repeat(self.knots, 2, axis=1)[:, 1:-1]  # the two extremes count half
        # NumPy never changes this generator's stream, so a saved model keeps its predictions.
        order = np.random.RandomState(0).random_sample(values.shape).argsort(axis=1)
        values = np.take_along_axis(values, order, axis=1)
        return rows, (np.where(open_[rows], each, encoded[rows]) for each in values.T)

    def mean_over_gaps(
        self, found_at: Callable[[Floats], Floats], encoded: Floats, *, unseen: bool = False
    ) -> Floats:
        """What is `found_at` the rows; where they have `stand_ins`, its mean over those."""
        found, (lacking, fillings) = found_at(encoded), self.stand_ins(encoded, unseen=unseen)
        if len(lacking):
            found[lacking] = np.mean(list(map(found_at, fillings)), axis=0)
        return found

    def overshoot(self, encoded: Floats, training: Floats) -> Floats:
        """(N, D) how far each number lies beyond its column's `training` range, in such ranges."""
        seen = np.vstack([self.knots.T, training])  # a model of format 1 has only the knots
        low, high = np.nanmin(seen, axis=0), np.nanmax(seen, axis=0)
        beyond = np.fmax(np.maximum(low - encoded, encoded - high), 0.0) * ~self.categorical
        return np.asarray(beyond / (high - low + 1e-9 * np.abs(high) + 1 / LARGEST))


def _varying_numbers(knots: Floats, categorical: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray(~categorical & ~is_constant(knots[:, 0], knots[:, -1]))


def learn_features(encoded: Floats, layout: Layout, *, flags: bool, curves: bool) -> Features:
    """From the training rows (N, D). `curves` lets the noise vary with the inputs."""
    categorical = np.array([column.kind == CATEGORY for column in layout.columns])
    knots = np.zeros((len(categorical), _KNOTS))
    gaps, levels = np.isnan(encoded).sum(axis=0), np.linspace(0, 1, _KNOTS)
    ranges = np.fmax.reduce(encoded) - np.fmin.reduce(encoded)
    for index in np.flatnonzero((ranges > 0) & (ranges < 1 / LARGEST))[:1]:
        name = quoted(layout.names[index])
        raise InputError(f"Column {name} varies by less than {1 / LARGEST:g}; rescale it.")
    # Numbers with equally many gaps go together, which is far quicker if there are thousands.
    for count in np.unique(gaps[~categorical & (gaps < len(encoded))]):
        alike = np.flatnonzero(~categorical & (gaps == count))
        for span in chunks(len(alike), 1 + 2**18 // len(encoded)):
            values = encoded.T[alike[span]]
            present = values[~np.isnan(values)].reshape(len(values), -1)
            knots[alike[span]] = np.quantile(present, levels, axis=1).T
    for index in np.flatnonzero(categorical & (gaps < len(encoded))):
        codes, counts = np.unique(encoded[~np.isnan(encoded[:, index]), index], return_counts=True)
        knots[index] = np.resize(codes[np.argsort(-counts, kind="stable")], _KNOTS)
    numeric, precision = _varying_numbers(knots, categorical), np.empty((0, 0))
    if gaps[numeric].any() and 1 < numeric.sum() <= imputation.MOST_COLUMNS:
        precision = imputation.learn_precision(encoded[:, numeric], knots[numeric])
    found = Features(
        precision=precision,
        knots=knots,
        categorical=categorical,
        gaps=gaps,
        flagged=flags & ~categorical & (gaps >= _FEWEST_ROWS),
        curves=np.zeros(len(categorical), np.int64),
    )
    return found.with_curves(encoded, list(range(len(categorical)))) if curves else found
