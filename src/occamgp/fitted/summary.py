"""What was chosen, why the fit stopped, and what to worry about, in plain words."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from occamgp.auto.budget import INTERRUPTED
from occamgp.auto.problem import is_constant
from occamgp.fitted.evidence_words import OF_CODES, evidence_lines, stop_in_words
from occamgp.kernels import Kernel, Stationary, text
from occamgp.kernels.parametrised import Parametrised, written
from occamgp.kernels.stationary import BY_NAME
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.named import ONE_HOT, name_of
from occamgp.parameters import Vector
from occamgp.storage.model import AnyModel, ClassModel, Target, TargetModel
from occamgp.tables import layout as kinds
from occamgp.tables.layout import Layout
from occamgp.tables.table import counted

Lines = Iterator[tuple[str, str]]

_UNITS = {kinds.DATE: " days", kinds.ZONED_DATE: " days", kinds.TIME: " hours"}
_LABEL, _WIDTH, _MOST_LISTED = 14, 100, 60


def units_of(layout: Layout, column: int) -> str:
    """Of a kernel's input, with a leading space; empty if they are the user's own."""
    return _UNITS.get(layout.columns[column].kind, "") if column < len(layout.columns) else ""


def length_in_words(value: float, units: str) -> str:
    """With `units_of` its input, or for a short time with smaller ones."""
    if units == " days" and value < 1.5:
        value, units = 24 * value, " hours"
    if units == " hours" and value < 0.1:
        value, units = 3600 * value, " seconds"
    return f"{value:.4g}{units}"


def printable(name: str) -> str:
    return name if name and name.isprintable() else repr(name)


def constant_columns(model: AnyModel, target: Target) -> NDArray[np.bool_]:
    """(D,) those of the first fit, less any in which added rows differ."""
    constant = target.features.constant
    if model.training is not None:
        present = ~np.isnan(model.training.targets[:, [*model.targets].index(target)])
        for column in np.flatnonzero(constant):
            values = model.training.encoded[present, column]
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            constant[column] = np.isnan(low) or is_constant(low, high)
    return constant


def in_lines(label: str, items: list[str]) -> Lines:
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


def column_lines(layout: Layout) -> Lines:
    columns = [(printable(column.name), column) for column in layout.columns]
    levels = [f"{name} ({len(c.categories):,})" for name, c in columns if c.kind == kinds.CATEGORY]
    yield from in_lines("Categories", levels)
    yield from in_lines("Dates, times", [name for name, c in columns if c.kind in _UNITS])
    yield from in_lines("Left out", [f"{name} ({c.reason})" for name, c in columns if c.reason])


def _data_lines(model: AnyModel, target: Target) -> Lines:
    rows, distinct, features = target.evidence.rows, target.account.distinct_rows, target.features
    data = counted(rows, "row") + (f" ({distinct:,} distinct)" if 0 < distinct < rows else "")
    used = np.array([column.kind != kinds.UNUSED for column in model.layout.columns])
    yield "Data", f"{data}, {counted(int(used.sum()), 'input')}, target {printable(target.name)}"
    if sampled := target.account.sampled_rows:
        yield (
            "",
            f"streamed; the kernel, the gaps and the calibration are from {sampled:,} random rows",
        )
    if rows < model.rows and not (sampled and target.account.stop_reason == INTERRUPTED):
        yield "", f"{counted(model.rows - rows, 'row')} with a missing target left out"
    if added := target.account.added_rows:
        stale = "; the calibration is from before" * (target.likelihood is None)
        yield "", f"{counted(added, 'row')} added without training{stale}"
    names = np.array([printable(name) for name in model.layout.names], dtype=object)
    yield from in_lines("Constant", names[used & constant_columns(model, target)].tolist())
    gaps = [
        f"{name} ({count:,})" for name, count in zip(names, features.gaps, strict=True) if count
    ]
    yield from in_lines("Missing", gaps)


def _per_input(
    model: AnyModel, target: Target, values: Vector, columns: list[int], *, lengths: bool
) -> list[str]:
    """Each with its input's name, but for the inputs that are constant or tied."""
    names = target.features.input_names(model.layout)
    hidden = {*target.account.tied, *np.flatnonzero(constant_columns(model, target)).tolist()}
    return [
        f"{printable(names[c])} {length_in_words(value, units_of(model.layout, c) * lengths)}"
        for c, value in zip(columns, np.broadcast_to(values, len(columns)), strict=True)
        if c not in hidden
    ]


def _part_values(
    model: AnyModel, target: Target, part: Kernel, columns: list[int]
) -> Iterator[str]:
    if not isinstance(part, Parametrised):
        for name, parameter in part.named_parameters():
            yield f"{name} {written(parameter.detach().cpu().numpy())}"
        return
    for name in part._names:
        values = part._value(name)
        if name in part._per_input:
            lengths = name == "period" or isinstance(part, Stationary)
            pairs = _per_input(model, target, values, columns, lengths=lengths)
            yield from (pair if i else f"{name}: {pair}" for i, pair in enumerate(pairs))
        elif values != 1 or name not in part._fixed():  # a factor's variance of 1 says nothing
            yield f"{name} {written(values)}"


def _kernel_lines(model: AnyModel, target: Target) -> Lines:
    kernel, names = target.kernel, target.features.input_names(model.layout)
    parts, name = text.labelled_parts(kernel, len(names)), text.unparse(kernel, names)
    if isinstance(kernel, Stationary) and name in BY_NAME:
        yield "Kernel", f"{name}, variance {kernel.variance:.4g}"
        pairs = _per_input(model, target, kernel.lengthscale, parts[0][2], lengths=True)
        if tied := len(target.account.tied):
            shared = kernel.lengthscale[target.account.tied]
            words = f"shared by {counted(tied, 'input')}"
            alike = np.ptp(shared) < 1e-6 * shared[0]
            pairs.append(
                f"{shared[0]:.4g} {words}" if alike else f"one {words}, each in units of its spread"
            )
        yield from in_lines("Lengthscales", pairs)
    else:
        yield "Kernel", name
        for label, part, columns in parts:
            yield from in_lines(f"  {label}", list(_part_values(model, target, part, columns)))
    compressed = {
        columns[each.column]
        for _, part, columns in parts
        if isinstance(part, Stationary)
        for each in part._geometry.compressed
    }
    yield from in_lines("Compressed", [printable(names[column]) for column in sorted(compressed)])
    if (found := target.account.structure) is not None:
        yield (
            "Structure",
            f"{found[0]:,.1f} nats above a plain kernel, for a penalty of {found[1]:.1f}",
        )


def _noise(target: TargetModel) -> str:
    noise = target.noise
    words = f"variance {noise.variance:.4g}"
    if noise.per_row is not None:
        words = f"variance from {np.nanmin(noise.per_row):.4g} to {np.nanmax(noise.per_row):.4g}"
    words += ", as given" if noise.known else ", varying with the inputs" * any(noise.form.curves)
    words += ", and more where an input is missing" * bool(noise.form.gaps)
    return f"{words} (floor {target.account.noise_floor:.2g})"


def _likelihood_lines(likelihood: Likelihood) -> Lines:
    values = [f"{name} {written(value)}" for name, value in likelihood._values().items()]
    yield from in_lines("Likelihood", [name_of(likelihood), *values])


def _class_lines(target: ClassModel) -> Lines:
    pairs = zip(target.classes, target.counts, strict=True)
    yield from in_lines(
        "Classes", [f"{printable(str(label))} ({count:,})" for label, count in pairs]
    )
    if target.likelihood is not None:
        yield from _likelihood_lines(target.likelihood)
        if len(target.posteriors) > 1:
            yield "", f"calibrated by raising its probabilities to the power {target.power:.2f}"
    elif target.coded is not None:
        noise = f"noise variance {target.coded.noise_variance:.4g}"
        yield "Likelihood", f"{ONE_HOT}: regression on the classes' codes, {noise}"
    (accuracy, loss), rows = target.left_out_scores, counted(len(target.left_out), "row")
    yield "Check", f"accuracy {accuracy:.1%} and log loss {loss:.3g}, on {rows} each left out"


def _regression_lines(target: TargetModel) -> Lines:
    yield "Mean", f"{target.mean:.6g}" + " (of the log rate)" * (target.link is not target.warp)
    if target.likelihood is None:
        yield "Noise", _noise(target)
    else:
        yield from _likelihood_lines(target.likelihood)


def _inference_lines(target: Target) -> Lines:
    account, evidence = target.account, target.evidence
    method = evidence.method
    if account.neighbours:
        method += f", {account.neighbours} per row"
    if account.inducing:
        method += f", {counted(account.inducing, 'inducing point')}"
        method += f" with relative jitter {account.jitter:g}" * (account.jitter > 0)
    yield "Method", f"{method}; ran on {account.path}"
    yield from evidence_lines(evidence)
    if evidence.method.startswith(ONE_HOT):
        yield "", OF_CODES
    best: dict[str, float] = {}
    for name, score in sorted(account.tried, key=lambda pair: -pair[1]):
        best.setdefault(name, score)
    yield from in_lines("Runners-up", [f"{name} {score:,.1f}" for name, score in best.items()][1:])
    if account.coverage is not None:
        yield "Calibration", f"{account.coverage:.1%} of left-out rows lie in their 95% interval"
    yield "Stopped", f"{account.stop_reason}: {stop_in_words(target)}"


def target_lines(model: AnyModel, target: Target, *, first: bool) -> Lines:
    yield from _data_lines(model, target)
    if first:
        yield from column_lines(model.layout)
    if isinstance(target, TargetModel) and target.warp is not None:
        yield "Warp", str(target.warp)
    yield from _kernel_lines(model, target)
    if isinstance(target, ClassModel):
        yield from _class_lines(target)
    elif isinstance(target, TargetModel):
        yield from _regression_lines(target)
    yield from _inference_lines(target)
    for warning in target.account.warnings:
        yield "Warning", warning


def aligned(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<{_LABEL - 1}} {words}" for label, words in lines)


def summarise(model: AnyModel) -> str:
    blocks = (target_lines(model, target, first=i == 0) for i, target in enumerate(model.targets))
    return "\n\n".join(map(aligned, blocks))
