"""The learned hyperparameters by name, each with an interval."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import TrainingRows
from occamgp.kernels import Kernel, text
from occamgp.kernels.parametrised import Parametrised
from occamgp.parameters import flatten, trainable
from occamgp.selection import laplace
from occamgp.selection.starts import Starts
from occamgp.tables.layout import Layout

_VAGUE = 1.5  # in the logarithm, whose 95% interval then spans a factor of 350


@dataclass(frozen=True)
class ErrorBar:
    """`input` is None for a value that is of no one input. At a limit, only `value` is a number."""

    part: str
    name: str
    input: str | None
    value: float
    stderr: float
    lower: float
    upper: float
    prior_lower: float
    prior_upper: float
    note: str


def _kernel_labels(kernel: Kernel, names: list[str]) -> Iterator[tuple[str, str, int | None, bool]]:
    """(part, name, input, whether it is held as a logarithm) of each trainable number."""
    owners = {
        id(parameter): (label, part, name, columns)
        for label, part, columns in reversed(text.labelled_parts(kernel, len(names)))
        for name, parameter in part.named_parameters()
    }
    for parameter in trainable(kernel):
        label, part, name, columns = owners[id(parameter)]
        plain, size = name.removeprefix("log_"), parameter.numel()
        of_inputs = isinstance(part, Parametrised) and plain in part.per_input
        for i in range(size):
            if of_inputs and size == len(columns):
                yield label, plain, columns[i], True
            else:
                yield label, plain if size == 1 else f"{plain}[{i}]", None, plain != name


def _values_alone(target: TargetModel, layout: Layout) -> Iterator[ErrorBar]:
    kernel, names = target.gp.kernel, target.features.input_names(layout)
    pairs = zip(_kernel_labels(kernel, names), flatten(trainable(kernel)).tolist(), strict=True)
    for (part, name, column, logarithmic), held in pairs:
        of, nan = None if column is None else names[column], math.nan
        value = math.exp(held) if logarithmic else held
        yield ErrorBar(part, name, of, value, nan, nan, nan, nan, nan, "no interval")


def error_bars(rows: TrainingRows, layout: Layout, level: float) -> list[ErrorBar]:
    """Leaves out what is held fixed, and the coefficients of a noise that varies."""
    if not rows.target.is_gaussian:
        return list(_values_alone(rows.target, layout))
    target, data = rows.target, rows.model.data
    candidate = rows.earlier().candidate(
        Starts(target.gp, rows.scales(), data, priors=target.integrated is not None)
    )
    deviations = laplace.deviations(candidate, data, target.function, rows.policy)
    names, form = target.features.input_names(layout), target.gp.noise.form
    labels = [
        *_kernel_labels(target.gp.kernel, names),
        *(("noise", "variance if missing", column, True) for column in form.gaps),
        *[None] * sum(form.curves),
        ("noise", "variance", None, True),
    ]
    found, reach = [], ndtri(0.5 + level / 2)
    priors = np.full((len(labels), 2), np.nan)
    if (prior := candidate.free_prior) is not None:
        ends = np.clip(
            prior.centre + np.outer([-reach, reach], prior.deviations), *candidate.free_bounds
        )
        priors = (ends if candidate.ties is None else candidate.ties.expand(ends)).T
    for label, value, deviation, before in zip(
        labels, candidate.point, deviations, priors, strict=True
    ):
        if label is None or deviation == 0:
            continue
        part, name, column, logarithmic = label
        numbers, stderr = (
            np.append(value + reach * np.array([0, -deviation, deviation]), before),
            deviation,
        )
        note = (
            "at its limit"
            if math.isnan(deviation)
            else "shared" * (column in target.diagnostics.tied)
        )
        if logarithmic:
            numbers, stderr = np.exp(numbers.clip(max=700)), deviation * math.exp(value)
            note = "barely determined" if deviation > _VAGUE else note
        middle, lower, upper, least, most = numbers.tolist()
        of = None if column is None else names[column]
        found.append(
            ErrorBar(part, name, of, middle, float(stderr), lower, upper, least, most, note)
        )
    return found
