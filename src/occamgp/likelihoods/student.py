"""Noise with long tails, so that outliers lose their say."""

import math

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor, nn

from occamgp.likelihoods.base import Likelihood, spread_of
from occamgp.likelihoods.observations import Observations
from occamgp.parameters import OTHER, ParameterRange, Vector

# The degrees of freedom stay above 2, so that a prediction has a standard deviation.
_FREEDOM, _FIRST_FREEDOM = (2.1, 100.0), 4.0
_SCALE, _FIRST_SCALE = (1e-3, 10.0), 0.3  # in the targets' spreads
_NODES, _OUTLYING = 40, 10.0  # the second in scales


class _Noisy(Observations):
    """The noise is normal given a precision from a gamma distribution."""

    def __init__(self, mean: Vector, variance: Vector, likelihood: "StudentT") -> None:
        super().__init__(mean, variance)
        self._likelihood, shape = likelihood, likelihood.degrees_of_freedom / 2
        reach = 18 / shape + math.sqrt(36 / shape)
        logarithms = np.linspace(-reach, math.log1p(reach), _NODES)
        weights = np.exp(shape * (logarithms - np.expm1(logarithms)))
        self._weights, self._noises = weights / weights.sum(), np.exp(-logarithms)

    def moments(self) -> tuple[Vector, Vector]:
        return self.mean, self.variance + self._likelihood.added_variance

    def _deviations(self) -> Vector:
        return np.sqrt(self.variance[:, None] + self._likelihood.scale**2 * self._noises)

    def cdf(self, y: Vector) -> Vector:
        return np.asarray(ndtr((y - self.mean)[:, None] / self._deviations()) @ self._weights)

    def quantile(self, probability: float) -> Vector:
        """The upper tail is convex, so Newton's steps from the middle never overshoot."""
        tail, deviations = min(probability, 1 - probability), self._deviations()
        distance = np.zeros(len(self.mean))
        for _ in range(60):
            z = distance[:, None] / deviations
            excess = ndtr(-z) @ self._weights - tail
            if not excess.max(initial=0.0) > 1e-9 * tail:
                break
            slope = np.exp(-0.5 * z**2) / deviations @ self._weights / math.sqrt(2 * math.pi)
            distance += excess / slope
        return self.mean + math.copysign(1, probability - 0.5) * distance

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        noise = generator.standard_t(self._likelihood.degrees_of_freedom, f.shape)
        return f + self._likelihood.scale * noise


class StudentT(Likelihood):
    """y = f + scale * t, for t with Student's distribution."""

    builtin_name, function_is_mean = "student_t", True

    def __init__(self) -> None:
        super().__init__()
        first = torch.tensor([_FIRST_FREEDOM, 1.0], dtype=torch.float64).log()
        self.log_freedom, self.log_scale = (nn.Parameter(each.clone()) for each in first)

    @property
    def degrees_of_freedom(self) -> float:
        return float(self.log_freedom.detach().exp())

    @property
    def scale(self) -> float:
        return float(self.log_scale.detach().exp())

    @property
    def _width(self) -> Tensor:
        return torch.exp(self.log_freedom + 2 * self.log_scale)

    def _given(self, logarithm: Tensor) -> Tensor:
        """The log density, from log(1 + (y - f)^2 / width)."""
        half = self.log_freedom.exp() / 2
        constant = torch.lgamma(half + 0.5) - torch.lgamma(half) - (math.pi * self._width).log() / 2
        return constant - (half + 0.5) * logarithm

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return self._given(torch.log1p((y - f).square() / self._width))

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """By log(1 + x) = integral of (1 - exp(-t x)) exp(-t) dlog t, whose expectation is closed.

        Nodes in f would miss the density's peak when the function's variance is the larger.
        """
        squared, spread = (y[:, None] - mean).square() / self._width, variance / self._width
        usual = (squared + spread).detach()
        step = (12.5 + usual.log1p()) / (_NODES - 1)
        t = torch.exp(3 - step * torch.arange(_NODES, device=y.device))
        widened = 2 * t * spread
        heights = -torch.expm1(-0.5 * widened.log1p() - t * squared / (1 + widened)) * torch.exp(-t)
        # Below the last node the heights fall in proportion to t.
        total = heights.sum(dim=1) + heights[:, -1] / torch.expm1(step[:, 0])
        return self._given(step[:, 0] * total)

    def accurate_log_prob(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        return self.expected_log_prob(y, mean, variance), 0.0

    def log_prob_bound(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """By Jensen's inequality."""
        return self._given(torch.log1p(((y[:, None] - mean).square() + variance) / self._width))[
            :, 0
        ]

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        return quantiles[[len(quantiles) // 2]], spread_of(y.cpu().numpy())

    def initialise(self, y: Tensor) -> None:
        super().initialise(y)
        self.log_scale.detach().fill_(math.log(_FIRST_SCALE * self.target_scale.spread))

    def parameter_ranges(self, target_variance: float) -> list[ParameterRange]:
        low, high = np.log([_FREEDOM, self.target_scale.spread * np.array(_SCALE)]).T
        return [ParameterRange(OTHER, self.free_parameters(), low, high)]

    def _likeliest(self, y: Tensor) -> Tensor:
        return y[:, None]

    def pseudo_data(
        self, y: Tensor, mean: Tensor, precisions: Tensor, shifts: Tensor
    ) -> tuple[Tensor, Tensor]:
        return y[:, None], ((y[:, None] - mean).abs() < _OUTLYING * self.scale).to(y)

    def observations(self, mean: Vector, variance: Vector) -> Observations:
        return _Noisy(mean, variance, self)

    @property
    def added_variance(self) -> float:
        return self.scale**2 * self.degrees_of_freedom / (self.degrees_of_freedom - 2)

    def learned_values(self) -> dict[str, Vector]:
        return {
            "scale": np.array(self.scale),
            "degrees of freedom": np.array(self.degrees_of_freedom),
        }

    def extra_repr(self) -> str:
        return f"scale={self.scale:.4g}, degrees_of_freedom={self.degrees_of_freedom:.3g}"
