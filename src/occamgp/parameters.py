"""A module's trainable parameters as one flat vector, in the order of `parameters()`."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

Vector = NDArray[np.float64]
Module = TypeVar("Module", bound=nn.Module)
_OWN = ("occamgp.kernels", nn.ModuleList.__module__)

# The roles by which a warning names a parameter that is at its limit.
LENGTHSCALE, VARIANCE, NOISE, OTHER = "lengthscale", "kernel variance", "noise variance", ""


def modules_of(module: nn.Module) -> list[nn.Module]:
    """As `module.modules()` but for repeats, and far quicker."""
    found = [module]
    for each in vars(module)["_modules"].values():
        found += [] if each is None else modules_of(each)
    return found


def trainable(module: nn.Module) -> list[nn.Parameter]:
    found = (p for each in modules_of(module) for p in vars(each)["_parameters"].values())
    return list({id(p): p for p in found if p is not None and p.requires_grad}.values())


def places_of(parameters: list[nn.Parameter]) -> dict[int, slice]:
    """Where each lies in their flat vector, by its id."""
    ends = np.cumsum([0, *(each.numel() for each in parameters)]).tolist()
    return {id(each): slice(*ends[i : i + 2]) for i, each in enumerate(parameters)}


def flatten(tensors: Iterable[Tensor]) -> Vector:
    pieces = [tensor.detach().cpu().numpy().ravel() for tensor in tensors]
    return np.concatenate([np.empty(0), *pieces])


def _copied(module: Module, copies: dict[int, Any]) -> Module:
    """As `copy.deepcopy`, and ten times quicker, for a module whose attributes never change."""
    if id(module) not in copies:
        copies[id(module)] = other = object.__new__(type(module))
        for name, value in vars(module).items():
            if name == "_modules":
                value = {key: _copied(each, copies) for key, each in value.items()}
            elif name == "_parameters":
                value = {key: copies.get(id(each), each) for key, each in value.items()}
            vars(other)[name] = value.copy() if isinstance(value, dict | set) else value
    found: Module = copies[id(module)]
    return found


def with_values(module: Module, values: Vector) -> Module:
    """A copy whose trainable parameters are the leading `values`. It shares the other tensors."""
    copies: dict[int, Any] = {}
    start, parts = 0, modules_of(module)
    for parameter in trainable(module):
        piece = parameter.new_tensor(values[start : start + parameter.numel()])
        copies[id(parameter)] = nn.Parameter(piece.view(parameter.shape))
        start += parameter.numel()
    if all(type(each).__module__.startswith(_OWN) for each in parts):
        return _copied(module, copies)
    for tensor in (*module.parameters(), *module.buffers()):
        copies.setdefault(id(tensor), tensor)
    return copy.deepcopy(module, copies)


@dataclass(frozen=True)
class ParameterRange:
    """Some parameters' usual start and limits. For positive ones, these are logarithms.

    Attributes:
        columns: The input that each is of, if it is of one.
        proposals: For periods, (proposals, len(usual)) starts to try.
        spans: For periods, the widths of the inputs without their outliers.
        centre, spread: The mean and standard deviation of each one's normal prior. Left out, they
            are the start and a quarter of the way between the limits. An infinite spread is for
            parameters whose prior is part of the objective.
        level: The standard deviation of a further shift that they all share.
        power: If each is of an input, the power to which the kernel has it where that input is
            idle: -2 for a lengthscale in a squared distance.
        relevance: The standard deviation of a shift that an input's parameters share across the
            kernel's parts, in the logarithm of that power.
        scale: The standard deviation of a shift that they share with all others that have one.
    """

    role: str
    usual: Vector
    low: Vector
    high: Vector
    columns: NDArray[np.intp] | None = None
    proposals: Vector | None = None
    spans: Vector | None = None
    centre: Vector | None = None
    spread: float | None = None
    level: float = 0.0
    power: float = 0.0
    relevance: float = 0.0
    scale: float = 0.0

    def with_prior(self, factor: float, spread: float, level: float = 0.0) -> Self:
        """Log-normal, with its median at `factor` times the start."""
        return replace(self, centre=self.usual + np.log(factor), spread=spread, level=level)

    @classmethod
    def around(
        cls, role: str, scale: float | Vector, usual: float, limits: tuple[float, float]
    ) -> Self:
        """Of positive parameters, with the start and the limits as multiples of a `scale`."""
        start, low, high = (np.log(np.atleast_1d(scale) * each) for each in (usual, *limits))
        return cls(role, start, low, high)
