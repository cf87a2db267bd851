"""A chain of layers for each task, of which several tasks may hold the same one."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.nets.calling import checked

WEIGHTED = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
ONLY_TASK = "output"


class Branches(nn.ModuleDict):
    """By task, an `nn.Sequential`. It returns a dict of their outputs."""

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return {task: chain(inputs) for task, chain in self.items()}


def _in_order(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    if type(module) is nn.Sequential:
        # Not `named_children`, which would give an activation that is used twice only once.
        for own, child in vars(module)["_modules"].items():
            yield from _in_order(child, f"{name}.{own}".lstrip("."))
        return
    plain = type(module) in WEIGHTED and getattr(module, "groups", 1) == 1
    if not plain and [*module.parameters(), *module.buffers()]:
        raise InputError(
            "The architecture must be an nn.Sequential of linear layers, plain convolutions and "
            f"modules without weights, but {name or 'the model'!r} is a {type(module).__name__}; "
            "replace it, or compute its outputs beforehand and give those as the inputs."
        )
    yield name, module


def branched(model: nn.Module, heads: Mapping[str, nn.Module] | None) -> tuple[Branches, list[str]]:
    """A copy of the model before each head; and the names of the layers that tasks could share."""
    names, trunk = map(list, zip(*_in_order(checked(model)), strict=True))
    if heads is None:
        if not isinstance(trunk[-1], WEIGHTED):
            raise InputError(
                "The model must end in a linear layer or a convolution; remove what follows."
            )
        heads = {ONLY_TASK: trunk.pop()}
    if not (
        isinstance(heads, Mapping) and heads and all(type(h) in WEIGHTED for h in heads.values())
    ):
        raise InputError(
            "heads must be a dict from each task's name to one nn.Linear or convolution."
        )
    hidden = [name for name, each in zip(names, trunk, strict=False) if isinstance(each, WEIGHTED)]
    if not hidden:
        raise InputError("The model has no hidden layer whose sharing or width could be learned.")
    chains = {
        task: nn.Sequential(*map(copy.deepcopy, [*trunk, head])) for task, head in heads.items()
    }
    return Branches(chains).requires_grad_(True), hidden


def weighted(chain: Any) -> list[Any]:
    return [each for each in chain if isinstance(each, WEIGHTED)]


def as_matrix(layer: Any) -> Tensor:
    """(O, I), with any bias as the last column."""
    parts = [layer.weight, layer.bias][: 1 + (layer.bias is not None)]
    return torch.cat([each.detach().reshape(len(each), -1) for each in parts], dim=1)


def from_matrix(layer: Any, matrix: Tensor) -> dict[str, Tensor]:
    """The inverse of `as_matrix`."""
    size = layer.weight[0].numel()
    found = {"weight": matrix[:, :size].reshape(layer.weight.shape)}
    return found if layer.bias is None else found | {"bias": matrix[:, size]}


def narrowed(layer: Any, outputs: Tensor | None, inputs: Tensor | None) -> nn.Module:
    """A copy with only the units that these masks keep. A flattened channel is one unit."""
    found, weight = copy.deepcopy(layer), layer.weight.detach()
    if inputs is not None:
        weight = weight[:, inputs.repeat_interleave(weight.shape[1] // len(inputs))]
    rows = slice(None) if outputs is None else outputs
    found.weight = nn.Parameter(weight[rows].clone())
    found.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach()[rows].clone())
    kind = "features" if isinstance(layer, nn.Linear) else "channels"
    vars(found).update({f"out_{kind}": len(found.weight), f"in_{kind}": weight.shape[1]})
    return found  # type: ignore[no-any-return]
