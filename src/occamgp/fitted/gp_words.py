"""The details of a table's GP: its kernel, noise and method, and why the fit stopped."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from occamgp.algebra.posterior import LocalPosterior
from occamgp.evidence import best_known
from occamgp.fitted.evidence_words import (
    OF_CODES,
    evidence_lines,
    is_from_below,
    stop_in_words,
)
from occamgp.fitted.summary import (
    Lines,
    in_lines,
    length_in_words,
    printable,
    units_of,
)
from occamgp.fitted.target import Classes, TargetModel
from occamgp.kernels import text
from occamgp.kernels.base import Kernel
from occamgp.kernels.loadings import Loadings
from occamgp.kernels.parametrised import Parametrised
from occamgp.kernels.ranked import Ranked, has_ranks
from occamgp.kernels.stationary import BY_NAME, Stationary
from occamgp.kernels.temporal import Season, Temporal
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.classes import Softmax
from occamgp.likelihoods.named import name_of
from occamgp.likelihoods.one_hot import OneHot
from occamgp.model.means import Mean
from occamgp.numerals import rounded
from occamgp.parameters import Vector
from occamgp.tables.layout import Layout
from occamgp.tables.table import counted

if TYPE_CHECKING:
    from occamgp.fitted.gp_model import GPModel


def _listed(values: Vector) -> str:
    words = ", ".join(rounded(value, 4) for value in values.ravel())
    return f"[{words}]" if values.ndim else words


def _per_input(
    model: GPModel, target: TargetModel, values: Vector, columns: list[int], *, lengths: bool
) -> list[str]:
    """Each with its input's name, but for the inputs that are constant or tied."""
    names = target.features.input_names(model.layout)
    hidden = {*target.diagnostics.tied, *np.flatnonzero(model.constant_columns(target)).tolist()}
    return [
        f"{printable(names[c])} {length_in_words(value, units_of(model.layout, c) * lengths)}"
        for c, value in zip(columns, np.broadcast_to(values, len(columns)), strict=True)
        if c not in hidden
    ]


def _part_values(
    model: GPModel, target: TargetModel, part: Kernel, columns: list[int]
) -> Iterator[str]:
    if not isinstance(part, Parametrised) or isinstance(part, Loadings):
        for name, parameter in part.named_parameters():
            yield f"{name} {_listed(parameter.detach().cpu().numpy())}"
        return
    if isinstance(part, Season):
        yield f"period {length_in_words(part.period, units_of(model.layout, columns[0]))}"
        yield from ["at weekends"] * part.weekends
    for name in (name for name in part.value_names if name != "skew"):
        values = part.value_of(name)
        if isinstance(part, Temporal) and name != "variance" and name != "smoothness":
            if name == "lengthscale":
                yield f"{name} {length_in_words(float(values), units_of(model.layout, columns[0]))}"
        elif name in part.per_input:
            lengths = name == "period" or isinstance(part, Stationary)
            pairs = _per_input(model, target, values, columns, lengths=lengths)
            yield from (pair if i else f"{name}: {pair}" for i, pair in enumerate(pairs))
        elif values != 1 or name not in part.fixed_names():  # a factor's variance of 1 says nothing
            yield f"{name} {_listed(values)}"


def _direction(kernel: Stationary, names: list[str]) -> list[str]:
    """In the inputs' own units, the axes of the ellipse on which a correlation is constant."""
    if not (plane := list(kernel.geometry.plane)):
        return []
    lengths = np.broadcast_to(kernel.lengthscale, len(names))[plane]
    axes, sizes, _ = np.linalg.svd(lengths[:, None] * [[1, 0], [kernel.log_of("skew").item(), 1]])
    angle = (math.degrees(math.atan2(axes[1, 0], axes[0, 0])) + 90) % 180 - 90
    turn = f"{angle:.0f} degrees from {printable(names[plane[0]])} to {printable(names[plane[1]])}"
    return [f"turned: {rounded(sizes[0], 4)} at {turn}", f"{rounded(sizes[1], 4)} across that"]


def _kernel_lines(model: GPModel, target: TargetModel) -> Lines:
    kernel, names = target.gp.kernel, target.features.input_names(model.layout)
    parts, name = text.labelled_parts(kernel, len(names)), text.unparse(kernel, names)
    if isinstance(kernel, Stationary) and name in BY_NAME:
        yield "Kernel", f"{name}, variance {rounded(kernel.variance, 4)}"
        pairs = _per_input(model, target, kernel.lengthscale, parts[0][2], lengths=True)
        if tied := len(target.diagnostics.tied):
            shared = kernel.lengthscale[target.diagnostics.tied]
            words = f"shared by {counted(tied, 'input')}"
            alike = np.ptp(shared) < 1e-6 * shared[0]
            pairs.append(
                f"{rounded(shared[0], 4)} {words}"
                if alike
                else f"one {words}, each in units of its spread"
            )
        yield from in_lines("Lengthscales", [*pairs, *_direction(kernel, names)])
    else:
        yield "Kernel", name
        is_category = target.features.categorical_inputs
        for label, part, columns in parts:
            values = list(_part_values(model, target, part, columns))
            if isinstance(part, Stationary):
                values += _direction(part, [names[column] for column in columns])
            if isinstance(part, Ranked) and part.is_category.sum() > is_category[columns].sum():
                values.insert(0, "of whole numbers as categories")
            yield from in_lines(f"  {label}", values)
    compressed = {
        columns[each.column]
        for _, part, columns in parts
        if isinstance(part, Stationary) and not has_ranks(kernel)  # there, all numbers are
        for each in part.geometry.compressed
    }
    for _, part, columns in parts:
        if isinstance(part, Stationary) and (sphere := part.geometry.sphere) is not None:
            east, north = (printable(names[columns[each]]) for each in sphere.columns)
            yield "Globe", f"{east} and {north}; their lengthscales are in degrees of 111 km"
            break
    yield from in_lines("Compressed", [printable(names[column]) for column in sorted(compressed)])
    if (found := target.diagnostics.structure) is not None:
        yield (
            "Structure",
            f"{found[0]:,.1f} nats above a plain kernel; its complexity costs {found[1]:.1f}",
        )


def _noise(target: TargetModel) -> str:
    noise = target.gp.noise
    words = f"variance {rounded(noise.variance, 4)}"
    if noise.per_row is not None:
        least, most = (rounded(end(noise.per_row), 4) for end in (np.nanmin, np.nanmax))
        words = f"variance from {least} to {most}"
    words += ", as given" if noise.known else ", varying with the inputs" * any(noise.form.curves)
    words += ", and more where an input is missing" * bool(noise.form.gaps)
    floor = max(target.diagnostics.noise_floor, noise.resolution**2 / 12)
    rounding = f", from rounding to {noise.resolution:g}" * (floor > target.diagnostics.noise_floor)
    return f"{words} (floor {rounded(floor, 2)}{rounding})"


def _likelihood_lines(likelihood: Likelihood) -> Lines:
    values = [f"{name} {_listed(value)}" for name, value in likelihood.learned_values().items()]
    yield from in_lines("Likelihood", [name_of(likelihood), *values])


def _class_lines(classes: Classes, likelihood: Likelihood) -> Lines:
    if isinstance(likelihood, OneHot):
        noise = f"noise variance {rounded(likelihood.variance, 4)}"
        yield "Likelihood", f"{name_of(likelihood)}: regression on the classes' codes, {noise}"
    else:
        yield from _likelihood_lines(likelihood)
    if isinstance(likelihood, Softmax):
        yield "", f"calibrated by raising its probabilities to the power {likelihood.power:.2f}"
    yield "Log loss", f"{rounded(classes.left_out_scores[1])} on the left-out rows"


def _slopes(layout: Layout, target: TargetModel) -> dict[str, float]:
    if isinstance(posterior := target.function, LocalPosterior):  # each row has its own
        return {}
    names = target.features.input_names(layout)
    found = target.gp.mean.slopes(posterior.inputs, posterior.weights)
    return {names[column]: slope for column, slope in found.items()}


def _regression_lines(layout: Layout, target: TargetModel) -> Lines:
    mean = target.gp.mean
    words = f"{rounded(mean.constant[0], 6)}" if type(mean) is Mean else mean.name
    yield (
        "Mean",
        words
        + f" (of {target.linked_name.format('the target')})"
        * (target.link is not None and not target.is_gaussian),
    )
    slopes = _slopes(layout, target).items()
    per = {name: units_of(layout, i).removesuffix("s") for i, name in enumerate(layout.names)}
    units = {name: f" per{unit}" for name, unit in per.items() if unit}
    yield from in_lines(
        "  slopes", [f"{printable(n)} {rounded(v, 4)}{units.get(n, '')}" for n, v in slopes]
    )
    if target.is_gaussian:
        yield "Noise", _noise(target)
        if short := target.diagnostics.unresolved:
            total = f"{rounded(short + target.noise_variance, 4)}"
            yield "", f"{total} with the kernel's terms that are shorter than the rows' spacing"
    else:
        yield from _likelihood_lines(target.gp.likelihood)


def _inference_lines(target: TargetModel) -> Lines:
    diagnostics, evidence = target.diagnostics, target.evidence
    method = evidence.method
    if diagnostics.neighbours:
        method += f", {diagnostics.neighbours} per row"
    if diagnostics.inducing:
        method += f", {counted(diagnostics.inducing, 'inducing point')}"
        method += f" with relative jitter {diagnostics.jitter:g}" * (diagnostics.jitter > 0)
    yield "Method", f"{method}; ran on {diagnostics.path}"
    yield from evidence_lines(evidence)
    if evidence.method.startswith(OneHot.builtin_name):
        yield "", OF_CODES
    if (whole := target.integrated) is not None:
        error = np.fmax(whole.stderr, whole.elbo_stderr)
        value = f"{best_known(whole):,.1f}" + f" +/- {max(error, 0.1):.1f}" * bool(error > 0)
        yield (
            "",
            f"{'ELBO ' * is_from_below(evidence)}{value} with the hyperparameters integrated out",
        )
    if target.components:
        likely = sorted(
            (each for each in diagnostics.kernels if each[1] >= 0.01), key=lambda each: -each[1]
        )
        settings = f"{counted(len(target.components), 'setting')} of the hyperparameters"
        if target.classes is not None:
            settings = "the GP above and a regression on the codes, weighed by left-out rows"
        yield from in_lines(
            "Averaged", [settings, *(f"{name} {share:.0%}" for name, share in likely)]
        )
    best: dict[str, float] = {}
    for name, score in sorted(diagnostics.tried, key=lambda pair: -pair[1]) * (
        not target.components
    ):
        best.setdefault(name, score)
    yield from in_lines("Runners-up", [f"{name} {score:,.1f}" for name, score in best.items()][1:])
    yield "Stopped", f"{diagnostics.stop_reason}: {stop_in_words(target)}"


def details(model: GPModel, target: TargetModel) -> Lines:
    if target.warp is not None:
        yield "Warp", str(target.warp)
    yield from _kernel_lines(model, target)
    if target.classes is None:
        yield from _regression_lines(model.layout, target)
    else:
        yield from _class_lines(target.classes, target.gp.likelihood)
    yield from _inference_lines(target)


def facts(layout: Layout, target: TargetModel) -> dict[str, Any]:
    """One target's part of `FittedModel.facts`."""
    found: dict[str, Any] = {
        "kernel": text.unparse(target.gp.kernel, target.features.input_names(layout))
    }
    if target.classes is None:
        one_noise = target.row_noises is None and target.noise_variance >= 0
        found["noise_variance"] = target.noise_variance if one_noise else None
        found["mean"] = float(target.gp.mean.constant[0])
        if target.gp.mean.covariance is not None:
            found["slopes"] = _slopes(layout, target)
    return found
