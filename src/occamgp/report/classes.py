"""A classifier's pictures."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from occamgp.fitted.class_findings import OfClasses
from occamgp.report.drawing import (
    BLUE,
    GREY,
    ORANGE,
    as_percentages,
    inches_across,
    input_label,
    label_axes,
    positions,
    rug,
    short,
)

_RINGED: dict[str, Any] = {"edgecolors": "white", "linewidths": 0.4, "rasterized": True}
_MAP_SIDE, _ROWS_PER_BIN, _MOST_BINS = 120, 30, 10


def name_of_class(found: OfClasses, number: int) -> str:
    return short(str(found.classes[number]))


def _colours(found: OfClasses) -> dict[int, tuple[float, float, float]]:
    palette: list[Any] = [BLUE, ORANGE, *(colormaps["tab10"](i) for i in range(2, 10))]
    return {number: to_rgb(colour) for number, colour in zip(found.shown, palette, strict=False)}


def _legend(found: OfClasses, ax: Axes) -> None:
    """Above the picture, where it hides nothing."""
    colours = _colours(found)
    handles = [
        Line2D([], [], color=colour, marker="s", linestyle="") for colour in colours.values()
    ]
    names, inches = [name_of_class(found, number) for number in colours], inches_across(ax)
    columns = max(1, int(inches / (0.4 + 0.07 * max(map(len, names)))))
    style = {"frameon": False, "fontsize": "small", "handletextpad": 0, "columnspacing": 0.6}
    legend = ax.legend(
        handles, ["x"] * len(names), loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, **style
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, usetex=False)  # a label may hold $, or begin with _


def effect(found: OfClasses, column: int, ax: Axes) -> None:
    grid, categorical = found.grid(column), found.features.categorical[column]
    place, values = (
        positions(found, column, grid, ax),
        found.probabilities(found.along(column, grid)),
    )
    for number, colour in _colours(found).items():
        ax.plot(place(grid), values[:, number], "o" if categorical else "-", color=colour)
    if not categorical:
        rug(found, column, place, ax)
    ax.set_ylim(-0.06, 1.03)
    ax.yaxis.set_major_formatter(PercentFormatter(1.0))
    _legend(found, ax)
    label_axes(ax, input_label(found, column), "probability")


def plane(found: OfClasses, ax: Axes) -> None:
    """Each place takes its likeliest class's colour, as strongly as that is sure."""
    (first, second), colours = found.varying, _colours(found)
    ends = [
        (np.min(v) - 0.05 * np.ptp(v), np.max(v) + 0.05 * np.ptp(v))
        for v in map(found.observed, found.varying)
    ]
    x, y = np.meshgrid(*(np.linspace(*each, _MAP_SIDE) for each in ends))
    encoded = found.along(first, x.ravel())
    encoded[:, second] = y.ravel()
    values, chance = found.probabilities(encoded), 1 / len(colours)
    strength = 0.5 * (values.max(axis=1, keepdims=True) - chance) / (1 - chance)
    tint = 1 - strength * (1 - np.array(list(colours.values()))[values.argmax(axis=1)])
    extent = (*ends[0], *ends[1])
    ax.imshow(
        tint.reshape(*x.shape, 3).clip(0, 1),
        extent=extent,
        origin="lower",
        aspect="auto",
        interpolation="bilinear",
    )
    for number, colour in colours.items():
        own = found.encoded[found.labels == number]
        ax.scatter(own[:, first], own[:, second], 14, color=colour, **_RINGED)
    ax.set(xlim=ends[0], ylim=ends[1])
    _legend(found, ax)
    label_axes(ax, input_label(found, first), input_label(found, second))


def calibration(found: OfClasses, ax: Axes) -> None:
    """For two classes, of the second's probability; for more, of the likeliest class's."""
    left_out, labels, label = found.checked
    two = left_out.shape[1] == 2
    said = left_out[:, 1] if two else left_out.max(axis=1)
    right = labels == (1 if two else left_out.argmax(axis=1))
    count = int(np.clip(len(said) // _ROWS_PER_BIN, 2, _MOST_BINS))
    bins = np.minimum((said * count).astype(int), count - 1)
    groups = [bins == number for number in np.unique(bins)]
    x, y, sizes = np.array([(said[g].mean(), right[g].mean(), g.sum()) for g in groups]).T
    chance = 2 * np.sqrt(x * (1 - x) / sizes)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    ax.vlines(
        x, x - chance, x + chance, color=GREY, alpha=0.3, linewidth=5, label="ideal, and chance"
    )
    ax.plot(x, y, "o", color=BLUE, clip_on=False, label=label)
    as_percentages(ax)
    ax.legend(frameon=False, fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    what = name_of_class(found, 1) if two else "the likeliest class"
    label_axes(ax, f"probability given to {what}", "share of rows that are so")
