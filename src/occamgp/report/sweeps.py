"""The picture of a sweep over temperatures and priors."""

import polars as pl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, PercentFormatter

from occamgp.report.drawing import GREY, label_axes, short


def sweep_figure(table: pl.DataFrame, *, classifies: bool) -> Figure:
    figure, levels = Figure((10, 3.4), layout="constrained"), table["temperature"].unique().sort()
    labels = {
        "nll": "test negative log likelihood",
        "error": "test error" if classifies else "test RMSE",
        "calibration": "calibration error",
    }
    priors = table.partition_by("prior", maintain_order=True)
    for ax, (score, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        lines = []
        for own in priors:
            (line,) = ax.plot(own["temperature"], own[score], "o-")
            off = own.filter(pl.col("warnings") != "")
            ax.plot(off["temperature"], off[score], "o", color=line.get_color(), mfc="white")
            lines.append(line)
        ax.set_xscale("log")
        ax.set_xticks(levels, [f"{level:.3g}" for level in levels])
        ax.xaxis.set_minor_locator(NullLocator())
        if score == "calibration" or (classifies and score == "error"):
            ax.yaxis.set_major_formatter(PercentFormatter(1.0))
        label_axes(ax, "temperature", label)
    names = [short(own["prior"][0]).replace("$", r"\$") for own in priors]
    if (table["warnings"] != "").any():
        lines.append(Line2D([], [], marker="o", color=GREY, mfc="white", linestyle=""))
        names.append("the sampler was off")
    figure.legend(lines, names, loc="outside upper center", ncols=5, frameon=False)
    return figure
