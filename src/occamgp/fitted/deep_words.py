"""A deep or convolutional GP in plain words."""

from occamgp.auto import budget
from occamgp.deep.convolutional import TICK, ConvGPLayer, PatchSum
from occamgp.deep.training import STEPS
from occamgp.evidence import Evidence
from occamgp.fitted.evidence_words import STOPS
from occamgp.fitted.summary import Lines, aligned, column_lines, in_lines, printable
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.storage.deep import DeepModel, OfImages, OfTable
from occamgp.tables.layout import UNUSED
from occamgp.tables.table import counted

_STOPS = STOPS | {
    budget.TOLERANCE: "the bound had levelled off",
    STEPS: "it took the steps that were asked for",
}
_WEIGHTS = {"equal": "equal weights", "weighted": "learned weights", TICK: "learned weights, TICK"}


def noise_variance(model: DeepModel) -> float:
    likelihood = model.stack.likelihood
    assert isinstance(likelihood, Gaussian)
    return float(likelihood.variance.detach()) * model.scale**2


def bound_in_words(evidence: Evidence) -> str:
    error = f" +/- {evidence.elbo_stderr:,.2f}" if evidence.elbo_stderr > 0 else ""
    return f"{evidence.elbo:,.2f}{error}"


def model_in_words(model: DeepModel) -> str:
    layers, images = model.architecture.layers, isinstance(model, OfImages)
    kind = "convolutional " if images else "deep " * (layers > 1)
    rows = counted(model.evidence.rows, "image" if images else "row")
    return f"A {kind}Gaussian process of {counted(layers, 'layer')}, fitted to {rows}."


def _layer_words(model: DeepModel, number: int) -> str:
    layer, architecture = model.stack._own[number], model.architecture
    points = f"{architecture.inducing_points:,} {'global ' * architecture.global_inducing}inducing"
    if not isinstance(layer, ConvGPLayer | PatchSum):
        inputs, outputs = counted(layer._takes[0], "input"), counted(layer.outputs, "GP")
        return f"{inputs} to {outputs}, {points} points"
    side = layer.patch_size
    if isinstance(layer, PatchSum):
        side = min(side, max(layer._takes[1:]))
    patches = f"patches of side {side}, stride {layer.stride}"
    if isinstance(layer, ConvGPLayer):
        return f"{layer.outputs} maps from {patches}, {layer.of_patch.inducing_points} inducing"
    words = f"the mean of {len(layer.weights):,} {patches}, {points}; {_WEIGHTS[layer.kind]}"
    if layer.kind == TICK:
        pixels = float(layer.log_reach.detach().exp()) * max(layer._takes[1:])
        words += f" with a reach of {pixels:.2g} pixels"
    return words


def _data_lines(model: DeepModel) -> Lines:
    if isinstance(model, OfTable):
        used = sum(column.kind != UNUSED for column in model.layout.columns)
        parts = counted(model.evidence.rows, "row"), counted(used, "input"), printable(model.name)
        yield "Data", "{}, {}, target {}".format(*parts)
    elif isinstance(model, OfImages):
        words = f"{counted(model.evidence.rows, 'image')} of shape {model.form.shape}"
        shrunk = model.form.working_size != model.form.size
        yield "Data", words + ", shrunk to {} by {}".format(*model.form.working_size) * shrunk
    if missing := model.rows - model.evidence.rows:
        yield "", f"{missing:,} more with a missing target left out"
    if isinstance(model, OfTable):
        yield from column_lines(model.layout)
        pairs = zip(model.layout.names, model.features.gaps, strict=True)
        yield from in_lines("Missing", [f"{printable(name)} ({n:,})" for name, n in pairs if n])


def lines(model: DeepModel) -> Lines:
    yield from _data_lines(model)
    for number in range(model.architecture.layers):
        yield f"Layer {number + 1}", _layer_words(model, number)
    if model.classes is None:
        variance = noise_variance(model)
        yield "Noise", f"variance {variance:.4g} (standard deviation {variance**0.5:.4g})"
    else:
        pairs = zip(model.classes, model.counts, strict=True)
        yield from in_lines("Classes", [f"{printable(str(label))} ({n:,})" for label, n in pairs])
    yield "Method", f"{model.evidence.method}, {counted(model.course.steps, 'step')}"
    yield "Evidence", f"ELBO {bound_in_words(model.evidence)} nats; the evidence lies above that"
    if len(model.depths) > 1:
        tried = [f"{depth}: {bound_in_words(each)}" for depth, each in model.depths.items()]
        yield "Depths tried", "; ".join(tried)
        yield "", "a further layer must gain, beyond chance, a nat for each hyperparameter it adds"
    yield "Stopped", f"{model.course.stop_reason}: {_STOPS[model.course.stop_reason]}"
    for warning in model.warnings:
        yield "Warning", warning


def summarise(model: DeepModel) -> str:
    return aligned(lines(model))
