"""The chart of a forecast."""

import io
import math
from collections.abc import Sequence
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from occamgp.fitted.forecast import ForecastLines
from occamgp.report.drawing import AS_TEXT, BLUE, GREY, label_axes, short

_PAST_PER_STEP, _FEWEST_PAST = 5, 60


def _placed(times: pl.Series) -> Any:
    """By the local clock."""
    return (times.dt.replace_time_zone(None) if times.dtype == pl.Datetime else times).to_numpy()


def chart(lines: ForecastLines, ax: Axes) -> None:
    shown = slice(-max(_FEWEST_PAST, _PAST_PER_STEP * len(lines.future)), None)
    future, marker = _placed(lines.future), "o" if len(lines.future) < 4 else None
    ax.plot(_placed(lines.past)[shown], lines.values[shown], color=GREY, lw=1, label="observed")
    ax.plot(future, lines.mean, color=BLUE, lw=1.5, marker=marker, label="forecast")
    band: dict[str, Any] = {"color": BLUE, "alpha": 0.2, "lw": 4 * (len(future) == 1)}
    ax.fill_between(
        future, lines.lower, lines.upper, label=f"{100 * lines.level:.3g}% interval", **band
    )
    if lines.past.dtype.is_temporal():
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    label_axes(ax, short(lines.past.name), short(lines.target))
    ax.set_title(short(lines.series) if lines.series else "", loc="left", **AS_TEXT)
    ax.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=3,
        frameon=False,
        fontsize="small",
        borderaxespad=0,
    )


def charts(series: Sequence[ForecastLines]) -> bytes:
    """As a PNG file."""
    wide = 1 + (len(series) > 3)
    tall = math.ceil(len(series) / wide)
    figure = Figure(figsize=(9 if wide == 1 else 14, 1 + 2.6 * tall), layout="constrained")
    for number, lines in enumerate(series, start=1):
        chart(lines, figure.add_subplot(tall, wide, number))
    figure.savefig(out := io.BytesIO(), format="png", dpi=130, metadata={"Software": "occamgp"})
    return out.getvalue()
