"""Kernels of one input that is time: a level that wanders, a slope that fades, and seasons.

Each is the covariance of a linear system driven by noise (Harvey 1989), so a Kalman filter gives
the evidence of their sums in linear time.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp import checks
from occamgp.errors import InputError
from occamgp.kernels import calendar
from occamgp.kernels.base import Kernel
from occamgp.kernels.parametrised import Parametrised
from occamgp.parameters import Vector, modules_of


class Temporal(Parametrised):
    def __init__(self, fixed: str | Iterable[str], **values: Any) -> None:
        super().__init__(fixed, [], **values)

    @property
    def variance(self) -> float:
        return float(self.value_of("variance"))

    def check_columns(self, columns: int) -> None:
        if columns != 1:
            raise InputError(
                f"{type(self).__name__} takes one input, the time, and not {columns}; name it, as "
                "in 'walk(date)' or with .on(column)."
            )


def has_time(kernel: Kernel) -> bool:
    return any(isinstance(part, Temporal) for part in modules_of(kernel))


class Accumulating(Temporal):
    """It is zero until its origin, which a fit puts as long before the rows as they last."""

    origin: Tensor

    def __init__(self, fixed: str | Iterable[str], origin: float | None, **values: Any) -> None:
        super().__init__(fixed, **values)
        if origin is not None and not math.isfinite(origin):
            raise InputError(f"origin must be a finite number; got {origin!r}.")
        self.register_buffer("origin", torch.tensor(origin or 0.0, dtype=torch.float64))
        self.left_out |= {"origin"} if origin is None else set()

    def elapsed(self, a: Tensor) -> Tensor:
        self.check_columns(a.shape[-1])
        return (a[..., 0] - self.origin).clamp(min=0)

    def _half_variance(self, elapsed: Tensor) -> Tensor:
        """Of its change over such a time."""
        raise NotImplementedError

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        a, b, half = (
            self.elapsed(a)[..., :, None],
            self.elapsed(b)[..., None, :],
            self._half_variance,
        )
        return half(a) + half(b) - half((a - b).abs())

    def diag(self, a: Tensor) -> Tensor:
        return 2 * self._half_variance(self.elapsed(a))


class RandomWalk(Accumulating):
    """variance * (min(a, b) - origin): a level that wanders, and so is ever less known ahead.

    Args:
        variance: That it gains in one unit of time.
        origin: When it began. It is never learned; left out, a fit puts it as long before the rows
            as they last.
        fixed: "variance", if fitting must not change it.
    """

    def __init__(
        self,
        *,
        variance: float | None = None,
        origin: float | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        super().__init__(fixed, origin, variance=variance)

    def _half_variance(self, elapsed: Tensor) -> Tensor:
        return 0.5 * self.log_of("variance").exp() * elapsed


class DampedSlope(Accumulating):
    """The integral of a slope with a Matern 1/2 covariance: a trend that goes on, and fades.

    Args:
        lengthscale: The time for which a slope lasts.
        variance: The slope's.
        origin, fixed: As for `RandomWalk`.
    """

    def __init__(
        self,
        *,
        lengthscale: float | None = None,
        variance: float | None = None,
        origin: float | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        super().__init__(fixed, origin, lengthscale=lengthscale, variance=variance)

    @property
    def lengthscale(self) -> float:
        return float(self.value_of("lengthscale"))

    def _half_variance(self, elapsed: Tensor) -> Tensor:
        lasts = self.log_of("lengthscale").exp()
        return (
            self.log_of("variance").exp()
            * lasts
            * (elapsed + lasts * torch.expm1(-elapsed / lasts))
        )


class Season(Temporal):
    """`variance * exp(-|a - b| / lengthscale) * sum_k w_k cos(2 pi k (a - b) / period)`.

    It has any shape, which drifts. The weights w_k sum to 1, and fall as k^-smoothness.

    Args:
        period: In the input's units. Left out, a fit proposes one from the target's spectrum.
        harmonics: How many terms the sum has. Half the rows in a period give every shape.
        lengthscale: The time over which its shape is forgotten.
        clock: For dates: "months", by which all months are equally long; or a zone's name, for
            its local time.
        weekends: Whether it is zero on working days. It then has a term for k = 0 too.
        variance, fixed: As for `Stationary`.
    """

    def __init__(
        self,
        *,
        period: float | None = None,
        harmonics: int = 6,
        smoothness: float | None = None,
        lengthscale: float | None = None,
        variance: float | None = None,
        clock: str | None = None,
        weekends: bool = False,
        fixed: str | Iterable[str] = (),
    ) -> None:
        super().__init__(
            fixed, period=period, smoothness=smoothness, lengthscale=lengthscale, variance=variance
        )
        if clock is not None:
            calendar.check_clock(clock)
        self.harmonics, self.clock = checks.count("harmonics", harmonics, least=1), clock
        self.weekends = checks.switch("weekends", weekends)

    @property
    def period(self) -> float:
        return float(self.value_of("period"))

    @property
    def lengthscale(self) -> float:
        return float(self.value_of("lengthscale"))

    @property
    def smoothness(self) -> float:
        return float(self.value_of("smoothness"))

    @property
    def orders(self) -> Vector:
        """(K,) the values of k."""
        return np.arange(0.0 if self.weekends else 1.0, self.harmonics + 1)

    def weights(self, smoothness: Any) -> Any:
        """(..., K), for an array or a tensor (..., 1)."""
        orders = self.orders.clip(min=1)
        found = (
            smoothness.new_tensor(orders) if isinstance(smoothness, Tensor) else orders
        ) ** -smoothness
        return found / found.sum(-1)[..., None]

    def shown(self, times: Any) -> tuple[Any, Any]:
        """What its clock shows at these times, and 1 where it is present. Arrays or tensors."""
        is_tensor = isinstance(times, Tensor)
        plain = times.detach().cpu().numpy() if is_tensor else times
        rate, offset = calendar.reading(plain, self.clock)
        present = (
            calendar.is_weekend(rate * plain + offset) if self.weekends else np.ones_like(rate)
        )
        if is_tensor:
            rate, offset, present = map(times.new_tensor, (rate, offset, present))
        return rate * times + offset, present

    def _features(self, a: Tensor) -> Tensor:
        self.check_columns(a.shape[-1])
        shown, present = self.shown(a)
        angles = shown * (2 * math.pi * a.new_tensor(self.orders) / self.log_of("period").exp())
        heights = present * self.weights(self.log_of("smoothness").exp()[None]).sqrt()
        return torch.cat([heights * angles.cos(), heights * angles.sin()], dim=-1)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        fading = (a - b.mT).abs() * torch.exp(-self.log_of("lengthscale"))
        return torch.exp(self.log_of("variance") - fading) * (
            self._features(a) @ self._features(b).mT
        )

    def diag(self, a: Tensor) -> Tensor:
        found: Tensor = self.log_of("variance").exp() * self.shown(a[..., 0])[1]
        return found

    def __repr__(self) -> str:
        more = f", clock={self.clock!r}" * bool(self.clock) + ", weekends=True" * self.weekends
        return f"{super().__repr__()[:-1]}, harmonics={self.harmonics}{more})"
