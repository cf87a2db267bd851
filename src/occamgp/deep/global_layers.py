"""Layers whose inducing inputs are the last layer's inducing outputs (Ober and Aitchison 2021).

Each posterior is then conditional on the draws before it, which ties the layers together.
"""

import math

import torch
from torch import Tensor, nn

from occamgp.deep.base import Cost, Marginals, StochasticLayer, sampled, whole
from occamgp.deep.conditional import covariance, factorised, variances, whitened
from occamgp.deep.draws import Draws
from occamgp.deep.layers import KernelLayer
from occamgp.deep.posteriors import Regressed, zeros
from occamgp.kernels import Kernel

_PACE = 3.0  # of the log precisions, which have far to go
_FIRST_ODDS = -3.0  # the log odds of the prior in a hidden output's covariance
_FIRST_OF_GP, _FIRST_OF_LINEAR = 100.0, 1.0  # a hidden layer's precisions


class PseudoData(nn.Module):
    """Learned targets at the inducing points, and their precisions."""

    def __init__(self, count: int, outputs: int) -> None:
        super().__init__()
        self.targets, self.slow_logs = (
            nn.Parameter(zeros(count, outputs)),
            nn.Parameter(zeros(count)),
        )

    def assign(self, targets: Tensor, precision: float) -> None:
        self.targets.copy_(targets)
        self.slow_logs.fill_(math.log(precision) / _PACE)

    def given(self, features: Tensor) -> Regressed:
        return Regressed(features, self.targets, torch.exp(_PACE * self.slow_logs))


class GlobalGPLayer(KernelLayer):
    """As `GPLayer`, with global inducing points. It works only in a `Stack`."""

    def __init__(
        self, inputs: int, outputs: int, *, inducing_points: int = 100, kernel: Kernel | None = None
    ) -> None:
        super().__init__(inputs, outputs, inducing_points, kernel)
        self.carried_rows, self.pseudo = inducing_points, PseudoData(inducing_points, outputs)
        # The outputs share their precisions. Unless an idle one can return to its prior alone,
        # it drags them all down, and the layer is given up.
        self.slow_odds = nn.Parameter(zeros(outputs) + _FIRST_ODDS / _PACE)

    def become_last(self) -> None:
        super().become_last()
        del self.slow_odds

    def initialise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        self.pseudo.assign(zeros(), _FIRST_OF_GP)
        return super().initialise(x, generator)

    def aim(self, targets: Tensor, precision: float, spread: float) -> None:
        super().aim(targets, precision, spread)
        self.pseudo.assign(targets[: self.carried_rows] / spread, precision * spread**2)

    def _conditional(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The inducing points' features, and the other rows' features and unexplained variance."""
        count = self.carried_rows
        both = covariance(self.kernel, x, x[:, :count])
        factor = factorised(both[:, :count])
        return factor, *whitened(factor, both[:, count:], variances(self.kernel, x[:, count:]))

    def marginals(self, x: Tensor) -> Marginals:
        factor, features, left = self._conditional(x)
        mean, variance = (q := self.pseudo.given(factor)).moments(features)
        return Marginals(*self._scaled(x, mean, variance + left), q.divergence())

    def propagate(self, x: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        factor, features, left = self._conditional(x)
        q = self.pseudo.given(factor)
        noises = (draws.for_all(x, self.carried_rows, self.outputs) for _ in range(2))
        values, divergence = q.diluted(_PACE * self.slow_odds, *noises)
        own = torch.cat([factor @ values, sampled(features @ values, left, draws)], dim=1)
        return self._scaled(x, own, left)[0], divergence


class BayesianLinear(StochasticLayer):
    """A linear layer whose weights and biases have the prior N(0, scale^2 / (inputs + 1)).

    The scale is learned. With `inducing_points` the posterior is that of global inducing points,
    which works only in a `Stack`. With None it is an independent Gaussian for each weight.
    """

    learning_rate, first_noise = 0.02, 0.003  # with more, the hidden units are given up at once

    def __init__(self, inputs: int, outputs: int, *, inducing_points: int | None = 100) -> None:
        super().__init__()
        self.input_shape, self.outputs = (whole("inputs", inputs),), whole("outputs", outputs)
        self.log_scale = nn.Parameter(zeros())
        if inducing_points is None:
            self.means = nn.Parameter(zeros(inputs + 1, outputs))
            self.log_deviations = nn.Parameter(zeros(inputs + 1, outputs) + math.log(0.03))
        else:
            self.carried_rows = whole("inducing_points", inducing_points)
            self.pseudo = PseudoData(inducing_points, outputs)

    def __repr__(self) -> str:
        sizes = (
            f"{self.input_shape[0]}, {self.outputs}, inducing_points={self.carried_rows or None}"
        )
        return f"BayesianLinear({sizes})"

    def _features(self, x: Tensor) -> Tensor:
        scale: Tensor = self.log_scale.exp() / (x.shape[-1] + 1) ** 0.5
        return nn.functional.pad(x, (0, 1), value=1.0) * scale

    def initialise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        weights = Draws(1, generator).for_all(x, x.shape[1] + 1, self.outputs)[0]
        typical = self._features(x) @ weights
        if self.carried_rows:
            self.pseudo.assign(typical[: self.carried_rows], _FIRST_OF_LINEAR)
        else:
            self.means.copy_(weights)
        return typical

    def aim(self, targets: Tensor, precision: float, spread: float) -> None:
        self.log_scale.fill_(math.log(spread))
        if self.carried_rows:
            self.pseudo.assign(targets[: self.carried_rows], precision)

    def marginals(self, x: Tensor) -> Marginals:
        features, count = self._features(x), self.carried_rows
        if count:
            q = self.pseudo.given(features[:, :count])
            return Marginals(*q.moments(features[:, count:]), q.divergence())
        squares = torch.exp(2 * self.log_deviations)
        divergence = ((squares + self.means.square() - 1) / 2 - self.log_deviations).sum()
        return Marginals(features @ self.means, features.square() @ squares, divergence)

    def propagate(self, x: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        if not self.carried_rows:
            return super().propagate(x, draws)
        features = self._features(x)
        q = self.pseudo.given(features[:, : self.carried_rows])
        return features @ q.drawn(draws.for_all(x, *q.means.shape[1:])), q.divergence()

    def cost(self, shape: torch.Size) -> Cost:
        size = shape[-1] + 1
        besides = 10 * size**2 * (size + self.carried_rows) + 5e7
        return Cost(12 * size * (size + self.outputs), besides, 2 * (size + self.outputs))
