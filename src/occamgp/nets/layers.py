"""A network's weights by layer, and each layer's Jacobian as a sum of outer products."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)


class Jacobian(NamedTuple):
    """Row b's Jacobian along direction k is the sum over s and t of outer(outputs, inputs).

    For B rows, K directions, S copies of a row, T positions, and weights (O, I).
    """

    inputs: Tensor  # (B, S, T, I)
    outputs: list[Tensor]  # K of (B, S, T, O); stacking them would cost as much as finding them

    @classmethod
    def of_copies(cls, inputs: Tensor, outputs: Iterable[Tensor], copies: int) -> "Jacobian":
        """From (S B, T, I) and K of (S B, T, O)."""
        given = cls(inputs, list(outputs))
        return given.each(lambda part: part.unflatten(0, (copies, -1)).transpose(0, 1))

    def each(self, change: Callable[[Tensor], Tensor]) -> "Jacobian":
        return Jacobian(change(self.inputs), [change(part) for part in self.outputs])

    def averaged(self) -> "Jacobian":
        """As if of one copy: the approximation of Immer et al. (2022)."""
        if (copies := self.inputs.shape[1]) == 1:
            return self
        inputs, outputs = self.each(lambda part: part.sum(1, keepdim=True))
        return Jacobian(inputs / copies, outputs)

    @property
    def is_outer_product(self) -> bool:
        return self.inputs.shape[1:3] == (1, 1)

    def vectors(self) -> tuple[Tensor, Tensor]:
        """(B, I) and (B, K, O), of an outer product."""
        return self.inputs.flatten(1), torch.stack(self.outputs, 1).flatten(2)

    def _along(self) -> Iterator[Tensor]:
        inputs = self.inputs.flatten(1, 2)
        return ((part.flatten(1, 2).mT @ inputs).flatten(1) for part in self.outputs)

    def jacobians(self) -> Tensor:
        """(B, K, O I)."""
        if not self.is_outer_product:
            return torch.stack(list(self._along()), 1)
        inputs, outputs = self.vectors()
        return (outputs[..., None] * inputs[:, None, None]).flatten(2)

    def squares(self) -> Tensor:
        """(O I,) the squared Jacobians, summed."""
        if not self.is_outer_product:
            return torch.stack([part.square().sum(0) for part in self._along()]).sum(0)
        inputs, outputs = self.vectors()
        return (outputs.square().sum(1).T @ inputs.square()).ravel()

    def covariances(self, variances: Tensor) -> Tensor:
        """(B, K, K) along the directions, if the weights have independent variances (O, I)."""
        if self.is_outer_product:
            inputs, rows = self.vectors()
            weights = (inputs.square() @ variances.T)[:, None]
        else:
            rows, weights = self.jacobians(), variances.ravel()
        return (rows * weights) @ rows.mT


def wide(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def promoted(slopes: Jacobian) -> Jacobian:
    """Sums of squares would overflow in half precision."""
    return slopes.each(lambda part: part.to(torch.promote_types(part.dtype, torch.float32)))


def whole_jacobian(slopes: list[Jacobian]) -> Tensor:
    """(B, K, P)."""
    return wide(torch.cat([promoted(each).jacobians() for each in slopes], dim=2))


def _padding(module: Any) -> list[int]:
    """Before and after each axis, the last axis first."""
    if isinstance(module.padding, str):
        pairs = zip(module.kernel_size, module.dilation, strict=True)
        totals = [(size - 1) * step * (module.padding == "same") for size, step in pairs]
    else:
        totals = [2 * each for each in module.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def _patches(module: Any, images: Tensor, *, biased: bool) -> Tensor:
    """(I, B, T), the layout in which copying them is quickest."""
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    windows = nn.functional.pad(images, _padding(module), mode)
    shapes = zip(module.kernel_size, module.stride, module.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(shapes, start=2):
        windows = windows.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    ordered = windows.permute(1, *range(images.ndim, windows.ndim), 0, *range(2, images.ndim))
    size, places = module.weight[0].numel(), windows.shape[2 : images.ndim].numel()
    patches = images.new_empty(size + biased, len(images), places)
    patches[:size].view(ordered.shape).copy_(ordered)
    patches[size:] = 1
    return patches


@dataclass(frozen=True, eq=False)
class Layer:
    """The trainable parameters that one module owns. They share a prior precision.

    Attributes:
        parameters: Their sizes, by full name.
        factored: Whether they act as one matrix, with the bias as its last column.
        positions: At how many places in a row that matrix acts.
        is_normalised: Whether its output goes straight into one of the `NORMS`.
    """

    name: str
    module: nn.Module
    parameters: dict[str, int]
    factored: bool
    positions: int = 1
    is_normalised: bool = False

    @property
    def size(self) -> int:
        return sum(self.parameters.values())

    @property
    def shape(self) -> tuple[int, int]:
        """(O, I)."""
        module: Any = self.module
        rows = len(module.weight) if self.factored else self.size
        return rows, self.size // rows

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """Each parameter's shape as one, with a vector as a column."""
        own = (getattr(self.module, name.rpartition(".")[2]) for name in self.parameters)
        shapes = ([size for size in each.shape if size > 1] or [1] for each in own)
        return [(first, math.prod(others)) for first, *others in shapes]

    def flat(self, named: Mapping[str, Tensor]) -> Tensor:
        """(O I,) from its parameters, in the order of its Jacobian."""
        lines = self.shape[0] if self.factored else 1
        return torch.cat([named[name].reshape(lines, -1) for name in self.parameters], 1).ravel()

    def named(self, flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `flat`."""
        lines = self.shape[0] if self.factored else 1
        parts = flat.view(lines, -1).split([size // lines for size in self.parameters.values()], 1)
        pairs = zip(self.parameters, parts, strict=True)
        return {name: part.reshape(like[name].shape).to(like[name]) for name, part in pairs}

    def inputs(self, given: Tensor) -> Tensor:
        """(B, T, I), from what the module was given."""
        biased = len(self.parameters) == 2
        if isinstance(self.module, nn.Linear):
            rows = given.reshape(len(given), -1, given.shape[-1])
            return nn.functional.pad(rows, (0, 1), value=1.0) if biased else rows
        return _patches(self.module, given, biased=biased).permute(1, 2, 0)

    def outputs(self, gradient: Tensor) -> Tensor:
        """(B, T, O), from a gradient by the module's output."""
        if isinstance(self.module, nn.Linear):
            return gradient.reshape(len(gradient), -1, gradient.shape[-1])
        return gradient.flatten(2).mT


def _may_factor(module: nn.Module, names: list[str]) -> bool:
    plain = isinstance(module, _CONVOLUTIONS) and module.groups == 1
    own = [name.rpartition(".")[2] for name in names]
    return (plain or isinstance(module, nn.Linear)) and own in (["weight"], ["weight", "bias"])


def layers_of(model: nn.Module) -> list[Layer]:
    """By their types alone; a trial must show which of them truly factor."""
    owned: dict[str, dict[str, int]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.numel():
            owned.setdefault(name.rpartition(".")[0], {})[name] = parameter.numel()
    modules = {name: model.get_submodule(name) for name in owned}
    return [
        Layer(name, modules[name], sizes, _may_factor(modules[name], list(sizes)))
        for name, sizes in owned.items()
    ]
