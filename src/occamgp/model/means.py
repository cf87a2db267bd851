"""A GP's prior mean: a constant, zero, a plane, or a function of the user's own."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import InputError
from occamgp.kernels.base import Columns, Kernel
from occamgp.kernels.parametrised import written
from occamgp.kernels.patterns import Linear
from occamgp.likelihoods.base import Likelihood
from occamgp.model.dataset import Dataset
from occamgp.model.scales import Scales
from occamgp.parameters import OTHER, ParameterRange, Vector, flatten

_FARTHEST = 10.0  # units that a learned constant may move
# A coefficient's prior standard deviation, in spreads of the target over spreads of its input.
# It is the weakly informative default of Gelman, Hill and Vehtari (2020), section 9.5.
_COEFFICIENT = 2.5
_MOST_PARAMETERS = 1000  # of a module that is trained, at a cost of their cube
_ROWS_PER_PARAMETER = 5  # with fewer, a module would fit the noise and leave the GP none to find


@dataclass(frozen=True, kw_only=True, eq=False)
class Mean:
    """A constant. A subclass may add known `offsets`, and an uncertain part as a `covariance`.

    Attributes:
        constant: (C,) for each of the likelihood's functions.
        unit: Of the constant's steps while it is a hyperparameter, and otherwise 0.
    """

    name: ClassVar[str] = "constant"
    has_constant: ClassVar[bool] = True

    constant: Vector = field(default_factory=lambda: np.zeros(1))
    unit: float = 0.0
    origin: Vector = field(default_factory=lambda: np.zeros(1))  # of those steps
    covariance: Kernel | None = None

    def offsets(self, inputs: Vector) -> Vector | None:
        """(n,) what it adds to the constant at inputs (n, D)."""
        return None

    def at(self, inputs: Vector) -> Vector | float:
        """The first function's mean."""
        offsets = self.offsets(inputs)
        return float(self.constant[0]) if offsets is None else self.constant[0] + offsets

    def differentiable(self, inputs: Tensor) -> Tensor | float:
        """As `at`, with a gradient by the inputs, from central differences."""
        x = inputs.detach().cpu().numpy()
        if self.offsets(x[:1]) is None:
            return float(self.constant[0])
        found = inputs.new_tensor(self.at(x))
        for column in range(x.shape[1] * inputs.requires_grad):
            step = np.zeros_like(x)
            step[:, column] = 1e-6 * self._width(column) + 1e-10 * np.abs(x[:, column])
            slope = (self.at(x + step) - self.at(x - step)) / (2 * step[:, column])
            found = found + inputs.new_tensor(slope) * (inputs - inputs.detach())[:, column]
        return found

    def _width(self, column: int) -> float:
        return 1.0

    def learned_from(self, inputs: Vector, targets: Vector, likelihood: Likelihood) -> Self:
        """With any parameters of its `offsets` set, which happens before all else."""
        return self

    def scaled_to(self, data: Dataset, scales: Scales) -> Self:
        """With any `covariance` set in proportion to the data."""
        return self

    def centred_on(self, constant: Vector, unit: float = 0.0) -> Self:
        """With a `unit`, the constant is only a start."""
        if not self.has_constant:
            return self
        return replace(self, constant=constant, origin=constant, unit=unit)

    def slopes(self, inputs: Tensor, weights: Tensor) -> dict[int, float]:
        """By column, for a posterior mean of k(x, inputs) @ weights."""
        return {}

    @property
    def fitted_value(self) -> Any:
        """What an estimator shows as `mean_`."""
        return float(self.constant[0])

    def free_parameters(self) -> Vector:
        return (self.constant - self.origin) / self.unit if self.unit else np.empty(0)

    def with_parameters(self, values: Vector) -> Self:
        return replace(self, constant=self.origin + self.unit * values) if self.unit else self

    def parameter_ranges(self) -> list[ParameterRange]:
        steps = 0 * self.free_parameters()
        return [ParameterRange(OTHER, steps, steps - _FARTHEST, steps + _FARTHEST)]


@dataclass(frozen=True, kw_only=True, eq=False)
class ZeroMean(Mean):
    name, has_constant = "zero", False


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearMean(Mean):
    """A plane in the numeric inputs, whose Gaussian coefficients are integrated out.

    That adds a fixed linear term to the covariance (Rasmussen and Williams 2006, section 2.7).
    """

    name = "linear"

    def scaled_to(self, data: Dataset, scales: Scales) -> Self:
        if self.covariance is not None:
            return self
        numeric, inputs = np.flatnonzero(~scales.categorical & ~scales.constant), data.inputs
        middle = inputs.mean(dim=0).cpu().numpy()
        # Seen from so far away the first column is a constant, which gives the intercept.
        far = 1e15 * (scales.widest[0] + abs(middle[0]))
        spreads = np.append(far, scales.widest[numeric])
        plane = Linear(
            variance=scales.target * (_COEFFICIENT / spreads) ** 2,
            origin=np.append(-far, middle[numeric]),
            fixed="variance",
        )
        return replace(self, covariance=plane.on([0, *numeric]).to(inputs.device))

    def slopes(self, inputs: Tensor, weights: Tensor) -> dict[int, float]:
        term = self.covariance
        assert isinstance(term, Columns) and isinstance(term.kernel, Linear)
        centred = term.select(inputs).cpu().numpy() - term.kernel.origin
        found = term.kernel.variance * (weights.cpu().numpy() @ centred)
        return dict(zip(term.columns[1:], found[1:].tolist(), strict=True))


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionMean(Mean):
    """The user's `function` of the first `columns` inputs: of arrays, or a module of tensors.

    Attributes:
        probe: (n, columns) a few inputs, at which a file checks that it is the same function.
    """

    name, has_constant = "function", False
    function: Callable[[Any], Any]
    columns: int
    probe: Vector | None = None

    @property
    def fitted_value(self) -> Any:
        return copy.deepcopy(self.function) if self._is_module else self.function

    @property
    def _is_module(self) -> bool:
        return isinstance(self.function, nn.Module)

    def _values(self, inputs: Tensor) -> Tensor:
        x = inputs[:, : self.columns].cpu().clone()  # a copy, should it work in place
        try:
            found = self.function(x if self._is_module else x.detach().numpy())
        except (IndexError, TypeError, RuntimeError) as error:
            given = "a float64 tensor" if self._is_module else "a NumPy array"
            raise InputError(
                f"The mean is given {given} of the shape {tuple(x.shape)}, with the columns by "
                f"position, and failed on it: {error}"
            ) from error
        try:
            values = found if isinstance(found, Tensor) else torch.tensor(np.array(found, float))
        except (TypeError, ValueError):
            values = torch.empty(0, 0)
        if found is None or values.shape not in ((), (len(x),), (len(x), 1)):
            raise InputError(
                f"The mean must return one number for each row of its argument, which has the "
                f"shape {tuple(x.shape)}; it gave a {type(found).__name__} that does not."
            )
        return values.reshape(-1).expand(len(x)).to(inputs)

    @torch.no_grad()
    def offsets(self, inputs: Vector) -> Vector:
        values = self._values(torch.tensor(inputs)).numpy().copy()
        for row in inputs[~np.isfinite(values), : self.columns][:1]:
            raise InputError(
                f"The mean is not finite at the inputs {written(row)}; define it there too."
            )
        return values

    def differentiable(self, inputs: Tensor) -> Tensor | float:
        return self._values(inputs) if self._is_module else super().differentiable(inputs)

    def _width(self, column: int) -> float:
        assert self.probe is not None
        return float(np.ptp(self.probe[:, column]) if column < self.columns else 0.0) or 1.0

    def learned_from(self, inputs: Vector, targets: Vector, likelihood: Likelihood) -> Self:
        """A module's copy is trained by least squares, as if there were no GP beside it."""
        probe = np.quantile(inputs[:, : self.columns], np.linspace(0, 1, 9), 0, method="nearest")
        found = replace(self, probe=probe)
        if isinstance(self.function, nn.Module):
            module = copy.deepcopy(self.function).to("cpu", torch.float64).eval()
            (found := replace(found, function=module)).offsets(probe)  # which checks its shapes
            _train(module, inputs[:, : self.columns], targets, likelihood)
        together, alone = found.offsets(probe), [found.offsets(row[None])[0] for row in probe]
        if not np.allclose(together, alone, 1e-5, 1e-5 * np.abs(together).max()):
            raise InputError(
                "The mean gives a row another value when it is alone; it must depend on nothing "
                "but that row, so compute any averages beforehand, and use nothing random."
            )
        return found


def _train(module: nn.Module, inputs: Vector, targets: Vector, likelihood: Likelihood) -> None:
    """In place. Gauss-Newton steps do not mind the scales of the inputs or of the parameters."""
    named = {name: each for name, each in module.named_parameters() if each.requires_grad}
    sizes = [each.numel() for each in named.values()]
    if sum(sizes) > min(len(targets) / _ROWS_PER_PARAMETER, _MOST_PARAMETERS):
        raise InputError(
            f"The mean has {sum(sizes):,} trainable parameters for {len(targets):,} rows, and "
            f"would fit their noise; the limit is one for every {_ROWS_PER_PARAMETER} rows, and "
            f"{_MOST_PARAMETERS:,}. Train it on other rows and call requires_grad_(False) on it."
        )
    module.requires_grad_(False)
    if not named:
        return
    rows = np.lexsort([targets, *inputs.T])[:: 1 + len(targets) // (10 * _MOST_PARAMETERS)]
    x, y = torch.tensor(inputs[rows]), torch.tensor(targets[rows])
    weights = torch.full_like(y, 1 / (float(y.std()) or 1.0))
    if not likelihood.is_conjugate:  # its Gaussian stand-ins are in the function's units
        (likelihood := copy.deepcopy(likelihood).to("cpu", torch.float64)).initialise(y)
        precisions, values = likelihood.first_sites(y)
        weights, y = precisions[:, 0].sqrt(), values[:, 0]

    def errors(point: Tensor) -> Tensor:
        pieces = zip(named.items(), point.split(sizes), strict=True)
        values = {name: piece.view_as(each) for (name, each), piece in pieces}
        found: Tensor = torch.func.functional_call(module, values, x.clone())
        return weights * (found.reshape(-1) - y)

    best = least_squares(
        lambda point: errors(torch.tensor(point)).detach().numpy(),
        flatten(named.values()),
        lambda point: torch.func.jacfwd(errors)(torch.tensor(point)).detach().numpy(),
        x_scale="jac",
        max_nfev=100,
    )
    nn.utils.vector_to_parameters(torch.tensor(best.x), named.values())


BY_NAME = {kind.name: kind for kind in (Mean, ZeroMean, LinearMean)}


def mean_from(given: Any, columns: int) -> Mean:
    """From an estimator's `mean` option, for a table of so many input `columns`."""
    if isinstance(given, str):
        return BY_NAME[checks.one_of("mean", given, BY_NAME)]()
    if isinstance(given, type) or not callable(given):
        raise InputError(
            f"mean must be one of {', '.join(map(repr, BY_NAME))}, a function of the inputs or a "
            f"torch module; got {given!r}. For a known level, give lambda X: level."
        )
    return FunctionMean(function=given, columns=columns)
