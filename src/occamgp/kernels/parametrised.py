"""Kernels with named, positive parameters, which a fit can start from the data or hold fixed."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.kernels.base import Kernel


class Parametrised(Kernel):
    """Holds each parameter `name` as `log_name`. Outside a fit, one that was left out is 1."""

    def __init__(self, fixed: str | Iterable[str], per_input: Iterable[str], **values: Any) -> None:
        """The parameters named in `per_input` may have a value for each input column."""
        super().__init__()
        self.value_names, self.per_input = list(values), list(per_input)
        held = {fixed} if isinstance(fixed, str) else set(fixed)
        if not held <= set(values):
            raise InputError(f"fixed may name {', '.join(map(repr, values))}; not {fixed!r}.")
        for name, value in values.items():
            logarithm = _logarithm(name, value, name in self.per_input)
            setattr(self, f"log_{name}", nn.Parameter(logarithm, requires_grad=name not in held))
        self.left_out = {name for name, value in values.items() if value is None} - held

    def log_of(self, name: str) -> nn.Parameter:
        parameter: nn.Parameter = getattr(self, f"log_{name}")
        return parameter

    def value_of(self, name: str) -> NDArray[np.float64]:
        return np.asarray(np.exp(self.log_of(name).detach().cpu().numpy()))

    def fixed_names(self) -> list[str]:
        return [name for name in self.value_names if not self.log_of(name).requires_grad]

    def check_columns(self, columns: int) -> None:
        for name in self.per_input:
            if (count := self.log_of(name).numel()) not in (1, columns):
                raise InputError(
                    f"{type(self).__name__} has {count} {name}s for {columns} input columns; give "
                    "one per column, or one number for all."
                )

    def __repr__(self) -> str:
        parts = [f"{name}={written(self.value_of(name))}" for name in self.value_names]
        parts += [f"fixed={self.fixed_names()}"] if self.fixed_names() else []
        return f"{type(self).__name__}({', '.join(parts)})"


def written(values: NDArray[np.float64]) -> str:
    text = ", ".join(f"{value:.4g}" for value in values.ravel())
    return f"[{text}]" if values.ndim else text


def _logarithm(name: str, value: Any, per_input: bool) -> Tensor:
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    try:
        array = np.array(1.0 if value is None else value, dtype=np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim > per_input or not array.size or not np.all(np.isfinite(array) & (array > 0)):
        shape = "number, or a list of them" if per_input else "number"
        raise InputError(f"{name} must be a positive, finite {shape}; got {value!r}.")
    return torch.from_numpy(array).log()
