"""The rows of `occamgp predict --grid`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from occamgp.cli.columns import names_in
from occamgp.errors import InputError
from occamgp.fitted.grids import Grid, map_columns
from occamgp.fitted.model import TableModel
from occamgp.fitted.regions import decoded
from occamgp.runtime.threads import chunks
from occamgp.tables.frames import typed_table
from occamgp.tables.table import Table, quoted

_MOST_ALONG = 10_000


@dataclass(frozen=True)
class GridRequest:
    shape: tuple[int, int]
    over: list[str]

    @classmethod
    def of(cls, size: str, over: list[str]) -> Self:
        found = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[x,]\s*([0-9]{1,9}))?\s*", size.lower())
        shape = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 2 <= min(shape) <= max(shape) <= _MOST_ALONG:
            raise InputError(
                f"--grid takes from 2 to {_MOST_ALONG:,} points along each side, as 100 or "
                f"200x100; got {quoted(size)}."
            )
        return cls(shape, over)

    def pieces(self, model: TableModel, cells: int) -> Iterator[Table]:
        """Of about so many `cells` each."""
        inputs = Table(source="The model", names=model.layout.names, columns=[])
        if not self.over and map_columns(model) is None:
            raise InputError("Say which two inputs the grid is over, as --over a,b.")
        grid = Grid.over(model, names_in(inputs, self.over) or None, self.shape)
        for span in chunks(len(grid), 1 + cells // len(inputs.names)):
            rows = decoded(model.layout, grid.encoded(span))
            table = typed_table("The grid", rows.columns, rows.get_columns())
            if rows.width > 2 and not span.start:
                table.notices.append(
                    "The other inputs are held at their medians or commonest categories."
                )
            yield table
