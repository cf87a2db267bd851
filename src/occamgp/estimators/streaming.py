"""Fitting a table that memory cannot hold: all is chosen on a sample, and then fitted to all."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from occamgp import evidence, ranks
from occamgp.auto.budget import BOUNDED_EFFORT, INTERRUPTED, Budget
from occamgp.auto.methods import Settings
from occamgp.auto.streamed import Stream
from occamgp.auto.variational.bounds import SVGP
from occamgp.errors import InputError, NumericalError
from occamgp.estimators import inputs
from occamgp.estimators.training import Recipe, TargetFit
from occamgp.gp.data import Data, unmerged
from occamgp.machine import Memory, columns_held
from occamgp.storage.model import TargetModel
from occamgp.tables.arrays import as_targets, refuse_bad_values
from occamgp.tables.features import Features
from occamgp.tables.layout import Layout
from occamgp.tables.lazy import Lazy, Source, random_rows
from occamgp.tables.table import Floats, Table

METHODS = ("auto", "sgpr", SVGP)


@contextmanager
def _counting_from(span: slice) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the block that starts at row {span.start:,}: {error}") from None


class LazyRows:
    """A Python caller's X and y, of which X is on disk."""

    def __init__(self, X: Any, y: Any, *, heteroscedastic: bool) -> None:
        self._inputs, self._names = Lazy(X, "X"), None
        if not Lazy.serves(y):
            y, self._names = as_targets(y, self._inputs.rows)
        self._targets = Lazy(y, "y")
        if self._targets.rows != self._inputs.rows:
            raise InputError(
                f"X has {self._inputs.rows} rows but y has {self._targets.rows}; give one target "
                "per row."
            )
        held = columns_held(self._inputs.columns, curves=heteroscedastic)
        self._shape = self._inputs.rows, held, self._targets.columns

    def fits_in(self, memory: Memory) -> bool:
        return memory.holds(*self._shape) and not self._inputs.is_over_the_limit

    def _block(self, span: slice) -> tuple[Any, Any]:
        found = self._inputs.block(span), self._targets.block(span)
        for what, each in zip("Xy", found, strict=True):
            if not isinstance(each, Table):
                with _counting_from(span):
                    refuse_bad_values(each, what, allow_missing=True)
        return found

    def sample(self, memory: Memory, seed: int) -> tuple[Any, Floats, list[str]]:
        """Some rows of X, their targets, and the targets' names."""
        chosen = random_rows(self._shape[0], memory.sample_size(*self._shape), seed)
        X, y = (each.take(chosen, self._inputs.spans) for each in (self._inputs, self._targets))
        # A bad value is left for `source` to name, which knows its row.
        X, y = (a if isinstance(a, Table) else np.where(abs(a) < 1e100, a, np.nan) for a in (X, y))
        targets, names = as_targets(y, len(chosen))
        return X, targets, self._names or names

    def source(self, layout: Layout) -> Source:
        def read(span: slice) -> tuple[Floats, Floats]:
            X, y = self._block(span)
            return inputs.encode(layout, X), as_targets(y, len(X))[0]

        return Source(self._inputs.spans, read)


def _checksum(encoded: Floats, targets: Floats) -> int:
    first, second = (np.ascontiguousarray(each).data for each in (encoded, targets))
    return zlib.crc32(second, zlib.crc32(first))


@dataclass(frozen=True)
class Census:
    """Of each target (T,): how many rows have it, its mean and its fingerprint.

    Also each block's checksum.
    """

    counts: list[int]
    means: list[float]
    fingerprints: list[str]
    checksums: list[int]

    @classmethod
    def of(cls, source: Source, sample: Floats, budget: Budget) -> "Census":
        """It reads every cell, and so finds a bad one before the long work starts."""
        origins = np.nanmedian(sample, axis=0)
        whole, checksums = (
            torch.zeros(2, len(origins)).long(),
            torch.zeros(len(source.spans)).long(),
        )
        sums = torch.zeros(len(origins), dtype=torch.float64)
        with ranks.divided(whole, sums, checksums) as mine:
            for number, span in list(enumerate(source.spans))[mine]:
                budget.report(f"reading, row {span.start + 1:,} of {source.rows:,}")
                encoded, targets = source.read(span)
                present = ~np.isnan(targets)
                sums += torch.from_numpy(np.nansum(targets - origins, axis=0))
                whole[0] += torch.from_numpy(present.sum(axis=0))
                each = zip(targets.T, present.T, strict=True)
                whole[1] += torch.tensor([evidence.mixed_sum(y[kept]) for y, kept in each])
                checksums[number] = _checksum(encoded, targets)
        counts, mixed = whole.tolist()
        means = (origins + sums.numpy() / counts).tolist()
        return cls(counts, means, list(map(evidence.in_hex, mixed)), checksums.tolist())


@dataclass(frozen=True)
class _Blocks:
    """One target's rows, made ready as those of the sample were."""

    source: Source
    census: Census
    index: int
    features: Features
    sample: Data

    def __len__(self) -> int:
        return len(self.source.spans)

    def __getitem__(self, number: int) -> Data | None:
        encoded, targets = self.source.read(self.source.spans[number])
        if _checksum(encoded, targets) != self.census.checksums[number]:
            raise InputError(
                "The table's rows changed between two passes; leave its file alone during the fit, "
                "and write the result of a lazy query to a Parquet file first."
            )
        if not (present := ~np.isnan(targets[:, self.index])).any():
            return None
        encoded, centre = encoded[present], self.sample.centre
        centred = targets[present, self.index] - self.census.means[self.index]
        return replace(
            unmerged(self.features.inputs(encoded), centred, centre.device),
            noise_features=centre.new_tensor(self.features.noise_features(encoded)),
            noise_form=self.sample.noise_form,
            centre=centre,
        )


class StreamedFit(TargetFit):
    """`encoded` and `targets` (n, T) are the sample, and this fit is of target `index`."""

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        encoded: Floats,
        name: str,
        targets: Floats,
        index: int,
        source: Source,
        census: Census,
    ) -> None:
        super().__init__(
            replace(recipe, method=SVGP), layout, encoded, name, targets[:, index], None
        )
        self._method = SVGP if recipe.method == "auto" else recipe.method
        self._index, self._source, self._census = index, source, census
        self._sampled: TargetModel | None = None

    def _of_sample(self, found: TargetModel, **changes: Any) -> TargetModel:
        account = replace(found.account, sampled_rows=found.evidence.rows, **changes)
        return replace(found, account=account, noise=replace(found.noise, per_row=None))

    def run(self, settings: Settings) -> TargetModel:
        own = replace(settings, budget=settings.budget.share(2))
        self._sampled = found = super().run(own)
        # Passes over all the rows take what they take: only their number is bounded.
        settings = replace(settings, budget=settings.budget.share(1, effort=math.inf))
        census, index, sample = self._census, self._index, self._centred[0]
        blocks = _Blocks(self._source, census, index, self._features, sample)
        stream = Stream(blocks, census.counts[index], sample, found.posterior.inputs, settings)
        candidate = self._started(own).best().candidate
        converged = self._method == SVGP or stream.train(candidate)
        try:
            conclusion = stream.conclude(model := candidate.model(sample), self._method)
        except NumericalError as error:
            raise InputError(
                f"The pass over all the rows broke down, as {error}; look for extreme values, "
                "or name a rougher kernel such as 'matern32'."
            ) from None
        stop_reason = settings.budget.refusal or (
            found.account.stop_reason if converged else BOUNDED_EFFORT
        )
        changes = {"distinct_rows": 0, "tried": [], "jitter": conclusion.jitter}
        found = self._of_sample(found, stop_reason=stop_reason, **changes)
        variance, shape = model.noise_variance, model.noise_shape.copy()
        return replace(
            found,
            kernel=candidate.kernel,
            noise=replace(found.noise, variance=variance, shape=shape),
            mean=census.means[index],
            posterior=conclusion.posterior,
            evidence=replace(
                conclusion.evidence, rows=stream.rows, targets=census.fingerprints[index]
            ),
        )

    def salvage(self, settings: Settings) -> TargetModel:
        found = self._sampled or super().salvage(settings)
        warning = (
            f"There was time to fit only a sample of {found.evidence.rows:,} rows, which the "
            "evidence is of."
        )
        warnings = [*found.account.warnings, warning]
        return self._of_sample(found, stop_reason=INTERRUPTED, warnings=warnings)
