"""Kernels that depend only on the distance between lengthscale-scaled inputs.

Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 4.2.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.kernels.base import Kernel
from occamgp.kernels.geometry import Geometry

_PARAMETERS = ("lengthscale", "variance")


class Stationary(Kernel):
    """variance * profile(|(a - b) / lengthscale|). Subclasses define `profile`.

    Args:
        lengthscale: In the inputs' units: one per input, or one number that all inputs share.
            Left out, fitting learns one per input from a start that suits the data.
        variance: In the target's units, squared. Left out, fitting starts from the data.
        fixed: The names among these two that fitting must not change.

    Outside a fit, a value that was left out is 1. A fitted kernel also knows which columns are
    categories and which it compresses.
    """

    def __init__(
        self,
        *,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        super().__init__()
        held = {fixed} if isinstance(fixed, str) else set(fixed)
        if not held <= set(_PARAMETERS):
            raise InputError(f"fixed may name 'lengthscale' and 'variance', not {fixed!r}.")
        self.log_lengthscale = _log_parameter("lengthscale", lengthscale, held, most_dims=1)
        self.log_variance = _log_parameter("variance", variance, held, most_dims=0)
        given = dict(zip(_PARAMETERS, (lengthscale, variance), strict=True))
        self._left_out = {name for name in _PARAMETERS if given[name] is None} - held
        self._geometry = Geometry()

    def profile(self, distance: Tensor) -> Tensor:
        """Correlation at each scaled distance; 1 at distance 0."""
        raise NotImplementedError(f"{type(self).__name__} must define profile(distance).")

    @property
    def lengthscale(self) -> NDArray[np.float64]:
        return np.asarray(np.exp(self.log_lengthscale.detach().cpu().numpy()))

    @property
    def variance(self) -> float:
        return float(self.log_variance.detach().exp())

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        check_columns(self, a.shape[-1])
        distance = self._geometry.distance(a, b, torch.exp(-self.log_lengthscale))
        return self.log_variance.exp() * self.profile(distance)

    def diag(self, a: Tensor) -> Tensor:
        return self.log_variance.exp() * self.profile(a.new_zeros(a.shape[:-1]))

    def __repr__(self) -> str:
        lengths = ", ".join(f"{value:.4g}" for value in self.lengthscale.ravel())
        lengths = f"[{lengths}]" if self.log_lengthscale.ndim else lengths
        held = f", fixed={fixed_names(self)}" if fixed_names(self) else ""
        text = f"{type(self).__name__}(lengthscale={lengths}, variance={self.variance:.4g}{held})"
        if self._geometry.categorical:
            text += f"<categorical {list(self._geometry.categorical)}>"
        if self._geometry.compressed:
            text += f"<compressed {[each.column for each in self._geometry.compressed]}>"
        return text


def fixed_names(kernel: Stationary) -> list[str]:
    return [name for name in _PARAMETERS if not getattr(kernel, f"log_{name}").requires_grad]


def check_columns(kernel: Stationary, columns: int) -> None:
    geometry = kernel._geometry
    special = [*geometry.categorical, *(each.column for each in geometry.compressed)]
    if not all(0 <= column < columns for column in special):
        raise InputError(
            f"This {type(kernel).__name__} was fitted to more than {columns} input columns; give "
            "it the same columns again, or use a new kernel."
        )
    if kernel.log_lengthscale.ndim and len(kernel.log_lengthscale) not in (1, columns):
        raise InputError(
            f"{type(kernel).__name__} has {len(kernel.log_lengthscale)} lengthscales for "
            f"{columns} input columns; give one per column, or one number for all."
        )


def _log_parameter(name: str, value: Any, held: set[str], most_dims: int) -> nn.Parameter:
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    try:
        array = np.array(1.0 if value is None else value, dtype=np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim > most_dims or not array.size or not np.all(np.isfinite(array) & (array > 0)):
        shape = "number, or a list of them" if most_dims else "number"
        raise InputError(f"{name} must be a positive, finite {shape}; got {value!r}.")
    return nn.Parameter(torch.from_numpy(array).log(), requires_grad=name not in held)


class SquaredExponential(Stationary):
    """Infinitely smooth functions: exp(-r^2 / 2)."""

    def profile(self, distance: Tensor) -> Tensor:
        return torch.exp(-0.5 * distance.square())


class Matern12(Stationary):
    """Continuous but nowhere differentiable functions: exp(-r)."""

    def profile(self, distance: Tensor) -> Tensor:
        return torch.exp(-distance)


class Matern32(Stationary):
    """Once-differentiable functions: (1 + s) exp(-s), with s = sqrt(3) r."""

    def profile(self, distance: Tensor) -> Tensor:
        scaled = 3**0.5 * distance
        return (1 + scaled) * torch.exp(-scaled)


class Matern52(Stationary):
    """Twice-differentiable functions: (1 + s + s^2 / 3) exp(-s), with s = sqrt(5) r."""

    def profile(self, distance: Tensor) -> Tensor:
        scaled = 5**0.5 * distance
        return (1 + scaled + scaled.square() / 3) * torch.exp(-scaled)


BY_NAME: dict[str, type[Stationary]] = {
    "se": SquaredExponential,
    "matern12": Matern12,
    "matern32": Matern32,
    "matern52": Matern52,
}
NAMES: dict[type, str] = {kind: name for name, kind in BY_NAME.items()}
