"""What the pictures share: colours, labels and axes for inputs."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from occamgp.fitted.relevance import MOST_LEVELS, InputFindings
from occamgp.fitted.summary import printable
from occamgp.numerals import rounded
from occamgp.report.ticks import write_numbers_plainly
from occamgp.tables.layout import DATE, TIME, ZONED_DATE
from occamgp.tables.table import Floats

BLUE, ORANGE, GREY = "#1f63a8", "#d9730d", "#6b7280"
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name may hold $ or \
_SLANTED = {"rotation": 50, "ha": "right", "rotation_mode": "anchor", "fontsize": "small"}
MOST_DOTS, MOST_BARS, _LONGEST_LABEL = 3000, 15, 36


def short(name: str, longest: int = _LONGEST_LABEL) -> str:
    name = printable(name)
    return name if len(name) <= longest else name[: longest - 1] + "…"


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(textwrap.fill(x, int(10 * inches_across(ax)) + 4), **AS_TEXT)
    ax.set_ylabel(y, **AS_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    write_numbers_plainly(ax)


def inches_across(ax: Axes) -> float:
    return float(ax.bbox.width / ax.figure.dpi)


def _some(count: int) -> Any:
    return np.random.default_rng(0).permutation(count)[:MOST_DOTS]


def dots(ax: Axes, x: Any, y: Floats, colour: str, **style: Any) -> None:
    shown, size = _some(len(y)), 14 if len(y) < 200 else 5
    opacity = 0.7 if len(y) < 1000 else 0.35
    ax.scatter(
        x[shown], y[shown], size, colour, alpha=opacity, linewidths=0, rasterized=True, **style
    )


def bars(
    ax: Axes, names: list[str], lengths: list[float], colours: Any, form: Callable[[float], str]
) -> None:
    drawn = ax.barh(range(len(names)), lengths, color=colours, height=0.65)
    ax.bar_label(drawn, list(map(form, lengths)), padding=3, fontsize="small")
    ax.set_yticks(range(len(names)), list(map(short, names)), **AS_TEXT)
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)
    ax.margins(x=0.15)


def response_label(found: InputFindings) -> str:
    return found.response.format(short(found.target_name))


def positions(found: InputFindings, column: int, grid: Floats, ax: Axes) -> Any:
    """Lays out the axis for an input, and returns the function that places its values."""
    own = found.layout.columns[column]
    if found.features.categorical[column]:
        names = [value_in_words(found, column, code) for code in grid]
        fits = (1 + max(map(len, names), default=0)) * len(names) < 10 * inches_across(ax)
        slant: dict[str, Any] = {} if fits else _SLANTED
        ax.set_xticks(range(len(grid)), names, **slant, **AS_TEXT)
        ax.set_xlim(-0.5, len(grid) - 0.5)
        return lambda codes: np.where(np.isin(codes, grid), np.searchsorted(grid, codes), np.nan)
    if (
        own.kind in (DATE, ZONED_DATE) and grid[0] > -7e5 and grid[-1] < 2.8e6
    ):  # the years 1 to 9999
        most = max(4, int(1.2 * inches_across(ax)))
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=most))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        return lambda days: (days * 8.64e10).astype("datetime64[us]")
    return lambda values: values


def value_in_words(found: InputFindings, column: int, value: float) -> str:
    own = found.layout.columns[column]
    if found.features.categorical[column]:
        return short(own.label(value) or "missing")
    if own.kind in (DATE, ZONED_DATE):
        return str(np.datetime64(int(value // 1), "D"))
    return rounded(value, 6)


def input_label(found: InputFindings, column: int) -> str:
    label, levels = short(found.layout.names[column]), found.layout.columns[column].categories
    if len(levels) > MOST_LEVELS:
        return f"{label} (commonest {MOST_LEVELS} of {len(levels):,})"
    return label + " (hours)" * (found.layout.columns[column].kind == TIME)


def rug(found: InputFindings, column: int, place: Any, ax: Axes) -> None:
    """Marks that show where an input's values lie."""
    marks = place(np.quantile(found.observed(column), np.linspace(0.01, 0.99, 50)))
    ax.plot(marks, np.full(50, 0.02), "|", color=GREY, transform=ax.get_xaxis_transform())


def as_percentages(ax: Axes) -> None:
    ax.set(xlim=(0, 1), ylim=(0, 1))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1.0))
