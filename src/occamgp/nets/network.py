"""A user's network as a function of its weights: outputs, and their Jacobians by layer."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.nets import trial
from occamgp.nets.calling import Snapshot, gradients_on, placed
from occamgp.nets.layers import Jacobian, Layer, layers_of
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
        self, model: nn.Module, first: Tensor, *, last: bool = False, views: Views | None = None
    ) -> None:
        self.snapshot, self.views = Snapshot(model), views or _single
        self.like, self.layers = self.snapshot.like, layers_of(model)
        if not self.layers:
            raise InputError("The model has no trainable weights; set requires_grad on some.")
        self.copies = len(self.views(placed(first, self.like)))
        rows = placed(first[torch.arange(3) % len(first)], self.like)
        self.example, self._activations = trial.example(self.snapshot, rows)
        with gradients_on():
            self.layers = trial.tried(self.snapshot, self.layers, rows, last=last)
        self._vectorises = True

    def ends_in(self, layer: Layer, inputs: Tensor) -> bool:
        """Whether the model's output is just that of this layer, at one position."""
        outputs, calls = trial.traced(self.snapshot, self.layers, placed(inputs, self.like), {})
        plain = layer.factored and layer.positions == 1
        return plain and torch.equal(outputs.ravel(), calls[layer][0][1].ravel())

    def chunk(self, directions: int, *, jacobians: bool = False) -> int:
        """How many rows to take at a time."""
        entries = self.copies * self._activations
        for layer in self.layers:
            outputs, inputs = layer.shape
            entries += self.copies * layer.positions * (inputs + directions * outputs)
            entries += directions * layer.size * (jacobians or layer.positions > 1)
            entries += self.copies * self.example[0].numel() * layer.size * (not layer.factored)
        return max(1, _ENTRIES // entries)

    def squared_norms(self) -> list[float]:
        state = self.snapshot.state
        return [
            sum(float(state[name].cpu().double().square().sum()) for name in layer.parameters)
            for layer in self.layers
        ]

    def outputs(self, inputs: Tensor) -> Tensor:
        """(B, C)."""
        copies = self.views(placed(inputs, self.like))
        found: Tensor = self.snapshot(copies.flatten(0, 1))
        return found.reshape(*copies.shape[:2], -1).mean(0)

    def slopes(
        self, inputs: Tensor, directions: Directions, *, graph: bool = False
    ) -> tuple[Tensor, list[Jacobian]]:
        """The outputs (B, C), and each layer's slopes, with a `graph` through the views or none."""
        outputs, parts = self.slopes_in_parts(inputs, directions, graph=graph, apart=False)
        return outputs, next(parts)

    def slopes_in_parts(
        self, inputs: Tensor, directions: Directions, *, apart: bool, graph: bool = False
    ) -> tuple[Tensor, Iterator[list[Jacobian]]]:
        """With `apart`, a direction at a time, so that large gradients reuse warm memory."""
        with gradients_on():
            copies = self.views(placed(inputs, self.like))
            rows = copies.flatten(0, 1) if graph else copies.detach().flatten(0, 1)
            each, calls = trial.traced(self.snapshot, self.layers, rows, {})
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

        def along(part: slice) -> list[Jacobian]:
            found = [_pull(each, made, v, create_graph=graph) for v in vectors[part] if made]
            pairs: dict[Layer, _Pair] = {name: (a, g[part]) for name, (a, g) in others.items()}
            for layer, a, g in zip(layers, given, zip(*found, strict=True), strict=True):
                pairs[layer] = a, map(layer.outputs, g)
            return [Jacobian.of_copies(*pairs[layer], len(copies)) for layer in self.layers]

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
        names = (name for layer in layers for name in layer.parameters)
        weights = {name: self.snapshot.state[name].detach().requires_grad_() for name in names}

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
