"""Each picture, drawn on a Matplotlib axis from one target's `Findings`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter, StrMethodFormatter, SymmetricalLogLocator
from scipy.special import ndtr

from occamgp.fitted.evidence_words import is_from_below
from occamgp.fitted.findings import Effect, Findings
from occamgp.fitted.relevance import InputFindings, KernelFindings
from occamgp.numerals import rounded
from occamgp.report.drawing import (
    AS_TEXT,
    BLUE,
    GREY,
    MOST_BARS,
    ORANGE,
    as_percentages,
    bars,
    dots,
    inches_across,
    input_label,
    label_axes,
    positions,
    response_label,
    rug,
    short,
)
from occamgp.tables.table import Floats

_CYCLES_SHOWN = 5


def bracket(found: KernelFindings, ax: Axes) -> None:
    diagnostics, evidence = found.target.diagnostics, found.target.evidence
    final, name = evidence.estimate, "evidence" if evidence.stderr == 0 else "estimate"
    if np.isnan(final):
        final, name = evidence.lower, "lower bound"
    if from_below := is_from_below(evidence):
        final, name = max(each[1] for each in diagnostics.brackets), "bound"
    total = max([1.0, *(each[0] for each in (*diagnostics.trace, *diagnostics.brackets))])
    ax.axhline(0, color="black", linewidth=0.8)
    if diagnostics.trace:
        work, values = np.array(diagnostics.trace).T
        ax.plot(
            work / total,
            values - final,
            ".",
            color=GREY,
            markersize=3,
            label="training steps (no bound)",
        )
    work, lower, upper = np.array(diagnostics.brackets).reshape(-1, 3).T
    ax.fill_between(work / total, lower - final, upper - final, color=BLUE, alpha=0.12, linewidth=0)
    if not from_below:
        ax.plot(work / total, upper - final, "v-", color=ORANGE, markersize=5, label="upper bound")
    label = "bound on all rows" if from_below else "lower bound"
    ax.plot(work / total, lower - final, "^-", color=BLUE, markersize=5, label=label)
    ax.set_yscale("symlog", linthresh=1)
    locator = SymmetricalLogLocator(base=10, linthresh=1)
    locator.set_params(numticks=9)
    ax.yaxis.set_major_locator(locator)
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    ax.autoscale_view()
    ax.set_ylim(min(ax.get_ylim()[0], -2), max(ax.get_ylim()[1], 2))
    ax.set_xlim(left=0)
    ncols = 3 if inches_across(ax) > 4.5 else 2
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=ncols, frameon=False, fontsize="small")
    ax.xaxis.set_major_formatter(PercentFormatter(1.0))
    label_axes(ax, "progress of the fit, by counted work", f"nats from the final {name}")


def relevance(found: InputFindings, ax: Axes) -> None:
    ranked = list(found.relevance.items())[:MOST_BARS]
    names = [found.layout.names[column] for column, _ in ranked]
    bars(ax, names, [share for _, share in ranked], BLUE, "{:.0%}".format)
    ax.xaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    ax.set_xlim(0, max(ax.get_xlim()[1], 0.1))
    label_axes(ax, f"share of the spread of {response_label(found)}", "")


def effect(found: Findings, column: int, ax: Axes) -> None:
    rows = found.rows  # the curve is for one unit of exposure, or one trial
    sizes = rows.conditions.sizes(len(rows.values))
    curve_along(found, column, found.effect(column), rows.values / sizes, ax)


def curve_along(
    found: InputFindings, column: int, curve: Effect, targets: Floats, ax: Axes
) -> None:
    """`targets` are those of the findings' rows."""
    place = positions(found, column, curve.grid, ax)
    shown = curve.observation if curve.function is None else curve.function
    assert shown is not None
    x, (low, middle, high) = place(curve.grid), shown.T
    if found.features.categorical[column]:
        ax.errorbar(
            x, middle, [middle - low, high - middle], fmt="o", color=BLUE, capsize=4, zorder=3
        )
    else:
        band = "observation, 95%" if curve.function is None else "function, 95%"
        ax.fill_between(x, low, high, color=BLUE, alpha=0.25, linewidth=0, label=band)
        ax.plot(x, middle, color=BLUE, linewidth=1.6 if len(x) <= 600 else 0.7)
    values = found.encoded[:, column]
    if curve.observation is not None and found.varying == [column]:
        inside = np.isin(values, found.observed(column))
        dots(ax, place(values[inside]), targets[inside], "black", label="data")
        if not found.features.categorical[column]:
            ends = curve.observation[:, 0], curve.observation[:, 2]
            if curve.function is not None:
                ax.fill_between(
                    x, *ends, color=BLUE, alpha=0.12, linewidth=0, label="observation, 95%"
                )
            ax.legend(edgecolor="none", framealpha=0.9, fontsize="small")
    elif not found.features.categorical[column]:
        rug(found, column, place, ax)
    label_axes(ax, input_label(found, column), short(found.target_name))


def components(found: Findings, ax: Axes) -> None:
    sizes = sorted(zip(found.term_sizes, (name for _, name in found.terms), strict=True))
    sizes = sizes[::-1][:MOST_BARS]
    noise = found.target.noise_variance
    if found.target.is_gaussian:
        noise = float(found.rows.unmerged()[2].mean())
    shown = sizes if np.isnan(noise) else [*sizes, (noise**0.5, "noise")]
    names, lengths = [name for _, name in shown], [size for size, _ in shown]
    bars(ax, names, lengths, [BLUE] * len(sizes) + [GREY], rounded)
    label_axes(ax, f"spread, in units of {response_label(found)}", "")


def term(found: Findings, number: int, column: int, ax: Axes) -> None:
    kernel, name = found.terms[number]
    grid = found.grid(column)
    for period in [period for c, period in found.periods(kernel) if c == column][:1]:
        grid = np.linspace(max(grid[0], grid[-1] - _CYCLES_SHOWN * period), grid[-1], 400)
    x, categorical = positions(found, column, grid, ax)(grid), found.features.categorical
    values = found.mean_of(kernel, found.along(column, grid))
    ax.plot(x, values, "o" if categorical[column] else "-", color=BLUE, linewidth=1.2)
    ax.set_title(short(name, int(10 * inches_across(ax))), loc="left", fontsize="medium", **AS_TEXT)
    label_axes(ax, input_label(found, column), f"part of {response_label(found)}")


def calibration(found: Findings, ax: Axes) -> None:
    coverage(ndtr(found.left_out.residual[found.rows.present][found.scored]), "left-out rows", ax)


def coverage(below: Floats, label: str, ax: Axes) -> None:
    """From the probability that each row's prediction puts below its target."""
    needed = np.sort(np.abs(2 * below - 1))
    levels = np.linspace(0, 1, 101)
    chance = 2 * np.sqrt(levels * (1 - levels) / len(needed))
    ax.fill_between(levels, levels - chance, levels + chance, color=GREY, alpha=0.2, linewidth=0)
    ax.plot(levels, levels, color=GREY, linewidth=0.8, label="ideal, and chance")
    inside = np.searchsorted(needed, levels, side="right") / len(needed)
    ax.plot(levels, inside, color=BLUE, label=label)
    as_percentages(ax)
    ax.legend(frameon=False, fontsize="small", loc="lower right")
    label_axes(ax, "interval", "rows inside it")


def residuals(found: Findings, ax: Axes) -> None:
    mean, residual = (
        x[found.rows.present][found.scored] for x in (found.left_out.mean, found.left_out.residual)
    )
    ax.axhspan(-1.96, 1.96, color=GREY, alpha=0.15, linewidth=0)
    dots(ax, mean, residual, BLUE)
    label_axes(
        ax,
        f"{short(found.target.name)}, predicted from the other rows",
        "error in standard deviations",
    )
