"""Kernels for patterns that carry on beyond the data: seasons, trends and groups."""

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from occamgp.errors import InputError
from occamgp.kernels.parametrised import Parametrised, written


class Periodic(Parametrised):
    """variance * exp(-2 sum_d sin^2(pi (a_d - b_d) / period_d) / lengthscale_d^2) (MacKay 1998).

    A sum over the inputs is valid in any dimension; the sine of the whole distance is not.

    Args:
        period: In the inputs' units, one per input or one for all. Left out, a fit proposes one
            per input from the target's spectrum.
        lengthscale: Without units: well below 1 a cycle has fine detail, well above it is a sine.
        variance, fixed: As for `Stationary`.
    """

    def __init__(
        self,
        *,
        period: ArrayLike | None = None,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        per_input = ("period", "lengthscale")
        super().__init__(
            fixed, per_input, period=period, lengthscale=lengthscale, variance=variance
        )

    @property
    def period(self) -> NDArray[np.float64]:
        return self.value_of("period")

    @property
    def lengthscale(self) -> NDArray[np.float64]:
        return self.value_of("lengthscale")

    @property
    def variance(self) -> float:
        return float(self.value_of("variance"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        self.check_columns(columns := a.shape[-1])
        speeds = (math.pi * torch.exp(-self.log_of("period"))).expand(columns)
        weights = (2 * torch.exp(-2 * self.log_of("lengthscale"))).expand(columns)
        exponent: Tensor = self.log_of("variance")
        for d in range(columns):
            angles = (a[..., :, None, d] - b[..., None, :, d]) * speeds[d]
            exponent = exponent - weights[d] * angles.sin().square()
        return exponent.exp()

    def diag(self, a: Tensor) -> Tensor:
        return self.log_of("variance").exp() * a.new_ones(a.shape[:-1])


class Linear(Parametrised):
    """sum_d variance_d (a_d - origin_d) (b_d - origin_d): a plane through the origin.

    Args:
        variance: Of the slope, one per input or one for all. Left out, a fit learns one per input.
        origin: One per input or one for all; never learned. Left out it is 0, and in a fit the
            inputs' mean, through which a regression line passes.
        fixed: "variance", if fitting must not change it.
    """

    _origin: Tensor
    limits: Tensor | None  # (2, D) see `levelling_off`

    def __init__(
        self,
        *,
        variance: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        super().__init__(fixed, ["variance"], variance=variance)
        point = np.array(0.0 if origin is None else origin, dtype=np.float64)
        if point.ndim > 1 or not np.isfinite(point).all():
            raise InputError(f"origin must be a finite number, or a list of them; got {origin!r}.")
        self.register_buffer("_origin", torch.from_numpy(point))
        self.register_buffer("limits", None)
        self.left_out |= {"origin"} if origin is None else set()

    @property
    def variance(self) -> NDArray[np.float64]:
        return self.value_of("variance")

    @property
    def origin(self) -> NDArray[np.float64]:
        return self._origin.cpu().numpy().copy()

    @origin.setter
    def origin(self, point: Any) -> None:
        self._origin = torch.as_tensor(point).to(self._origin)

    def check_columns(self, columns: int) -> None:
        super().check_columns(columns)
        if self._origin.numel() not in (1, columns):
            raise InputError(f"Give Linear one origin for each of its {columns} input columns.")

    def levelling_off(self, inputs: Tensor, ranges: float) -> Self:
        """From so many ranges beyond these rows (N, D) it stays level, and grows less certain."""
        low, high = inputs.aminmax(dim=0)
        self.limits = torch.stack([low - ranges * (high - low), high + ranges * (high - low)])
        return self

    def regressors(self, a: Tensor) -> Tensor:
        """(..., D), or with limits (..., 2 D): the second half is zero within them."""
        self.check_columns(a.shape[-1])
        if self.limits is None:
            return a - self._origin
        low, high = self.limits
        inside = torch.minimum(torch.maximum(a, low), high)
        beyond = (high - low) * torch.asinh((a - inside) / (high - low))
        return torch.cat([inside - self._origin, beyond], dim=-1)

    def features(self, a: Tensor) -> Tensor:
        """The `regressors`, each times its slope's deviation."""
        found, slopes = self.regressors(a), torch.exp(0.5 * self.log_of("variance"))
        return found * slopes.expand(a.shape[-1]).repeat(found.shape[-1] // a.shape[-1])

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.features(a) @ self.features(b).mT

    def diag(self, a: Tensor) -> Tensor:
        return self.features(a).square().sum(dim=-1)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, origin={written(self.origin)})"


class Intercepts(Parametrised):
    """variance where all its inputs are equal, and else 0: a constant for each group.

    As a factor, it gives each group a function of its own.

    Args:
        variance, fixed: As for `Stationary`.
    """

    def __init__(self, *, variance: float | None = None, fixed: str | Iterable[str] = ()) -> None:
        super().__init__(fixed, [], variance=variance)

    @property
    def variance(self) -> float:
        return float(self.value_of("variance"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        same = (a[..., :, None, :] == b[..., None, :, :]).all(dim=-1)
        return self.log_of("variance").exp() * same

    def diag(self, a: Tensor) -> Tensor:
        return self.log_of("variance").exp() * a.new_ones(a.shape[:-1])
