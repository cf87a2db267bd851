"""A user's network as a function of its weights: outputs, and their Jacobians by layer."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from occamgp.errors import InputError
from occamgp.nets import trial
from occamgp.nets.calling import Snapshot, gradients_on, placed
from occamgp.nets.layers import Jacobian, Layer, layers_of, wide
from occamgp.nets.rows import Rows, flat, like, mapped, parts_of
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks

Views = Callable[[Tensor], Tensor]  # from inputs (B, ...) to their copies (S, B, ...)
Directions = Callable[[Tensor], Tensor]  # from outputs (B, C) to vectors (K, B, C)
_Pair = tuple[Tensor, Iterable[Tensor]]

_ENTRIES = 2**24  # of the largest values that a chunk of rows needs
_pull = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)


def _single(inputs: Tensor) -> Tensor:
    return inputs[None]


class Network:
    """Its output is the mean over the `views` of an input.

    Attributes:
        layers: Those whose weights are integrated out.
        example: The outputs for a few rows, in the model's own shape.
    """

    def __init__(
        self, model: nn.Module, first: Rows, *, last: bool = False, views: Views | None = None
    ) -> None:
        self.snapshot, self.views = Snapshot(model), views or _single
        self.like, self.layers = self.snapshot.like, layers_of(model)
        if not self.layers:
            raise InputError("The model has no trainable weights; set requires_grad on some.")
        self.copies = len(self._rows(first)) // len(first)
        rows = placed(first[torch.arange(3) % len(first)], self.like)
        self.example, self._activations = trial.example(self.snapshot, rows)
        with gradients_on():
            self.layers = trial.tried(self.snapshot, self.layers, rows, last=last)
        self._vectorises = True

    def description(self) -> dict[str, Any]:
        """What the trial has found, for a model file."""
        layers = {each.name: [each.factored, each.positions] for each in self.layers}
        return {"layers": layers, "activations": self._activations, "copies": self.copies}

    @classmethod
    def described(cls, snapshot: Snapshot, views: Views | None, found: dict[str, Any]) -> "Network":
        """With no trial, as there are no rows."""
        network = cls.__new__(cls)
        network._restore(snapshot, views, found)
        return network

    def _restore(self, snapshot: Snapshot, views: Views | None, found: dict[str, Any]) -> None:
        own = {each.name: each for each in layers_of(snapshot.model)}
        for name in found["layers"].keys() - own.keys():
            raise InputError(
                f"The layer {name!r} is frozen; build the module as you did for the fit."
            )
        self.snapshot, self.views, self.like = snapshot, views or _single, snapshot.like
        self.layers = [
            replace(own[n], factored=f, positions=p) for n, (f, p) in found["layers"].items()
        ]
        self.copies, self._activations, self._vectorises = (
            found["copies"],
            found["activations"],
            True,
        )

    def _rows(self, inputs: Rows) -> Any:
        """(S B, ...) all the views."""
        return mapped(placed(inputs, self.like), lambda part: self.views(part).flatten(0, 1))

    def _averaged(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(self.copies, -1, outputs.shape[1]).mean(0)

    def ends_in(self, layer: Layer, inputs: Rows) -> bool:
        """Whether the model's output is just that of this layer."""
        outputs, calls = trial.traced(self.snapshot, self.layers, placed(inputs, self.like), {})
        return layer.factored and torch.equal(outputs.ravel(), calls[layer][0][1].ravel())

    def chunk(self, directions: int, *, jacobians: bool = False) -> int:
        """How many rows to take at a time."""
        entries = self.copies * self._activations
        for layer in self.layers:
            outputs, inputs = layer.shape
            entries += self.copies * layer.positions * (inputs + directions * outputs)
            entries += directions * layer.size * (jacobians or layer.positions > 1)
            entries += self.copies * directions * layer.size * (not layer.factored)
        return max(1, _ENTRIES // entries)

    def flat(self, named: Mapping[str, Tensor] | None = None) -> Tensor:
        """(P,) the weights, or like values by name."""
        return wide(torch.cat([layer.flat(named or self.snapshot.state) for layer in self.layers]))

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        parts = weights.split([layer.size for layer in self.layers])
        each = (a.named(b, self.snapshot.state) for a, b in zip(self.layers, parts, strict=True))
        return {name: value for named in each for name, value in named.items()}

    def by_layer(self, values: Tensor) -> Vector:
        """The sums of (P,) values."""
        return np.array([float(part.sum()) for part in values.split([x.size for x in self.layers])])

    def spread_over(self, values: Vector) -> Tensor:
        """(P,) from one for each layer."""
        return torch.from_numpy(np.repeat(values, [layer.size for layer in self.layers]))

    def outputs(self, inputs: Rows, changed: Mapping[str, Tensor] | None = None) -> Tensor:
        """(B, W)."""
        return self._averaged(flat(self.snapshot(self._rows(inputs), changed)))

    def _watched(self, inputs: Rows) -> tuple[Tensor, dict[str, Tensor]]:
        names = (name for layer in self.layers for name in layer.parameters)
        weights = {name: self.snapshot.state[name].detach().requires_grad_() for name in names}
        return self.outputs(inputs, weights), weights

    def pulled(self, inputs: Rows, slopes: Tensor) -> Tensor:
        """(P,) J' `slopes` (B, W)."""
        with gradients_on():
            outputs, weights = self._watched(inputs)
            found = _pull(outputs, list(weights.values()), slopes.to(outputs))
        return self.flat(dict(zip(weights, found, strict=True)))

    def pushed(self, inputs: Rows, moves: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """The outputs (B, W), and J times each of R flat `moves`: (R, B, W).

        That is the gradient of J'u by u, as few of PyTorch's layers have forward derivatives.
        """
        with gradients_on(), sdpa_kernel(SDPBackend.MATH):
            outputs, weights = self._watched(inputs)
            u = torch.zeros_like(outputs, requires_grad=True)
            back = _pull(outputs, list(weights.values()), u, create_graph=True)
            used = {n: each for n, each in zip(weights, back, strict=True) if each.requires_grad}
            found = [
                _pull(list(used.values()), u, [move[name] for name in used])[0]
                for move in map(self.named, moves)
            ]
        return outputs.detach(), torch.stack(found)

    def slopes(
        self, inputs: Rows, directions: Directions, *, graph: bool = False
    ) -> tuple[Tensor, list[Jacobian]]:
        """The outputs (B, C), and each layer's slopes, with a `graph` through the views or none."""
        outputs, parts = self.slopes_in_parts(inputs, directions, graph=graph, apart=False)
        return outputs, next(parts)

    def slopes_in_parts(
        self, inputs: Rows, directions: Directions, *, apart: bool, graph: bool = False
    ) -> tuple[Tensor, Iterator[list[Jacobian]]]:
        """With `apart`, a direction at a time, so that large gradients reuse warm memory."""
        with gradients_on():
            rows = self._rows(inputs) if graph else mapped(self._rows(inputs), Tensor.detach)
            each, calls = trial.traced(self.snapshot, self.layers, rows, {})
        layers = [layer for layer in self.layers if layer.factored]
        if any(len(calls.get(layer, ())) != 1 for layer in layers):
            raise InputError("The model calls other layers for some batches; give it one path.")
        with torch.inference_mode(False), torch.set_grad_enabled(graph):
            outputs = self._averaged(each)
            vectors = directions(outputs).repeat(1, self.copies, 1) / self.copies
            taken = [calls[layer][0][0] for layer in layers]
            given = [
                layer.inputs(part if graph else part.detach())
                for layer, part in zip(layers, taken, strict=True)
            ]
            others = self._others(rows, vectors, graph=graph)
        made = [calls[layer][0][1] for layer in layers]

        def along(part: slice) -> list[Jacobian]:
            found = [_pull(each, made, v, create_graph=graph) for v in vectors[part] if made]
            pairs: dict[Layer, _Pair] = {name: (a, g[part]) for name, (a, g) in others.items()}
            for layer, a, g in zip(layers, given, zip(*found, strict=True), strict=True):
                pairs[layer] = a, map(layer.outputs, g)
            return [Jacobian.of_copies(*pairs[layer], self.copies) for layer in self.layers]

        return outputs, map(along, chunks(len(vectors), 1 if apart else len(vectors)))

    def _others(
        self, rows: Rows, vectors: Tensor, *, graph: bool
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
        self, layers: list[Layer], rows: Rows, vectors: Tensor, graph: bool
    ) -> dict[str, Tensor]:
        """(K, B, ...) by parameter."""
        names = (name for layer in layers for name in layer.parameters)
        weights = {name: self.snapshot.state[name].detach().requires_grad_() for name in names}

        def along(weights: dict[str, Tensor], row: Any, own: Tensor) -> Tensor:
            outputs = flat(self.snapshot(like(rows, [part[None] for part in row]), weights))[0]
            return own @ outputs + 0 * next(iter(weights.values())).sum()  # even if none is used

        # PyTorch's vectorised layer norm has wrong second derivatives.
        spoiled = graph and any(isinstance(m, nn.LayerNorm) for m in self.snapshot.model.modules())
        if self._vectorises and not spoiled:
            try:
                with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    each = torch.vmap(torch.func.jacrev(along), (None, 0, 1), out_dims=1)
                    return dict(each(weights, parts_of(rows), vectors))
            except RuntimeError:  # as for recurrent layers; the loop gives the same numbers
                self._vectorises = False
        with torch.enable_grad():
            each_row = enumerate(zip(*parts_of(rows), strict=True))
            values = [along(weights, row, vectors[:, b]) for b, row in each_row]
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
