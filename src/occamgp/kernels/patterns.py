"""Kernels for patterns that carry on beyond the data: seasons and trends."""

import math
from collections.abc import Iterable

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
        return self._value("period")

    @property
    def lengthscale(self) -> NDArray[np.float64]:
        return self._value("lengthscale")

    @property
    def variance(self) -> float:
        return float(self._value("variance"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        self._check_columns(columns := a.shape[-1])
        speeds = (math.pi * torch.exp(-self._log("period"))).expand(columns)
        weights = (2 * torch.exp(-2 * self._log("lengthscale"))).expand(columns)
        exponent: Tensor = self._log("variance")
        for d in range(columns):
            angles = (a[..., :, None, d] - b[..., None, :, d]) * speeds[d]
            exponent = exponent - weights[d] * angles.sin().square()
        return exponent.exp()

    def diag(self, a: Tensor) -> Tensor:
        return self._log("variance").exp() * a.new_ones(a.shape[:-1])


class Linear(Parametrised):
    """sum_d variance_d (a_d - origin_d) (b_d - origin_d): a plane through the origin.

    Args:
        variance: Of the slope, one per input or one for all. Left out, a fit learns one per input.
        origin: One per input or one for all; never learned. Left out it is 0, and in a fit the
            inputs' mean, through which a regression line passes.
        fixed: "variance", if fitting must not change it.
    """

    _origin: Tensor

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
        self._left_out |= {"origin"} if origin is None else set()

    @property
    def variance(self) -> NDArray[np.float64]:
        return self._value("variance")

    @property
    def origin(self) -> NDArray[np.float64]:
        return self._origin.cpu().numpy().copy()

    def _check_columns(self, columns: int) -> None:
        super()._check_columns(columns)
        if self._origin.numel() not in (1, columns):
            raise InputError(f"Give Linear one origin for each of its {columns} input columns.")

    def _features(self, a: Tensor) -> Tensor:
        self._check_columns(a.shape[-1])
        return (a - self._origin) * torch.exp(0.5 * self._log("variance"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self._features(a) @ self._features(b).mT

    def diag(self, a: Tensor) -> Tensor:
        return self._features(a).square().sum(dim=-1)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, origin={written(self.origin)})"
