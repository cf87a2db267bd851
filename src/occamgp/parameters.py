"""A module's trainable parameters as one flat vector, in the order of `parameters()`."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Vector = NDArray[np.float64]


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def flatten(tensors: Iterable[Tensor]) -> Vector:
    pieces = [tensor.detach().cpu().numpy().ravel() for tensor in tensors]
    return np.concatenate([np.empty(0), *pieces])


def assign(module: nn.Module, values: Vector) -> None:
    """Overwrite the trainable parameters with the leading entries of `values`."""
    start = 0
    for parameter in trainable(module):
        piece = values[start : start + parameter.numel()]
        parameter.detach().copy_(torch.tensor(piece).view_as(parameter))
        start += parameter.numel()
