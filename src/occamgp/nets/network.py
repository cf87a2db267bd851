"""A user's network as a function of its weights: outputs, and their Jacobians by layer."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.nets.calling import Snapshot, gradients_on, placed, trial
from occamgp.nets.layers import Layer, Slopes, layers_of
from occamgp.rows import chunks

Views = Callable[[Tensor], Tensor]  # from inputs (B, ...) to their copies (S, B, ...)
Directions = Callable[[Tensor], Tensor]  # from outputs (B, C) to vectors (K, B, C)
_Calls = dict[Layer, list[tuple[Tensor, Tensor]]]
_Pair = tuple[Tensor, Iterable[Tensor]]

_ENTRIES = 2**24  # of the largest values that a chunk of rows needs
_pull = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)


def _single(inputs: Tensor) -> Tensor:
    return inputs[None]


def _check_outputs(outputs: Any, rows: int) -> None:
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
        kind = outputs.dtype if isinstance(outputs, Tensor) else type(outputs).__name__
        raise InputError(
            f"The model must return one tensor of floats, but returns {kind}; wrap it in a module "
            "that picks out the predictions or the logits."
        )
    if outputs.shape[:1] != (rows,):
        raise InputError(
            f"For {rows} rows the model gives shape {tuple(outputs.shape)}; it must keep the rows "
            "on its first axis."
        )
    if not outputs.isfinite().all():
        raise InputError(
            "The model's outputs, and so the loss, are NaN or infinite; look for such weights, or "
            "start from fresh ones."
        )


class Network:
    """Its output is the mean over the `views` of an input.

    Attributes:
        layers: Those whose weights are integrated out.
        example: The outputs for a few rows, in the model's own shape.
    """

    def __init__(
        self, model: nn.Module, first: Tensor, *, last: bool = False, views: Views | None = None
    ) -> None:
        self.snapshot, self.views = Snapshot(model), views or _single
        self.like, self.layers = self.snapshot.like, layers_of(model)
        if not self.layers:
            raise InputError("The model has no trainable weights; set requires_grad on some.")
        self.copies = len(self.views(placed(first, self.like)))
        with gradients_on():
            self._try(placed(first[torch.arange(3) % len(first)], self.like), last=last)
        self._vectorises = True

    def _traced(self, inputs: Tensor, weights: dict[str, Tensor]) -> tuple[Any, _Calls]:
        """The output, and what each factored layer took and gave, in the order of the calls."""
        calls: _Calls = {}

        def watch(layer: Layer, given: Tensor, made: Tensor) -> Tensor:
            made = made if made.requires_grad else made.detach().requires_grad_()
            calls.setdefault(layer, []).append((given, made))
            return made.clone()  # an activation may work in place

        watchers = {each.module: partial(watch, each) for each in self.layers if each.factored}
        return self.snapshot(inputs, weights, watchers), calls

    def _weights(self, layers: list[Layer]) -> dict[str, Tensor]:
        names = (name for layer in layers for name in layer.parameters)
        return {name: self.snapshot.state[name].detach().requires_grad_() for name in names}

    def _try(self, inputs: Tensor, *, last: bool) -> None:
        """Keeps a layer factored only if that gives autograd's gradient for the first row alone.

        That finds tied weights, subclasses that do more, and rows that are not on the first axis.
        """
        weights = self._weights(self.layers)
        with trial(inputs):
            outputs, calls = self._traced(inputs, weights)
        _check_outputs(outputs, len(inputs))
        if not outputs.requires_grad:
            raise InputError("The model's outputs have no gradient; remove its detach or no_grad.")
        self.example = outputs.detach()
        self._check_rows_are_apart(inputs)
        if last:
            final = [each for each in calls if isinstance(each.module, nn.Linear)][-1:]
            if not final:
                raise InputError("The model calls no trainable nn.Linear; use layers='all'.")
            self.layers = final
        row = outputs[0].ravel()
        probe = row @ torch.arange(1, len(row) + 1).sqrt().cos().to(row)
        made = {layer: found[0][1] for layer, found in calls.items() if len(found) == 1}
        wanted = [*weights.values(), *made.values()]
        found = torch.autograd.grad(probe, wanted, materialize_grads=True)
        gradients: dict[Any, Tensor] = dict(zip([*weights, *made], found, strict=True))

        def tried(layer: Layer) -> Layer:
            plain = replace(layer, factored=False)
            if layer not in made or made[layer].ndim < 2 or len(made[layer]) != len(inputs):
                return plain
            try:
                given = layer.inputs(calls[layer][0][0])
                slopes = Slopes.of_copies(given, [layer.outputs(gradients[layer])], 1)
                ours = slopes.jacobians().reshape(len(inputs), *layer.shape)
            except RuntimeError:
                return plain
            true = torch.cat([gradients[n].reshape(len(ours[0]), -1) for n in layer.parameters], 1)
            agrees = self._close(ours[0], true) and not ours[1:].any()
            return replace(layer, positions=given.shape[1]) if agrees else plain

        self.layers = [tried(layer) for layer in self.layers]

    def _close(self, found: Tensor, true: Tensor) -> bool:
        allowed = max(1e-2 if true.is_cuda else 0, 3 * torch.finfo(true.dtype).eps ** 0.5)  # TF32
        return bool((found - true).abs().max() <= allowed * true.abs().max())

    def _check_rows_are_apart(self, inputs: Tensor) -> None:
        with torch.no_grad():
            again = self.snapshot(inputs[[0, 0, 1]])
        if not self._close(torch.cat([again[1:], self.example[2:]]), self.example):
            raise InputError(
                "In eval mode, the model's output for a row is random or depends on the other "
                "rows; use nn.Dropout, and batch norm with running statistics."
            )

    def ends_in(self, layer: Layer, inputs: Tensor) -> bool:
        """Whether the model's output is just that of this layer, at one position."""
        outputs, calls = self._traced(placed(inputs, self.like), {})
        plain = layer.factored and layer.positions == 1
        return plain and torch.equal(outputs.ravel(), calls[layer][0][1].ravel())

    def chunk(self, directions: int, *, jacobians: bool = False) -> int:
        """How many rows to take at a time."""
        entries = 0
        for layer in self.layers:
            outputs, inputs = layer.shape
            entries += self.copies * layer.positions * (inputs + directions * outputs)
            entries += directions * layer.size * (jacobians or layer.positions > 1)
        return max(1, _ENTRIES // entries)

    def squared_norms(self) -> list[float]:
        state = self.snapshot.state
        return [
            sum(float(state[name].cpu().double().square().sum()) for name in layer.parameters)
            for layer in self.layers
        ]

    def outputs(self, inputs: Tensor, changed: dict[str, Tensor] | None = None) -> Tensor:
        """(B, C)."""
        copies = self.views(placed(inputs, self.like))
        found: Tensor = self.snapshot(copies.flatten(0, 1), changed)
        return found.reshape(*copies.shape[:2], -1).mean(0)

    def slopes(
        self, inputs: Tensor, directions: Directions, *, graph: bool = False
    ) -> tuple[Tensor, list[Slopes]]:
        """The outputs (B, C), and each layer's slopes, with a `graph` through the views or none."""
        outputs, parts = self.slopes_in_parts(inputs, directions, graph=graph, apart=False)
        return outputs, next(parts)

    def slopes_in_parts(
        self, inputs: Tensor, directions: Directions, *, apart: bool, graph: bool = False
    ) -> tuple[Tensor, Iterator[list[Slopes]]]:
        """With `apart`, a direction at a time, so that large gradients reuse warm memory."""
        with gradients_on():
            copies = self.views(placed(inputs, self.like))
            rows = copies.flatten(0, 1) if graph else copies.detach().flatten(0, 1)
            each, calls = self._traced(rows, {})
            each = each.reshape(len(rows), -1)
        layers = [layer for layer in self.layers if layer.factored]
        if any(len(calls.get(layer, ())) != 1 for layer in layers):
            raise InputError("The model calls other layers for some batches; give it one path.")
        with torch.inference_mode(False), torch.set_grad_enabled(graph):
            outputs = each.unflatten(0, copies.shape[:2]).mean(0)
            vectors = directions(outputs).repeat(1, len(copies), 1) / len(copies)
            taken = [calls[layer][0][0] for layer in layers]
            given = [
                layer.inputs(part if graph else part.detach())
                for layer, part in zip(layers, taken, strict=True)
            ]
            others = self._others(rows, vectors, graph=graph)
        made = [calls[layer][0][1] for layer in layers]

        def along(part: slice) -> list[Slopes]:
            found = [_pull(each, made, v, create_graph=graph) for v in vectors[part] if made]
            pairs: dict[Layer, _Pair] = {name: (a, g[part]) for name, (a, g) in others.items()}
            for layer, a, g in zip(layers, given, zip(*found, strict=True), strict=True):
                pairs[layer] = a, map(layer.outputs, g)
            return [Slopes.of_copies(*pairs[layer], len(copies)) for layer in self.layers]

        return outputs, map(along, chunks(len(vectors), 1 if apart else len(vectors)))

    def _others(
        self, rows: Tensor, vectors: Tensor, *, graph: bool
    ) -> dict[Layer, tuple[Tensor, Tensor]]:
        """Gradients row by row, as those of weights (P, 1) whose input is 1."""
        layers = [layer for layer in self.layers if not layer.factored]
        if not layers:
            return {}
        found, ones = self._row_gradients(layers, rows, vectors, graph), vectors.new_ones(1, 1, 1)
        return {
            layer: (
                ones.expand(len(rows), 1, 1),
                torch.cat(
                    [found[n].reshape(*vectors.shape[:2], 1, -1) for n in layer.parameters], 3
                ),
            )
            for layer in layers
        }

    def _row_gradients(
        self, layers: list[Layer], rows: Tensor, vectors: Tensor, graph: bool
    ) -> dict[str, Tensor]:
        """(K, B, ...) by parameter."""
        weights = self._weights(layers)

        def along(weights: dict[str, Tensor], row: Tensor, own: Tensor) -> Tensor:
            outputs: Tensor = self.snapshot(row[None], weights).ravel()
            return own @ outputs + 0 * next(iter(weights.values())).sum()  # even if none is used

        # PyTorch's vectorised layer norm has wrong second derivatives.
        spoiled = graph and any(isinstance(m, nn.LayerNorm) for m in self.snapshot.model.modules())
        if self._vectorises and not spoiled:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    each = torch.vmap(torch.func.jacrev(along), (None, 0, 1), out_dims=1)
                    return dict(each(weights, rows, vectors))
            except RuntimeError:  # as for recurrent layers; the loop gives the same numbers
                self._vectorises = False
        with torch.enable_grad():
            values = [along(weights, row, vectors[:, b]) for b, row in enumerate(rows)]
            found = [
                _pull(value[k], list(weights.values()), create_graph=graph)
                for k in range(len(vectors))
                for value in values
            ]
        stacked = (torch.stack(each) for each in zip(*found, strict=True))
        return {
            n: each.unflatten(0, vectors.shape[:2])
            for n, each in zip(weights, stacked, strict=True)
        }
