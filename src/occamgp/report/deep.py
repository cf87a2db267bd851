"""The report of a deep or convolutional GP."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from occamgp.deep.convolutional import EQUAL, PatchSum
from occamgp.fitted.class_findings import OfClasses
from occamgp.fitted.deep_model import DeepModel, DeepTableModel
from occamgp.fitted.findings import ENDS, FORECAST, Effect
from occamgp.fitted.relevance import InputFindings
from occamgp.report import classes, classification, pictures, sections
from occamgp.report.display import Html
from occamgp.report.drawing import BLUE, GREY, label_axes
from occamgp.report.sections import HALF, WIDE, picture, section
from occamgp.tables.table import Floats

_TRAINING = "training rows"
_PATCHES_ACROSS = 8


class _DeepFindings(InputFindings):
    response = "{}"

    def __init__(self, model: DeepTableModel) -> None:
        varying, encoded = np.flatnonzero(~model.features.constant).tolist(), model.training.encoded
        super().__init__(model.layout, model.name, model.features, encoded, varying)
        self.trained_on = model.evidence.rows
        self.model, self.values = model, model.training.targets[:, 0]

    def _response(self, encoded: Floats) -> Floats:
        return self.model.mixture(encoded).moments()[:, :1] / self.model.scale


class _DeepClassFindings(OfClasses, _DeepFindings):
    def __init__(self, model: DeepTableModel) -> None:
        super().__init__(model)
        assert model.classes is not None
        self.classes, self.counts, self.labels = model.classes, np.array(model.counts), self.values
        self.probabilities = model.probabilities
        self.checked = self.probabilities(self.encoded), self.values.astype(np.intp), _TRAINING


def _effect(found: _DeepFindings, column: int, ax: Axes) -> None:
    alone = found.varying == [column]
    at = partial(
        found.model.mixture,
        found.along(column, grid := found.grid(column, beyond=FORECAST * alone)),
    )
    curve = Effect(grid, at(latent=True).quantiles(ENDS), at().quantiles(ENDS) if alone else None)
    pictures.curve_along(found, column, curve, found.values, ax)


def _flatters(found: InputFindings) -> str:
    rows = sections.rows_in_words(found, len(found.encoded))
    return f"These are {rows}, which flatters the model; check it on new ones too."


def _of_numbers(found: _DeepFindings) -> Iterator[Html]:
    yield from sections.effects(found, partial(_effect, found))
    below = found.model.mixture(found.encoded).cdf(found.values)
    note = f"A curve below the diagonal means intervals that are too narrow. {_flatters(found)}"
    yield section("Calibration", note, picture(partial(pictures.coverage, below, _TRAINING), HALF))


def _of_classes(found: _DeepClassFindings) -> Iterator[Html]:
    yield from classification.effects(found)
    note = f"The dots should lie on the diagonal, within the grey bars. {_flatters(found)}"
    yield section("Calibration", note, picture(partial(classes.calibration, found), HALF, 3.6))


def _weights(layer: PatchSum, ax: Axes) -> None:
    weights = layer.weights.detach().view(layer.grid).cpu().numpy()
    reach, signed = np.abs(weights).max(), weights.min() < 0
    shown = ax.imshow(weights, "RdBu_r", vmin=-reach, vmax=reach) if signed else ax.imshow(weights)
    ax.set_title("weights by place", fontsize="medium")
    ax.figure.colorbar(shown, ax=ax, label="weight", shrink=0.8)
    ax.set_axis_off()


def _patches(layer: PatchSum, ax: Axes) -> None:
    (channels, height, _), across = layer.input_shape, _PATCHES_ACROSS
    some = layer.inducing.detach()[: across**2].cpu().numpy()
    some = some.reshape(len(some), channels, min(height, layer.patch_size), -1)
    some = np.moveaxis(some if channels == 3 else some[:, [0, 0, 0]], 1, -1)
    low, high = np.quantile(some, [0.01, 0.99])
    some = ((some - low) / (high - low or 1.0)).clip(0, 1)
    gaps = (0, -len(some) % across), (0, 1), (0, 1), (0, 0)
    tiles = np.pad(some, gaps, constant_values=1.0)
    ax.imshow(np.vstack([np.hstack(row) for row in tiles.reshape(-1, across, *tiles.shape[1:])]))
    ax.set_title("inducing patches", fontsize="medium")
    ax.set_axis_off()


def _of_patches(layer: PatchSum) -> Html:
    note = "Some of the last layer's inducing patches"
    note += ", by their first channel" * (layer.input_shape[0] not in (1, 3))
    drawings = [_patches]
    if layer.kind != EQUAL and len(layer.weights) > 1:
        note += ", and the weight that it gives to each place in the image"
        drawings.append(_weights)
    shown = (picture(partial(draw, layer), HALF, 3.6) for draw in drawings)
    return section("The patches", note + ".", *shown)


def _bound_by_step(model: DeepModel, ax: Axes) -> None:
    (steps, values), final = np.array(model.course.trace).T, model.evidence.elbo
    ax.plot(steps, values, color=BLUE, label="estimates on batches")
    ax.axhline(final, color=GREY, linewidth=0.8, label="final bound, on all rows")
    span = max(final - np.quantile(values, 0.08), np.ptp(values[len(values) // 2 :]), 1.0)
    ax.set(xlim=(0, None), ylim=(final - 1.2 * span, max(values.max(), final) + 0.1 * span))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    label_axes(ax, "step", "nats")


def _own_sections(model: DeepModel) -> Iterator[Html]:
    if isinstance(model, DeepTableModel) and model.classes is None:
        yield from _of_numbers(_DeepFindings(model))
    elif isinstance(model, DeepTableModel):
        yield from _of_classes(_DeepClassFindings(model))
    elif isinstance(last := model.stack.layers[-1], PatchSum):
        yield _of_patches(last)
    if model.course.trace:
        note = "Training takes ever smaller steps in its last two fifths. The start is cut off."
        yield section("The bound over time", note, picture(partial(_bound_by_step, model), WIDE))


def drawn(model: DeepModel) -> list[Html]:
    return list(_own_sections(model))
