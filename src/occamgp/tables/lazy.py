"""Rows that stay on disk: a memory-mapped array, or a lazy frame such as a Parquet file's."""

import mmap
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from occamgp.errors import InputError
from occamgp.tables.frames import typed_table
from occamgp.tables.table import MOST_CELLS, Floats, Table, check_size


class Lazy:
    """`values` may also be an array in memory.

    A frame's columns can be given other `names`, and some be `declared` as categories.
    """

    def __init__(
        self,
        values: Any,
        source: str,
        names: Callable[[list[str]], list[str]] = list,
        declared: Collection[str] = (),
    ) -> None:
        self._values, self._source, self._rename = values, source, names
        self._declared = declared
        if isinstance(values, pl.LazyFrame):
            self.rows: int = self._collect(values.select(pl.len())).item()
            self.columns = len(values.collect_schema())
        else:
            self.rows, self.columns = len(values), int(np.prod(values.shape[1:]))
        check_size(source, 0, self.columns)

    @staticmethod
    def serves(values: Any) -> bool:
        mapped = isinstance(values, np.memmap) and values.dtype.kind in "biuf"
        return (mapped and values.ndim in (1, 2)) or isinstance(values, pl.LazyFrame)

    @property
    def is_over_the_limit(self) -> bool:
        """Of a table that is held whole."""
        return self.rows * self.columns > MOST_CELLS

    def spans(self, cells: int) -> list[slice]:
        """Blocks of about so many cells."""
        size = max(256, cells // max(1, self.columns))
        return [slice(start, min(start + size, self.rows)) for start in range(0, self.rows, size)]

    def _collect(self, frame: pl.LazyFrame) -> pl.DataFrame:
        try:
            return frame.collect()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(
                f"{self._source} cannot be read, and may be a damaged Parquet file; copy or write "
                "it again."
            ) from error

    def block(self, span: slice) -> Any:
        """A `Table` of a frame's rows, or a copy of an array's."""
        values = self._values
        if isinstance(values, pl.LazyFrame):
            frame = self._collect(values.slice(span.start, span.stop - span.start))
            names = self._rename(frame.columns)
            declared = [i for i, name in enumerate(frame.columns) if name in self._declared]
            table = typed_table(self._source, names, frame.get_columns(), declared=declared)
            return replace(table, origins=range(span.start, span.stop))
        found = np.array(values[span], dtype=np.float64, order="C")
        # Pages once read would count as held. Those of a copy-on-write map may hold changes.
        mapping = getattr(values, "_mmap", None)
        if mapping is not None and values.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)
        return found

    def take(self, rows: NDArray[np.int64], spans: list[slice]) -> Any:
        """As `block`, for these sorted rows, by way of those `spans`."""
        parts: list[Any] = []
        for span in spans:
            own = rows[slice(*np.searchsorted(rows, [span.start, span.stop]))] - span.start
            if not len(own):
                continue
            block = self.block(span)
            if isinstance(block, Table):
                block = replace(block, columns=[column.gather(own) for column in block.columns])
            parts.append(block if isinstance(block, Table) else block[own])
        if not isinstance(parts[0], Table):
            return np.concatenate(parts)
        columns = [pl.concat(each) for each in zip(*(part.columns for part in parts), strict=True)]
        return replace(parts[0], columns=columns, origins=rows)


def random_rows(rows: int, count: int, seed: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng([seed, 3]).choice(rows, count, replace=False))


@dataclass(frozen=True)
class BlockSource:
    """A table's blocks. `read` gives a span's encoded inputs (n, D) and its targets (n, T)."""

    spans: list[slice]
    read: Callable[[slice], tuple[Floats, Floats]]

    @property
    def rows(self) -> int:
        return int(self.spans[-1].stop)
