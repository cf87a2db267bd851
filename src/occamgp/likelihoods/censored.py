"""Gaussian noise, where some targets are known only to lie above or below a value (Tobin 1958)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor, nn

from occamgp.likelihoods.base import Likelihood, spread_of
from occamgp.likelihoods.observations import Observations
from occamgp.likelihoods.warps import PositiveWarp, Unwarped, Warp
from occamgp.parameters import OTHER, ParameterRange, Vector

_KNEE = 1e-3  # of the typical target, so that the warp is a power wherever there are rows
_POWER, _NOISE = (0.02, 1.5), (1e-3, 10.0)


@dataclass(frozen=True, kw_only=True)
class _Power(PositiveWarp):
    """Less its `origin`."""

    origin: float

    def _forward(self, y: Vector) -> Vector:
        return super()._forward(y) - self.origin

    def _backward(self, z: Vector) -> Vector:
        return super()._backward(z + self.origin)


class _Uncensored(Observations):
    def __init__(self, mean: Vector, variance: Vector, likelihood: "Censored") -> None:
        super().__init__(mean, variance)
        self._warp, self._noise = likelihood.output_warp, likelihood.added_variance
        self._deviation = np.sqrt(variance + self._noise)

    def _unwarped(self, z: Vector) -> Vector:
        return z if self._warp is None else self._warp.inverse(z)

    def moments(self) -> tuple[Vector, Vector]:
        if self._warp is None:
            return self.mean, self._deviation**2
        found = Unwarped.of(self._warp, self.mean, self._deviation)
        return found.mean, found.variance

    def cdf(self, y: Vector) -> Vector:
        z = y if self._warp is None else self._warp(y)
        return np.asarray(ndtr((z - self.mean) / self._deviation))

    def quantile(self, probability: float) -> Vector:
        return self._unwarped(self.mean + ndtri(probability) * self._deviation)

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        return self._unwarped(generator.normal(f, math.sqrt(self._noise)))


class Censored(Likelihood):
    """Positive targets, such as times and concentrations, go through a power that is learned.

    That warp is zero at the `typical` target, with a slope of one, so the power can move without
    moving the function's level or its scale. Without a warp, `typical` is zero.
    """

    builtin_name, function_is_mean, is_normal_once_warped = "censored", True, True
    typical: Tensor

    def __init__(self, *, warps: bool = True) -> None:
        super().__init__()
        self.log_noise, self.log_power = (
            nn.Parameter(torch.tensor(each, dtype=torch.float64).log()) for each in (1.0, 0.5)
        )
        self.register_buffer("typical", torch.tensor(math.nan if warps else 0.0).double())

    @property
    def output_warp(self) -> Warp | None:  # type: ignore[override]
        if not (typical := float(self.typical)) > 0:
            return None
        power, u = float(self.log_power.detach().exp()), 1 / _KNEE
        origin, gain = math.log(u) + u**power / power, typical / (1 + u**power)
        return _Power(gain=gain, knee=_KNEE * typical, power=power, origin=origin)

    def _warped(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """As `output_warp`, and its log slope, but differentiable in the power."""
        if not self.typical > 0:
            return y, torch.zeros_like(y)
        power, ratio = self.log_power.exp(), (y / self.typical).log()
        weight = _KNEE**-power
        z = self.typical * (ratio + weight * torch.expm1(power * ratio) / power) / (1 + weight)
        return z, torch.log1p(weight * torch.exp(power * ratio)) - ratio - torch.log1p(weight)

    def log_prob(self, y: Tensor, f: Tensor, censored: Tensor | None = None) -> Tensor:
        z, log_slope = self._warped(y)
        errors = (z - f) * torch.exp(-self.log_noise)
        exact = log_slope - self.log_noise - (errors.square() + math.log(2 * math.pi)) / 2
        if censored is None:
            return exact
        return torch.where(censored == 0, exact, torch.special.log_ndtr(-censored * errors))

    def initialise(self, y: Tensor) -> None:
        if self.typical.isnan():
            self.typical.copy_(y.median() * (y.min() > 0))
        super().initialise(y)
        self.log_noise.detach().fill_(math.log(self.target_scale.spread / 2))

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        z = self._likeliest(y).cpu().numpy().ravel()
        # Most rows may sit at one limit, which leaves a median's spread nothing to go by.
        return np.array([z.mean()]), float(z.std()) or spread_of(z)

    def _likeliest(self, y: Tensor) -> Tensor:
        return self._warped(y)[0].detach()[:, None]

    def parameter_ranges(self, target_variance: float) -> list[ParameterRange]:
        own = self.free_parameters()
        powers = np.log(_POWER) if self.typical > 0 else own[[1, 1]]
        low, high = np.array([np.log(self.target_scale.spread * np.array(_NOISE)), powers]).T
        return [ParameterRange(OTHER, own, low, high)]

    def observations(self, mean: Vector, variance: Vector) -> Observations:
        return _Uncensored(mean, variance, self)

    @property
    def added_variance(self) -> float:
        return float(torch.exp(2 * self.log_noise.detach()))

    def learned_values(self) -> dict[str, Vector]:
        found = {"noise variance": np.array(self.added_variance)}
        power = np.array(float(self.log_power.detach().exp()))
        return found | {"after the power": power} if self.typical > 0 else found
