"""A target's mean and standard deviation over two inputs."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.axes import Axes

from occamgp.fitted.findings import Findings
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.grids import Grid
from occamgp.report.drawing import AS_TEXT, dots, input_label, label_axes, positions, short
from occamgp.report.ticks import PlainNumbers
from occamgp.tables.places import is_in_degrees, place_of
from occamgp.tables.table import Floats

MOST_MARKED = 1000  # rows; more would hide the map
_MOST_STRETCH = 4.0  # of a map that is drawn to scale


def shape_for(found: Findings) -> tuple[int, int]:
    """About as fine as the rows are."""
    side = int(np.clip(math.sqrt(len(found.encoded)), 80, 200))
    return side, side


@dataclass(frozen=True)
class Map:
    found: Findings
    grid: Grid
    mean: Floats
    std: Floats

    @classmethod
    def of(cls, model: GPModel, found: Findings, grid: Grid) -> Self:
        predictor = model.predictors[model.targets.index(found.target)]
        moments = predictor.predictive(
            grid.encoded(slice(None)), "variance", latent=False
        ).moments()
        return cls(found, grid, *(each.reshape(len(grid.up), -1) for each in moments))

    def _aspect(self) -> float | None:
        """The length of a unit of the second input over one of the first, if they are a place."""
        grid, layout = self.grid, self.found.layout
        if grid.columns != place_of(layout):
            return None
        in_degrees = is_in_degrees(layout)
        found = 1 / max(math.cos(math.radians(grid.up.mean())), 1e-9) if in_degrees else 1.0
        height = found * np.ptp(grid.up) / np.ptp(grid.across)
        return found if 1 / _MOST_STRETCH < height < _MOST_STRETCH else None

    def draw(self, ax: Axes, *, std: bool) -> None:
        found, grid, (first, second) = self.found, self.grid, self.grid.columns
        place = positions(found, first, grid.across, ax)
        colours, values = ("magma", self.std) if std else ("viridis", self.mean)
        # Far from the rows a warp can run wild, which must not take all the colours.
        seen = found.rows.values
        top = min(values.max(), np.ptp(seen) / 2 if std else seen.max())
        top = top if top > values.min() else values.max()
        mesh = ax.pcolormesh(
            place(grid.across), grid.up, values, cmap=colours, vmax=top, rasterized=True
        )
        limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        if std and len(found.encoded) <= MOST_MARKED:
            rows = found.encoded[~np.isnan(found.encoded[:, [first, second]]).any(axis=1)]
            dots(ax, place(rows[:, first]), rows[:, second], "white")
        ax.set(**limits, aspect=self._aspect() or "auto")
        beyond = "max" if top < values.max() else "neither"
        bar = ax.inset_axes((1.03, 0, 0.04, 1))
        ax.figure.colorbar(mesh, cax=bar, extend=beyond, format=PlainNumbers())
        title = f"{'standard deviation' if std else 'mean'} of {short(found.target.name)}"
        ax.set_title(title, loc="left", fontsize="medium", **AS_TEXT)
        label_axes(ax, input_label(found, first), input_label(found, second))
