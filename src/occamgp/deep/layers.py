"""Layers of GPs with their own inducing points (Salimbeni and Deisenroth 2017)."""

import copy
import math

import torch
from torch import Tensor, nn

from occamgp.deep.base import Cost, Marginals, StochasticLayer, whole
from occamgp.deep.conditional import chosen_rows, covariance, projected, variances
from occamgp.deep.draws import Draws
from occamgp.deep.posteriors import LearnedPosterior, NaturalPosterior, zeros
from occamgp.errors import InputError
from occamgp.kernels import Kernel, SquaredExponential, Stationary

_FIRST_REACH = 0.5  # lengthscales, in units of the inputs' whole spread


def spread_of_columns(x: Tensor) -> Tensor:
    """(D,) standard deviations of x (n, D). A constant column takes the others' mean, or 1."""
    spread = x.std(dim=0, correction=0)
    varies = spread > 1e-12 * x.abs().amax(dim=0)
    return spread.where(varies, spread[varies].mean() if varies.any() else 1.0)


def _check_suits(kernel: Kernel, inputs: int) -> None:
    if any(isinstance(e, Stationary) and e.geometry.categorical for e in kernel.modules()):
        raise InputError(
            "This kernel was fitted to categories, among which inducing points cannot move; give "
            "each category an input of its own, and use a new kernel."
        )
    kernel(torch.ones(1, inputs).numpy())  # which refuses another number of columns


class KernelLayer(StochasticLayer):
    """The prior: a fixed linear map, plus independent GPs of one kernel and any amplitude."""

    shortcut: Tensor

    def __init__(
        self, inputs: int, outputs: int, inducing_points: int, kernel: Kernel | None
    ) -> None:
        super().__init__()
        self.input_shape, self.outputs = (whole("inputs", inputs),), whole("outputs", outputs)
        self.inducing_points = whole("inducing_points", inducing_points)
        if not isinstance(kernel, Kernel | None):
            raise InputError(f"kernel must be None or of occamgp.kernels; got {kernel!r}.")
        if kernel is not None:
            _check_suits(kernel, inputs)
        self._adapts = kernel is None
        default = SquaredExponential(lengthscale=[inputs**0.5] * inputs, fixed="variance")
        self.kernel = default if kernel is None else copy.deepcopy(kernel)
        self.log_amplitudes = nn.Parameter(zeros(outputs))
        self.register_buffer("shortcut", torch.eye(inputs, outputs, dtype=torch.float64))

    def __repr__(self) -> str:
        sizes = f"{len(self.shortcut)}, {self.outputs}, inducing_points={self.inducing_points}"
        return f"{type(self).__name__}({sizes})"

    def become_last(self) -> None:
        super().become_last()
        self.shortcut.zero_()

    def aim(self, targets: Tensor, precision: float, spread: float) -> None:
        self.log_amplitudes.fill_(math.log(spread))

    def initialise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        spread = spread_of_columns(x)
        if isinstance(self.kernel, SquaredExponential) and self._adapts:
            self.kernel.log_lengthscale.copy_((_FIRST_REACH * spread * len(spread) ** 0.5).log())
        if self.outputs < x.shape[1] and not self.is_last:  # the principal components
            centred = x - x.mean(dim=0)
            self.shortcut.copy_(
                torch.linalg.eigh(centred.T @ centred)[1].flip(1)[:, : self.outputs]
            )
        if not self.is_last:
            self.log_amplitudes.copy_(spread_of_columns(x @ self.shortcut).log())
        return x @ self.shortcut

    def _scaled(self, x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        amplitudes = self.log_amplitudes.exp()
        mean = mean * amplitudes
        return mean if self.is_last else mean + x @ self.shortcut, variance * amplitudes.square()

    def cost(self, shape: torch.Size) -> Cost:
        size, q = self.inducing_points, getattr(self, "q", None)
        covariances = len(q.natural) if isinstance(q, NaturalPosterior) else 1
        per_point = (6 + 6 * covariances) * size + 6 * (shape[-1] + 2 * self.outputs) + 1000
        besides = (6 + covariances) * size**3 + 2000 * size**2 + 1e8
        return Cost(size * per_point, besides, 4 * size + shape[-1])


class GPLayer(KernelLayer):
    """(n, inputs) to (n, outputs): the inputs themselves, plus independent GPs of them.

    A narrower layer passes on the principal components, and a wider one pads with zeros. As the
    last of a `Stack` it is the GPs alone. `kernel` is by default a squared exponential with one
    lengthscale for each input.
    """

    q: LearnedPosterior | NaturalPosterior

    def __init__(
        self, inputs: int, outputs: int, *, inducing_points: int = 100, kernel: Kernel | None = None
    ) -> None:
        super().__init__(inputs, outputs, inducing_points, kernel)
        first = Draws(inducing_points, torch.Generator().manual_seed(0)).for_all(zeros(), inputs)
        self.inducing, self.q = nn.Parameter(first), LearnedPosterior(inducing_points, outputs)

    def divergence(self) -> Tensor:
        """KL(posterior || prior), which the bound subtracts."""
        return self.q.divergence()

    def become_last(self) -> None:
        super().become_last()
        self.q = NaturalPosterior(self.inducing_points, self.outputs).to(self.shortcut.device)

    def initialise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        typical = super().initialise(x, generator)
        self.inducing.copy_(placed(self.kernel, x, self.inducing_points, generator)[0])
        return typical

    def marginals(self, x: Tensor) -> Marginals:
        own = covariance(self.kernel, self.inducing, self.inducing)
        cross = covariance(self.kernel, x, self.inducing)
        features, left = projected(own, cross, variances(self.kernel, x))
        mean, variance = self.q.moments(features)
        return Marginals(*self._scaled(x, mean, variance + left), self.q.divergence(), features)


def placed(
    kernel: Kernel, x: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Inducing points among the shuffled rows x (n, D), and those rows' numbers."""
    rows, distinct = chosen_rows(lambda i, j: covariance(kernel, x[i], x[j]), kernel.diag(x), count)
    noise = Draws(count, generator).for_all(x, x.shape[1]) * 0.02 * spread_of_columns(x)
    noise[:distinct] = 0.0  # only the others may be repeats
    return x[rows] + noise, rows
