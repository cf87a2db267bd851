"""What was chosen, why the fit stopped, and what to worry about, in plain words."""

import math
from collections.abc import Iterator

import numpy as np

from occamgp.auto import budget
from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.stationary import NAMES
from occamgp.storage.model import Regression, TargetModel
from occamgp.tables import layout as kinds
from occamgp.tables.layout import Layout
from occamgp.tables.table import counted

Lines = Iterator[tuple[str, str]]

_STOPS = {
    budget.TOLERANCE: "the lower bound is within the tolerance",
    budget.BOUNDED_EFFORT: "the bound on effort was reached",
    budget.TIME_LIMIT: "the time limit was reached",
    budget.INTERRUPTED: "interrupted; this is the best state so far",
}
_UNITS = {kinds.DATE: " days", kinds.ZONED_DATE: " days", kinds.TIME: " hours"}
_LABEL, _WIDTH, _MOST_LISTED = 14, 100, 60


def kernel_name(kernel: Kernel) -> str:
    """The name that `kernel=` takes, or else the kernel written out."""
    return NAMES.get(type(kernel)) or " ".join(repr(kernel).split())


def _printable(name: str) -> str:
    return name if name and name.isprintable() else repr(name)


def _list(label: str, items: list[str]) -> Lines:
    """Items that are never split across lines."""
    if len(items) > _MOST_LISTED:
        items = [*items[:_MOST_LISTED], f"and {len(items) - _MOST_LISTED:,} more"]
    line: list[str] = []
    for item in items:
        if line and len(", ".join([*line, item])) >= _WIDTH - _LABEL:
            yield label, ", ".join(line) + ","
            label, line = "", []
        line.append(item)
    if line:
        yield label, ", ".join(line)


def _column_lines(layout: Layout) -> Lines:
    columns = [(_printable(column.name), column) for column in layout.columns]
    levels = [f"{name} ({len(c.categories):,})" for name, c in columns if c.kind == kinds.CATEGORY]
    yield from _list("Categories", levels)
    yield from _list("Dates, times", [name for name, c in columns if c.kind in _UNITS])
    yield from _list("Left out", [f"{name} ({c.reason})" for name, c in columns if c.reason])


def _data_lines(model: Regression, target: TargetModel) -> Lines:
    rows, distinct, features = target.evidence.rows, target.account.distinct_rows, target.features
    data = counted(rows, "row") + (f" ({distinct:,} distinct)" if distinct < rows else "")
    used = np.array([column.kind != kinds.UNUSED for column in model.layout.columns])
    yield "Data", f"{data}, {counted(int(used.sum()), 'input')}, target {_printable(target.name)}"
    if rows < model.rows:
        yield "", f"{counted(model.rows - rows, 'row')} with a missing target left out"
    names = np.array([_printable(name) for name in model.layout.names], dtype=object)
    yield from _list("Constant", names[used & features.constant].tolist())
    gaps = [
        f"{name} ({count:,})" for name, count in zip(names, features.gaps, strict=True) if count
    ]
    yield from _list("Missing", gaps)


def _kernel_lines(layout: Layout, target: TargetModel) -> Lines:
    kernel = target.kernel
    if not isinstance(kernel, Stationary) or type(kernel) not in NAMES:
        yield "Kernel", kernel_name(kernel)
        return
    yield "Kernel", f"{kernel_name(kernel)}, variance {kernel.variance:.4g}"
    names = [_printable(name) for name in target.features.input_names(layout)]
    lengths, tied = np.broadcast_to(kernel.lengthscale, len(names)), set(target.account.tied)
    units = [_UNITS.get(column.kind, "") for column in layout.columns] + [""] * len(names)
    hidden = tied | set(np.flatnonzero(target.features.constant).tolist())
    pairs = [
        f"{name} {lengths[i]:.4g}{units[i]}" for i, name in enumerate(names) if i not in hidden
    ]
    if tied:
        pairs.append(f"one shared by {counted(len(tied), 'input')}, each in units of its spread")
    yield from _list("Lengthscales", pairs)
    yield from _list("Compressed", [names[each.column] for each in kernel._geometry.compressed])


def _noise(target: TargetModel) -> str:
    noise = target.noise
    text = f"variance {noise.variance:.4g}"
    if noise.per_row is not None:
        text = f"variance from {np.nanmin(noise.per_row):.4g} to {np.nanmax(noise.per_row):.4g}"
    text += ", as given" if noise.known else ", varying with the inputs" * any(noise.form.curves)
    text += ", and more where an input is missing" * bool(noise.form.gaps)
    return f"{text} (floor {target.account.noise_floor:.2g})"


def _inference_lines(target: TargetModel) -> Lines:
    account, evidence = target.account, target.evidence
    method = evidence.method
    if account.neighbours:
        method += f", {account.neighbours} per row"
    if account.inducing:
        method += f", {counted(account.inducing, 'inducing point')}"
        method += f" with relative jitter {account.jitter:g}"
    yield "Method", f"{method}; ran on {account.path}"
    yield "Evidence", f"proven between {evidence.lower:,.2f} and {evidence.upper:,.2f} nats"
    if math.isnan(evidence.estimate):
        yield "", "no estimate"
    elif evidence.stderr == 0:
        yield "", f"exactly {evidence.estimate:,.2f}"
    else:
        gap = (evidence.estimate - evidence.lower) / evidence.rows
        estimate = f"estimate {evidence.estimate:,.2f} +/- {evidence.stderr:,.2f}"
        yield "", f"{estimate}, {gap:.2g} per row above the lower bound"
    best: dict[str, float] = {}
    for name, score in sorted(account.tried, key=lambda pair: -pair[1]):
        best.setdefault(name, score)
    if set(best) <= set(NAMES.values()):
        yield from _list("Runners-up", [f"{name} {score:,.1f}" for name, score in best.items()][1:])
    if account.coverage is not None:
        yield "Calibration", f"{account.coverage:.1%} of left-out rows lie in their 95% interval"
    yield "Stopped", f"{account.stop_reason}: {_STOPS[account.stop_reason]}"


def _target_lines(model: Regression, target: TargetModel, *, first: bool) -> Lines:
    yield from _data_lines(model, target)
    if first:
        yield from _column_lines(model.layout)
    if target.warp is not None:
        yield "Warp", str(target.warp)
    yield from _kernel_lines(model.layout, target)
    yield "Mean", f"{target.mean:.6g}"
    yield "Noise", _noise(target)
    yield from _inference_lines(target)
    for warning in target.account.warnings:
        yield "Warning", warning


def summarise(model: Regression) -> str:
    blocks = (_target_lines(model, target, first=i == 0) for i, target in enumerate(model.targets))
    return "\n\n".join(
        "\n".join(f"{label:<{_LABEL}}{text}" for label, text in lines) for lines in blocks
    )
