"""Each picture, drawn on a Matplotlib axis from one target's `Findings`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter, StrMethodFormatter, SymmetricalLogLocator
from scipy.special import ndtr

from occamgp.fitted.summary import printable
from occamgp.report.findings import MOST_LEVELS, Findings
from occamgp.tables.layout import DATE, TIME, ZONED_DATE
from occamgp.tables.table import Floats

_BLUE, _ORANGE, _GREY = "#1f63a8", "#d9730d", "#6b7280"
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name may hold $ or \
_MOST_POINTS, MOST_BARS, _LONGEST_LABEL, _CYCLES_SHOWN = 3000, 15, 36, 5


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **_AS_TEXT)
    ax.set_ylabel(y, **_AS_TEXT)
    ax.spines[["top", "right"]].set_visible(False)


def _some(count: int) -> Any:
    return np.random.default_rng(0).permutation(count)[:_MOST_POINTS]


def _dots(ax: Axes, x: Any, y: Floats, colour: str, **style: Any) -> None:
    shown, size = _some(len(y)), 14 if len(y) < 200 else 5
    opacity = 0.7 if len(y) < 1000 else 0.35
    ax.scatter(
        x[shown], y[shown], size, colour, alpha=opacity, linewidths=0, rasterized=True, **style
    )


def _bars(ax: Axes, names: list[str], lengths: list[float], colours: Any, form: str) -> None:
    bars = ax.barh(range(len(names)), lengths, color=colours, height=0.65)
    ax.bar_label(bars, [form.format(length) for length in lengths], padding=3, fontsize="small")
    ax.set_yticks(range(len(names)), list(map(_short, names)), **_AS_TEXT)
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)
    ax.margins(x=0.15)


def _warped(found: Findings) -> str:
    return "warped " * (found.target.warp is not None) + _short(found.target.name)


def _positions(found: Findings, column: int, grid: Floats, ax: Axes) -> Any:
    """Lays out the axis for an input, and returns the function that places its values."""
    kind, levels = found.layout.columns[column].kind, found.layout.columns[column].categories
    if found.target.features.categorical[column]:
        names = [_short(levels[int(code)]) for code in grid]
        slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if len("".join(names)) > 30 else {}
        ax.set_xticks(range(len(grid)), names, **slant, **_AS_TEXT)
        ax.set_xlim(-0.5, len(grid) - 0.5)
        return lambda codes: np.where(np.isin(codes, grid), np.searchsorted(grid, codes), np.nan)
    if kind in (DATE, ZONED_DATE) and grid[0] > -7e5 and grid[-1] < 2.8e6:  # the years 1 to 9999
        most = max(4, int(1.4 * ax.bbox.width / ax.figure.dpi))  # by the axis's inches
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=most))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        return lambda days: (days * 8.64e10).astype("datetime64[us]")
    ax.locator_params(axis="x", nbins=6)
    return lambda values: values


def _input_label(found: Findings, column: int) -> str:
    label, levels = _short(found.layout.names[column]), found.layout.columns[column].categories
    if len(levels) > MOST_LEVELS:
        return f"{label} (commonest {MOST_LEVELS} of {len(levels):,})"
    return label + " (hours)" * (found.layout.columns[column].kind == TIME)


def bracket(found: Findings, ax: Axes) -> None:
    account, evidence = found.target.account, found.target.evidence
    final, name = evidence.estimate, "evidence" if evidence.stderr == 0 else "estimate"
    if np.isnan(final):
        final, name = evidence.lower, "lower bound"
    total = max([1.0, *(each[0] for each in (*account.climbed, *account.brackets))])
    ax.axhline(0, color="black", linewidth=0.8)
    if account.climbed:
        work, values = np.array(account.climbed).T
        ax.plot(
            work / total,
            values - final,
            ".",
            color=_GREY,
            markersize=3,
            label="training steps (no bound)",
        )
    work, lower, upper = np.array(account.brackets).reshape(-1, 3).T
    ax.fill_between(
        work / total, lower - final, upper - final, color=_BLUE, alpha=0.12, linewidth=0
    )
    ax.plot(work / total, upper - final, "v-", color=_ORANGE, markersize=5, label="upper bound")
    ax.plot(work / total, lower - final, "^-", color=_BLUE, markersize=5, label="lower bound")
    ax.set_yscale("symlog", linthresh=1)
    locator = SymmetricalLogLocator(base=10, linthresh=1)
    locator.set_params(numticks=9)
    ax.yaxis.set_major_locator(locator)
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    ax.autoscale_view()
    ax.set_ylim(min(ax.get_ylim()[0], -2), max(ax.get_ylim()[1], 2))
    ax.set_xlim(left=0)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize="small")
    ax.xaxis.set_major_formatter(PercentFormatter(1.0))
    _label(ax, "progress of the fit, by counted work", f"nats from the final {name}")


def relevance(found: Findings, ax: Axes) -> None:
    ranked = list(found.relevance.items())[:MOST_BARS]
    names = [found.layout.names[column] for column, _ in ranked]
    _bars(ax, names, [share for _, share in ranked], _BLUE, "{:.0%}")
    ax.xaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    ax.set_xlim(0, max(ax.get_xlim()[1], 0.1))
    _label(ax, f"share of the spread of {_warped(found)}", "")


def effect(found: Findings, column: int, ax: Axes) -> None:
    curve = found.effect(column)
    place = _positions(found, column, curve.grid, ax)
    x, (low, middle, high) = place(curve.grid), curve.function.T
    if found.target.features.categorical[column]:
        ax.errorbar(
            x, middle, [middle - low, high - middle], fmt="o", color=_BLUE, capsize=4, zorder=3
        )
    else:
        ax.fill_between(x, low, high, color=_BLUE, alpha=0.25, linewidth=0, label="function, 95%")
        ax.plot(x, middle, color=_BLUE, linewidth=1.6 if len(x) <= 600 else 0.7)
    values = found.rows.encoded[:, column]
    if curve.observation is not None:
        inside = np.isin(values, found.observed(column))
        _dots(ax, place(values[inside]), found.rows.values[inside], "black", label="data")
        if not found.target.features.categorical[column]:
            ends = curve.observation[:, 0], curve.observation[:, 2]
            ax.fill_between(
                x, *ends, color=_BLUE, alpha=0.12, linewidth=0, label="observation, 95%"
            )
            ax.legend(edgecolor="none", framealpha=0.9, fontsize="small")
    elif not found.target.features.categorical[column]:
        marks = place(np.quantile(found.observed(column), np.linspace(0.01, 0.99, 50)))
        ax.plot(marks, np.full(50, 0.02), "|", color=_GREY, transform=ax.get_xaxis_transform())
    _label(ax, _input_label(found, column), _short(found.target.name))


def components(found: Findings, ax: Axes) -> None:
    sizes = sorted(zip(found.term_sizes(), (name for _, name in found.terms), strict=True))
    sizes = sizes[::-1][:MOST_BARS]
    noise = float(found.rows.unmerged()[2].mean().sqrt())
    names, lengths = [*(name for _, name in sizes), "noise"], [*(size for size, _ in sizes), noise]
    _bars(ax, names, lengths, [_BLUE] * len(sizes) + [_GREY], "{:.3g}")
    _label(ax, f"standard deviation, in units of {_warped(found)}", "")


def term(found: Findings, number: int, column: int, ax: Axes) -> None:
    kernel, name = found.terms[number]
    grid = found.grid(column)
    for period in [period for c, period in found.periods(kernel) if c == column][:1]:
        grid = np.linspace(max(grid[0], grid[-1] - _CYCLES_SHOWN * period), grid[-1], 400)
    x, categorical = _positions(found, column, grid, ax)(grid), found.target.features.categorical
    values = found.mean_of(kernel, found.along(column, grid))
    ax.plot(x, values, "o" if categorical[column] else "-", color=_BLUE, linewidth=1.2)
    ax.set_title(_short(name), loc="left", fontsize="medium", **_AS_TEXT)
    _label(ax, _input_label(found, column), f"part of {_warped(found)}")


def calibration(found: Findings, ax: Axes) -> None:
    needed = np.sort(2 * ndtr(np.abs(found.left_out.residual[found.rows.present])) - 1)
    levels = np.linspace(0, 1, 101)
    chance = 2 * np.sqrt(levels * (1 - levels) / len(needed))
    ax.fill_between(levels, levels - chance, levels + chance, color=_GREY, alpha=0.2, linewidth=0)
    ax.plot(levels, levels, color=_GREY, linewidth=0.8, label="ideal, and chance")
    inside = np.searchsorted(needed, levels, side="right") / len(needed)
    ax.plot(levels, inside, color=_BLUE, label="left-out rows")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1.0))
    ax.legend(frameon=False, fontsize="small", loc="lower right")
    _label(ax, "interval", "rows inside it")


def residuals(found: Findings, ax: Axes) -> None:
    mean, residual = (x[found.rows.present] for x in (found.left_out.mean, found.left_out.residual))
    ax.axhspan(-1.96, 1.96, color=_GREY, alpha=0.15, linewidth=0)
    _dots(ax, mean, residual, _BLUE)
    ax.locator_params(axis="x", nbins=6)
    _label(
        ax,
        f"{_short(found.target.name)}, predicted from the other rows",
        "error in standard deviations",
    )
