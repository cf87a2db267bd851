"""Kernels that depend only on the distance between lengthscale-scaled inputs.

Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 4.2.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.kernels.geometry import Compression, Geometry
from occamgp.kernels.parametrised import Parametrised


class Stationary(Parametrised):
    """variance * profile(r), where r is the distance with each input over its lengthscale.

    A subclass defines `profile(distance)`, from a tensor of r.

    Args:
        lengthscale: In the inputs' units: one per input, or one number that all inputs share.
            Left out, fitting learns one per input from a start that suits the data.
        variance: In the target's units, squared. Left out, fitting starts from the data.
        fixed: The names among these two that fitting must not change.

    Outside a fit, a value that was left out is 1. A fitted kernel also knows which columns are
    categories, which it compresses and which are a place on the globe; and it may have a `skew`.
    With u and v its two inputs' scaled differences, r^2 then holds u^2 + (v - u log skew)^2.
    """

    log_lengthscale: nn.Parameter
    log_variance: nn.Parameter

    def __init__(
        self,
        *,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        super().__init__(fixed, ["lengthscale"], lengthscale=lengthscale, variance=variance)
        self.geometry = Geometry()

    def profile(self, distance: Tensor) -> Tensor:
        """Correlation at each scaled distance; 1 at distance 0."""
        raise NotImplementedError(f"{type(self).__name__} must define profile(distance).")

    @property
    def lengthscale(self) -> NDArray[np.float64]:
        return self.value_of("lengthscale")

    @property
    def variance(self) -> float:
        return float(self.log_variance.detach().exp())

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        self.check_columns(a.shape[-1])
        inverse = self.inverse_lengthscales(a.shape[-1])
        distance = self.geometry.distance(self.coordinates(a), self.coordinates(b), inverse)
        return self.log_variance.exp() * self.profile(distance)

    def inverse_lengthscales(self, inputs: int) -> Tensor:
        """(C,) those of the `coordinates`."""
        return torch.exp(-self.log_lengthscale).expand(inputs)[self.geometry.sources(inputs)]

    def coordinates(self, inputs: Tensor) -> Tensor:
        """(..., C) along whose axes the lengthscales are measured, from inputs (..., D)."""
        found = self.geometry.coordinates(inputs)
        if not self.geometry.plane:
            return found
        first, second = self.geometry.plane
        lengths = self.log_lengthscale.expand(inputs.shape[-1])
        slope = self.log_of("skew") * torch.exp(lengths[second] - lengths[first])
        is_second = torch.arange(found.shape[-1], device=found.device) == second
        return found - slope * found[..., first, None] * is_second

    def tilt(self, plane: Iterable[int]) -> None:
        """Let it learn anisotropy at any angle between two columns, by one more parameter.

        Along its ridges, the second rises by log(skew) lengthscales for each of the first.
        """
        self.geometry = replace(self.geometry, plane=tuple(plane))
        if "skew" not in self.value_names:
            self.value_names = [*self.value_names, "skew"]
            self.log_skew = nn.Parameter(self.log_variance.new_zeros(()))

    def as_kind(self, kind: type["Stationary"], *, afresh: bool = False) -> "Stationary":
        """Another profile that treats the columns alike, and has its values unless `afresh`."""
        other = kind() if afresh else kind(lengthscale=self.lengthscale, variance=self.variance)
        other.geometry = self.geometry
        if self.geometry.plane:
            other.tilt(self.geometry.plane)
            other.log_skew.detach().copy_(self.log_skew.detach())
        return other

    def diag(self, a: Tensor) -> Tensor:
        return self.log_variance.exp() * self.profile(a.new_zeros(a.shape[:-1]))

    def compressing(self, compressed: Iterable[Compression]) -> Self:
        """With the same parameters, and just these inputs compressed, unless on the sphere."""
        other, sphere = copy.copy(self), self.geometry.sphere
        kept = (each for each in compressed if not (sphere and each.column in sphere.columns))
        in_order = tuple(sorted(kept, key=lambda each: each.column))
        other.geometry = replace(self.geometry, compressed=in_order)
        return other

    def check_columns(self, columns: int) -> None:
        special = [*self.geometry.categorical, *(c.column for c in self.geometry.compressed)]
        special += [
            *self.geometry.plane,
            *(self.geometry.sphere.columns if self.geometry.sphere else ()),
        ]
        if not all(0 <= column < columns for column in special):
            raise InputError(
                f"This {type(self).__name__} was fitted to more than {columns} input columns; give "
                "it the same columns again, or use a new kernel."
            )
        super().check_columns(columns)

    def __repr__(self) -> str:
        text = super().__repr__()
        if self.geometry.categorical:
            text += f"<categorical {list(self.geometry.categorical)}>"
        if self.geometry.compressed:
            text += f"<compressed {[each.column for each in self.geometry.compressed]}>"
        if self.geometry.sphere:
            text += f"<sphere {list(self.geometry.sphere.columns)}>"
        return text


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


class RationalQuadratic(Stationary):
    """Smooth functions with many scales at once: (1 + r^2 / (2 alpha))^-alpha.

    `alpha` is learned too, and may be `fixed`; as it grows the kernel nears `SquaredExponential`.
    """

    def __init__(
        self,
        *,
        lengthscale: ArrayLike | None = None,
        variance: float | None = None,
        alpha: float | None = None,
        fixed: str | Iterable[str] = (),
    ) -> None:
        values = {"lengthscale": lengthscale, "variance": variance, "alpha": alpha}
        Parametrised.__init__(self, fixed, ["lengthscale"], **values)
        self.geometry = Geometry()

    @property
    def alpha(self) -> float:
        return float(self.value_of("alpha"))

    def profile(self, distance: Tensor) -> Tensor:
        alpha = self.log_of("alpha").exp()
        return torch.exp(-alpha * torch.log1p(distance.square() / (2 * alpha)))


# Those that the compiled loops know.
BY_NAME: dict[str, type[Stationary]] = {
    "se": SquaredExponential,
    "matern12": Matern12,
    "matern32": Matern32,
    "matern52": Matern52,
}
