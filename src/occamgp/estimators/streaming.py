"""Fitting a table that memory cannot hold: all is chosen on a sample, and then fitted to all."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from occamgp import evidence
from occamgp.errors import InputError, NumericalError
from occamgp.estimators.training import TargetFit
from occamgp.fitted.target import TargetModel
from occamgp.inference.methods import AUTO
from occamgp.inference.stream import StreamedSGPR
from occamgp.inference.svgp import SVGP
from occamgp.model.dataset import Dataset, unmerged
from occamgp.model.means import Mean
from occamgp.policy import Policy
from occamgp.runtime import ranks
from occamgp.runtime.budget import BOUNDED_EFFORT, INTERRUPTED, Budget
from occamgp.runtime.machine import Memory, columns_held
from occamgp.runtime.run import Run
from occamgp.selection.proposals import SearchSpace
from occamgp.tables import inputs
from occamgp.tables.arrays import as_targets, refuse_bad_values
from occamgp.tables.features import Features
from occamgp.tables.layout import Layout
from occamgp.tables.lazy import BlockSource, Lazy, random_rows
from occamgp.tables.table import Floats, Table
from occamgp.tables.training import TrainingTable

STREAMED = (AUTO, StreamedSGPR.name, SVGP.name)


@contextmanager
def _counting_from(span: slice) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the block that starts at row {span.start:,}: {error}") from None


class LazyRows:
    """A Python caller's X and y, of which X is on disk."""

    def __init__(self, X: Any, y: Any, policy: Policy, *, heteroscedastic: bool) -> None:
        self._inputs, self._names = Lazy(X, "X"), None
        self._spans = self._inputs.spans(policy.block_cells)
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
        X, y = (each.take(chosen, self._spans) for each in (self._inputs, self._targets))
        # A bad value is left for `source` to name, which knows its row.
        X, y = (a if isinstance(a, Table) else np.where(abs(a) < 1e100, a, np.nan) for a in (X, y))
        targets, names = as_targets(y, len(chosen))
        return X, targets, self._names or names

    def source(self, layout: Layout, sample: Floats) -> BlockSource:
        def read(span: slice) -> tuple[Floats, Floats]:
            X, y = self._block(span)
            return inputs.encode(layout, X), as_targets(y, len(X), sample)[0]

        return BlockSource(self._spans, read)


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
    def of(cls, source: BlockSource, sample: Floats, budget: Budget) -> "Census":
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

    source: BlockSource
    census: Census
    index: int
    features: Features
    mean: Mean
    sample: Dataset

    def __len__(self) -> int:
        return len(self.source.spans)

    def __getitem__(self, number: int) -> Dataset | None:
        encoded, targets = self.source.read(self.source.spans[number])
        if _checksum(encoded, targets) != self.census.checksums[number]:
            raise InputError(
                "The table's rows changed between two passes; leave its file alone during the fit, "
                "and write the result of a lazy query to a Parquet file first."
            )
        if not (present := ~np.isnan(targets[:, self.index])).any():
            return None
        encoded, centre = encoded[present], self.sample.centre
        seen = self.features.inputs(encoded)
        centred = targets[present, self.index] - self.mean.at(seen)
        return replace(
            unmerged(seen, centred, centre.device),
            noise_features=centre.new_tensor(self.features.noise_features(encoded)),
            centre=centre,
        )


class StreamedFit(TargetFit):
    """The table's rows are the sample, and its `source` has them all."""

    def __init__(
        self, table: TrainingTable, index: int, space: SearchSpace, run: Run, census: Census
    ) -> None:
        super().__init__(table, index, replace(space, method=SVGP.name), run)
        self._collapsed, self._census = space.method == StreamedSGPR.name, census
        self._sampled: TargetModel | None = None

    def _of_sample(self, found: TargetModel, **changes: Any) -> TargetModel:
        diagnostics = replace(found.diagnostics, sampled_rows=found.evidence.rows, **changes)
        gp = replace(found.gp, likelihood=found.gp.noise.replace(per_row=None))
        return replace(found, diagnostics=diagnostics, gp=gp)

    def fit(self, run: Run) -> TargetModel:
        driver, own = self._driver(run.share(2))
        self._sampled = found = self.column.model(selection := driver.fit(), own)
        # Passes over all the rows take what they take: only their number is bounded.
        run, census, column = run.share(1, effort=math.inf), self._census, self.column
        assert column.table.source is not None
        sample, rows, best = self.task.data, census.counts[column.index], selection.best
        mean = found.gp.mean.centred_on(np.array([census.means[column.index]]))
        candidate = best.proposal.candidate
        candidate = replace(candidate, template=replace(candidate.template, mean=mean))
        blocks = _Blocks(column.table.source, census, column.index, column.features, mean, sample)
        inference = StreamedSGPR(
            sample, run, blocks, rows, found.posterior.inputs, per_point=self._collapsed
        )
        try:
            if self._collapsed:
                inference.optimise(candidate)
            inferred = inference.infer(candidate.gp)
        except NumericalError as error:
            raise InputError(
                f"The pass over all the rows broke down, as {error}; look for extreme values, "
                "or name a rougher kernel such as 'matern32'."
            ) from None
        stop_reason = run.budget.refusal or (
            BOUNDED_EFFORT if inference.cut_short else found.diagnostics.stop_reason
        )
        changes = {"distinct_rows": 0, "tried": [], "jitter": inferred.jitter}
        whole = replace(inferred.evidence, rows=rows, targets=census.fingerprints[column.index])
        # Each parameter's posterior narrows with the root of the number of rows.
        gain = selection.average.gain - len(candidate.free_point) * math.log(rows / sample.rows) / 2
        return replace(
            self._of_sample(found, stop_reason=stop_reason, **changes),
            integrated=found.integrated
            and evidence.integrated(whole, gain, selection.average.stderr),
            gp=inferred.gp,
            posterior=inferred.posterior,
            evidence=whole,
        )

    def best_so_far(self, run: Run) -> TargetModel:
        found = self._sampled or super().best_so_far(run)
        warning = (
            f"There was time to fit only a sample of {found.evidence.rows:,} rows, which the "
            "evidence is of."
        )
        warnings = [*found.diagnostics.warnings, warning]
        return self._of_sample(found, stop_reason=INTERRUPTED, warnings=warnings)
