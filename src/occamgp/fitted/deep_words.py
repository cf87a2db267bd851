"""A deep or convolutional GP in plain words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from occamgp.deep.convolutional import TICK, ConvGPLayer, PatchSum
from occamgp.deep.training import STEPS
from occamgp.evidence import Evidence
from occamgp.fitted.evidence_words import STOPS
from occamgp.fitted.summary import (
    Lines,
    Section,
    class_lines,
    column_lines,
    in_lines,
    printable,
)
from occamgp.numerals import rounded
from occamgp.runtime import budget
from occamgp.tables.layout import UNUSED
from occamgp.tables.table import counted

if TYPE_CHECKING:
    from occamgp.fitted.deep_model import DeepImageModel, DeepModel, DeepTableModel

_STOPS = STOPS | {
    budget.TOLERANCE: "the bound had levelled off",
    STEPS: "it took the steps that were asked for",
}
_WEIGHTS = {"equal": "equal weights", "weighted": "learned weights", TICK: "learned weights, TICK"}


def _bound_in_words(evidence: Evidence) -> str:
    error = f" +/- {evidence.elbo_stderr:,.2f}" if evidence.elbo_stderr > 0 else ""
    return f"{evidence.elbo:,.2f}{error}"


def _layer_words(model: DeepModel, number: int) -> str:
    layer, architecture = model.stack.stochastic_layers[number], model.architecture
    points = f"{architecture.inducing_points:,} {'global ' * architecture.global_inducing}inducing"
    if not isinstance(layer, ConvGPLayer | PatchSum):
        inputs, outputs = counted(layer.input_shape[0], "input"), counted(layer.outputs, "GP")
        return f"{inputs} to {outputs}, {points} points"
    side = layer.patch_size
    if isinstance(layer, PatchSum):
        side = min(side, max(layer.input_shape[1:]))
    patches = f"patches of side {side}, stride {layer.stride}"
    if isinstance(layer, ConvGPLayer):
        return f"{layer.outputs} maps from {patches}, {layer.of_patch.inducing_points} inducing"
    words = f"the mean of {len(layer.weights):,} {patches}, {points}; {_WEIGHTS[layer.kind]}"
    if layer.kind == TICK:
        pixels = float(layer.log_reach.detach().exp()) * max(layer.input_shape[1:])
        words += f" with a reach of {pixels:.2g} pixels"
    return words


def _missing_lines(model: DeepModel) -> Lines:
    if missing := model.rows - model.evidence.rows:
        yield "", f"{missing:,} more with a missing target left out"


def table_lines(model: DeepTableModel) -> Lines:
    used = sum(column.kind != UNUSED for column in model.layout.columns)
    parts = counted(model.evidence.rows, "row"), counted(used, "input"), printable(model.name)
    yield "Data", "{}, {}, target {}".format(*parts)
    yield from _missing_lines(model)
    yield from column_lines(model.layout)
    pairs = zip(model.layout.names, model.features.gaps, strict=True)
    yield from in_lines("Missing", [f"{printable(name)} ({n:,})" for name, n in pairs if n])


def image_lines(model: DeepImageModel) -> Lines:
    words = f"{counted(model.evidence.rows, 'image')} of shape {model.form.shape}"
    shrunk = model.form.working_size != model.form.size
    yield "Data", words + ", shrunk to {} by {}".format(*model.form.working_size) * shrunk
    yield from _missing_lines(model)


def _lines(model: DeepModel) -> Lines:
    for number in range(model.architecture.layers):
        yield f"Layer {number + 1}", _layer_words(model, number)
    if model.classes is None:
        variance = model.noise_variance
        yield (
            "Noise",
            f"variance {rounded(variance, 4)} (standard deviation {rounded(variance**0.5, 4)})",
        )
    yield "Method", f"{model.evidence.method}, {counted(model.course.steps, 'step')}"
    yield "Evidence", f"ELBO {_bound_in_words(model.evidence)} nats; the evidence lies above that"
    if len(model.depths) > 1:
        tried = [f"{depth}: {_bound_in_words(each)}" for depth, each in model.depths.items()]
        yield "Depths tried", "; ".join(tried)
        yield "", "a further layer must gain, beyond chance, a nat for each hyperparameter it adds"
    yield "Stopped", f"{model.course.stop_reason}: {_STOPS[model.course.stop_reason]}"


def _overview(model: DeepModel, kind: str) -> Lines:
    yield "Error", "not measured, as these models cannot leave rows out; test it on new ones"
    layers = counted(model.architecture.layers, "layer")
    yield "Model", f"a {kind}GP of {layers}" + ", chosen by its evidence" * (len(model.depths) > 1)
    if model.classes is None:
        yield "Found", f"noise of about {rounded(model.noise_variance**0.5)}"
    else:
        yield from class_lines(model.classes, model.counts)
    if (reason := model.course.stop_reason) in (budget.INTERRUPTED, budget.TIME_LIMIT):
        yield "Cut short", STOPS[reason]


def section(model: DeepModel, data_lines: Lines) -> Section:
    layers, images = model.architecture.layers, len(model.architecture.shape) > 1
    kind = "convolutional " if images else "deep " * (layers > 1)
    rows = counted(model.evidence.rows, "image" if images else "row")
    return Section(
        title=printable(model.name),
        model=f"A {kind}Gaussian process of {counted(layers, 'layer')}, fitted to {rows}.",
        lines=[*_overview(model, kind), *data_lines],
        evidence=f"at least about {model.evidence.elbo:,.1f} nats; higher is better",
        details=list(_lines(model)),
        warnings=model.warnings,
    )
