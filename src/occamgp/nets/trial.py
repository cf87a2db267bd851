"""A trial of a user's network on three rows, before any long work."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.nets.calling import Snapshot, naming_inputs
from occamgp.nets.layers import NORMS, Jacobian, Layer
from occamgp.nets.rows import Rows, flat, parts_of

Calls = dict[Layer, list[tuple[Tensor, Tensor]]]


def traced(
    snapshot: Snapshot, layers: list[Layer], inputs: Rows, weights: dict[str, Tensor]
) -> tuple[Tensor, Calls]:
    """The flat outputs, and what each factored layer took and gave, in the order of the calls."""
    calls: Calls = {}

    def watch(layer: Layer, given: Tensor, made: Tensor) -> Tensor:
        made = made if made.requires_grad else made.detach().requires_grad_()
        calls.setdefault(layer, []).append((given, made))
        return made.clone()  # an activation may work in place

    watchers = {each.module: partial(watch, each) for each in layers if each.factored}
    return flat(snapshot(inputs, weights, watchers)), calls


def _close(found: Tensor, true: Tensor) -> bool:
    allowed = max(1e-2 if true.is_cuda else 0, 3 * torch.finfo(true.dtype).eps ** 0.5)  # TF32
    return bool((found - true).abs().max() <= allowed * true.abs().max())


def _irregular(like: Tensor) -> Tensor:
    """Numbers with no pattern that could cancel, which leave the user's generator alone."""
    return torch.arange(1, like.numel() + 1).double().square().sin().view(like.shape).to(like)


def _check_outputs(outputs: Any, rows: int) -> None:
    for part in parts_of(outputs):
        if not isinstance(part, Tensor) or not part.is_floating_point():
            kind = part.dtype if isinstance(part, Tensor) else type(part).__name__
            raise InputError(
                f"The model must return one tensor of floats for each target, or `.logits`, but "
                f"returns {kind}; wrap it in a module that picks out the predictions."
            )
        if part.shape[:1] != (rows,):
            raise InputError(
                f"For {rows} rows the model gives shape {tuple(part.shape)}; it must return one "
                "tensor of floats for each target, with the rows on its first axis."
            )
        if not part.isfinite().all():
            raise InputError(
                "The model's outputs, and so the loss, are NaN or infinite; look for such weights, "
                "or start from fresh ones."
            )


class Example(NamedTuple):
    """`activations` are how many numbers the modules give for one row."""

    outputs: Rows
    activations: int


@torch.no_grad()
def example(snapshot: Snapshot, inputs: Rows) -> Example:
    sizes = [flat(inputs).numel()]

    def count(given: Any, made: Any) -> None:
        parts = made if isinstance(made, tuple) else (made,)
        sizes.extend(part.numel() for part in parts if isinstance(part, Tensor))

    leaves = [each for each in snapshot.model.modules() if not list(each.children())]
    with naming_inputs(inputs):
        outputs = snapshot(inputs, watchers=dict.fromkeys(leaves, count))
    _check_outputs(outputs, len(inputs))
    snapshot.calls(inputs)
    if not _close(flat(snapshot(inputs[[0, 0, 1]]))[1:], flat(outputs)[:2]):
        raise InputError(
            "In eval mode, the model's output for a row is random or depends on the other rows; "
            "use nn.Dropout, and batch norm with running statistics."
        )
    return Example(outputs, sum(sizes) // len(inputs))


def _confirmed(layer: Layer, given: Tensor, pulled: Tensor, true: list[Tensor]) -> Layer:
    """`pulled` and `true` are the first row's gradients by the layer's output and weights."""
    plain = replace(layer, factored=False)
    try:
        inputs = layer.inputs(given)
        ours = Jacobian.of_copies(inputs, [layer.outputs(pulled)], 1).jacobians()
        ours = ours.reshape(len(given), *layer.shape)
    except RuntimeError:
        return plain
    whole = torch.cat([part.reshape(layer.shape[0], -1) for part in true], 1)
    # A gradient of zero shows nothing, and then only PyTorch's own layers are trusted.
    shown = bool(whole.any()) or type(layer.module).__module__.startswith("torch.nn.")
    agrees = shown and _close(ours[0], whole) and not ours[1:].any()
    return replace(layer, positions=inputs.shape[1]) if agrees else plain


@torch.no_grad()
def _before_norms(snapshot: Snapshot, layers: list[Layer], inputs: Rows) -> list[Layer]:
    made: dict[nn.Module, Any] = {}
    taken: list[Any] = []
    watchers: dict[nn.Module, Any] = {
        each.module: lambda _, output, own=each.module: made.update({own: output})
        for each in layers
    }
    norms = (each for each in snapshot.model.modules() if isinstance(each, NORMS))
    snapshot(inputs, watchers=watchers | dict.fromkeys(norms, lambda given, _: taken.append(given)))
    return [replace(e, is_normalised=any(made.get(e.module) is x for x in taken)) for e in layers]


def tried(snapshot: Snapshot, layers: list[Layer], inputs: Rows, *, last: bool) -> list[Layer]:
    """Keeps a layer factored only if that gives autograd's gradient for the first row alone.

    That finds tied weights, subclasses that do more, and rows that are not on the first axis.
    """
    layers = _before_norms(snapshot, layers, inputs)
    weights = {name: snapshot.state[name].detach() for each in layers for name in each.parameters}
    # Weights that start at zero would hide the layers before them.
    weights = {n: w if w.any() else 0.1 * _irregular(w) for n, w in weights.items()}
    outputs, calls = traced(
        snapshot, layers, inputs, {n: w.requires_grad_() for n, w in weights.items()}
    )
    if last:
        layers = [each for each in calls if isinstance(each.module, nn.Linear)][-1:]
        if not layers:
            raise InputError("The model calls no trainable nn.Linear; use layers='all'.")
    once = {
        layer: found[0]
        for layer, found in calls.items()
        if len(found) == 1 and found[0][1].ndim > 1 and len(found[0][1]) == len(inputs)
    }
    wanted = [*weights.values(), *(made for _, made in once.values())]
    try:
        found = torch.autograd.grad(
            outputs[0], wanted, _irregular(outputs[0]), materialize_grads=True
        )
    except RuntimeError as error:
        raise InputError(
            "The model's outputs have no gradient; remove any detach, no_grad or checkpointing. "
            f"PyTorch said: {str(error).splitlines()[0]}"
        ) from error
    by: dict[Any, Tensor] = dict(zip([*weights, *once], found, strict=True))
    return [
        _confirmed(layer, once[layer][0], by[layer], [by[name] for name in layer.parameters])
        if layer in once
        else replace(layer, factored=False)
        for layer in layers
    ]
