"""The likelihood interface. Everything but `log_prob` has a numerical default."""

import copy
import inspect
import math
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from occamgp.conditions import CENSORED, EXPOSURE, TRIALS, Conditions
from occamgp.errors import InputError
from occamgp.likelihoods.observations import Observations
from occamgp.likelihoods.quadrature import hermite
from occamgp.likelihoods.tabulated import ByConditions, QuantileTable, Tabulated, TargetScale
from occamgp.likelihoods.warps import Warp
from occamgp.parameters import OTHER, ParameterRange, Vector, flatten, trainable, with_values
from occamgp.runtime.threads import chunks

_NODES, _QUANTILES, _SAMPLE = 20, 65, 4096
_OUTLYING = 6.0  # standard deviations
_LEAST_VARIANCE = 1e-200  # the square root has no slope at 0


def spread_of(values: Vector) -> float:
    """A standard deviation that outliers do not move; for a constant, its size or 1."""
    middle = float(np.median(values))
    distances = np.abs(values[values != middle] - middle)
    spread = 1.4826 * float(np.median(distances)) if len(distances) else math.inf
    if len(distances) < 0.1 * len(values):  # a constant, and perhaps its outliers
        return min(spread, abs(middle)) if middle else spread if len(distances) else 1.0
    return spread


@cache
def _arguments_of(log_prob: Any) -> list[str]:
    names = list(inspect.signature(log_prob).parameters)
    return [name for name in (EXPOSURE, TRIALS, CENSORED) if name in names]


class Likelihood(nn.Module):
    """Subclasses define `log_prob`; fitting learns each `nn.Parameter`.

    Set `discrete` to True if the targets are whole numbers, so that `log_prob` is of a probability.
    If `log_prob` has arguments named `exposure`, `trials` or `censored`, it is given those columns.
    """

    discrete: bool = False

    builtin_name: ClassVar[str] = ""
    for_classes: ClassVar[bool] = False  # whether GPClassifier offers it, and not GPRegressor
    is_conjugate: ClassVar[bool] = False  # whether the posterior has a closed form
    has_one_function: ClassVar[bool] = True
    function_is_mean: ClassVar[bool] = False  # of the targets, once any `output_warp` is undone
    output_warp: Warp | None = None  # from the targets' units to the function's
    is_normal_once_warped: ClassVar[bool] = False  # of new targets, with the `added_variance`
    conditions = Conditions()  # of the rows that its methods are given; see `for_rows`
    target_scale: TargetScale

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        """log p(y | f), entry by entry, for float64 tensors of one shape."""
        raise NotImplementedError(f"{type(self).__name__} must define log_prob(y, f).")

    # Its parameters, as part of a `GP`. Names here keep clear of those that a subclass may want.

    def free_parameters(self) -> Vector:
        return flatten(trainable(self))

    def with_parameters(self, values: Vector) -> Self:
        return with_values(self, values)

    def parameter_ranges(self, target_variance: float) -> list[ParameterRange]:
        """The start and the limits of `free_parameters`, once it is initialised."""
        own = self.free_parameters()
        return [ParameterRange(OTHER, own, own - np.inf, own + np.inf)]

    @property
    def evidence_measure(self) -> str:
        return "probability" if self.discrete else "density"

    def seen_columns(self) -> list[str]:
        return _arguments_of(type(self).log_prob)

    def for_rows(self, conditions: Conditions) -> Self:
        """With the same parameters, for rows that were observed in these conditions."""
        if not (conditions or self.conditions):
            return self
        other = copy.copy(self)
        other.conditions = conditions.only(self.seen_columns())
        return other

    def column(self, name: str, y: Tensor) -> Tensor:
        """(n,) one of the `conditions`, beside the targets y."""
        return y.new_tensor(self.conditions.get(name, len(y)))

    def in_spans(self, count: int, size: int) -> Iterator[tuple[slice, Self]]:
        return ((span, self.for_rows(self.conditions[span])) for span in chunks(count, size))

    # The methods below take targets y (n,), and the mean and variance (n, C) of C functions.

    def log_prob_at(self, y: Tensor, f: Tensor) -> Tensor:
        """(n, S) `log_prob` at values f (n, S) or (S,) of the function."""
        names = self.seen_columns()
        columns = [self.column(name, y)[:, None] for name in names]
        y, f, *columns = torch.broadcast_tensors(y[:, None], f, *columns)
        found = self.log_prob(y, f, **dict(zip(names, columns, strict=True)))
        if not isinstance(found, Tensor) or found.shape != f.shape:
            raise InputError(
                f"{type(self).__name__}.log_prob must return a tensor with the shape of y and f, "
                "one value for each entry; do not sum them."
            )
        return found.to(torch.float64)

    def _by_quadrature(self, y: Tensor, mean: Tensor, variance: Tensor, count: int) -> Tensor:
        nodes, weights = map(mean.new_tensor, hermite(count))
        return (
            self.log_prob_at(y, mean + variance.clamp(min=_LEAST_VARIANCE).sqrt() * nodes) @ weights
        )

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """(n,) E log p(y | f), or a lower bound on it: what training maximises. Differentiable."""
        return self._by_quadrature(y, mean, variance, _NODES)

    def accurate_log_prob(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        """(n,) E log p(y | f) as well as it can be had, and the error of its sum.

        Where it is sampled, errors are independent only between calls with different seeds.
        """
        finer = self._by_quadrature(y, mean, variance, 2 * _NODES)
        rough = self.expected_log_prob(y, mean, variance)
        if not finer.isfinite().all():  # the outermost nodes overflowed
            return rough, math.nan
        return finer, abs(float((finer - rough).sum()))

    def log_prob_bound(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """(n,) a lower bound on E log p(y | f) in closed form, for any smaller variance too."""
        return torch.full_like(y, -math.inf)

    def check_targets(self, y: Vector) -> None:
        """Refuse targets that cannot arise."""
        for value in y[y != np.round(y)][: int(self.discrete)]:
            raise InputError(
                f"{value:.12g} is no whole number, which a discrete likelihood needs; correct it."
            )

    @torch.no_grad()
    def _scan(self, y: Tensor, quantiles: Vector) -> tuple[Tensor, Tensor]:
        """Values (S,) of the function that suit the usual links, and `log_prob` (n, S) there."""
        tried = [quantiles, np.log(quantiles[quantiles > 0]), np.linspace(-20, 20, 81)]
        f, columns = y.new_tensor(np.unique(np.concatenate(tried))), []
        for value in f:
            try:
                columns.append(self.log_prob_at(y, value[None]))
            except InputError:
                raise
            except ValueError:  # torch.distributions refuses a parameter that has overflowed
                columns.append(torch.full_like(y, -math.inf)[:, None])
        return f, torch.cat(columns, dim=1).nan_to_num(-math.inf, -math.inf, -math.inf)

    def _refuse_impossible(self, y: Tensor, quantiles: Vector) -> NoReturn:
        def is_possible(i: int) -> bool:
            own = self.for_rows(self.conditions[i : i + 1])
            return bool(own._scan(y[i : i + 1], quantiles)[1].isfinite().any())

        # One at a time, as torch.distributions refuses a whole batch for one bad value.
        first = int(self._scan(y, quantiles)[1].isfinite().any(dim=1).byte().argmin())
        suspects = int(y.argmin()), int(y.argmax()), first
        wrong = [float(y[i]) for i in suspects if not is_possible(i)]
        which = f"the target {wrong[0]:.12g}" if wrong else "some of the targets"
        raise InputError(
            f"{type(self).__name__}.log_prob is not finite for {which}; check it, and that every "
            "target can arise under it."
        )

    @torch.enable_grad()
    def _check_gradient(self, y: Tensor, f: Tensor) -> None:
        try:
            differentiable = self.log_prob_at(y, f.clone().requires_grad_()).requires_grad
        except RuntimeError:  # NumPy cannot take a tensor that needs a gradient
            differentiable = False
        if not differentiable:
            raise InputError(
                f"{type(self).__name__}.log_prob has no gradient; write it with torch's functions "
                "of f, not NumPy's."
            )

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        """The functions' usual values (C,), and their spread about those."""
        span, some = next(self.in_spans(len(y), _SAMPLE))
        f, scores = some._scan(y := y[span], quantiles)
        if not (totals := scores.sum(dim=0)).isfinite().any():
            some._refuse_impossible(y, quantiles)
        centre = f[int(totals.argmax())]
        some._check_gradient(y, centre[None])
        best, where = scores.max(dim=1)
        peaked = best > torch.maximum(scores[:, 0], scores[:, -1]) + 1e-6
        likeliest = f[where[peaked]].cpu().numpy()
        return np.array([float(centre)]), spread_of(likeliest) if len(likeliest) else 1.5

    def set_target_scale(self, seen: TargetScale) -> None:
        self.target_scale = seen
        self._tables: dict[tuple[object, ...], QuantileTable] = {}

    def initialise(self, y: Tensor) -> None:
        """Suit a fit's own copy of the likelihood to its targets."""
        quantiles = np.quantile(y.cpu().numpy(), np.linspace(0, 1, _QUANTILES))
        centre, spread = self._prior(y, quantiles)
        self.set_target_scale(TargetScale(quantiles.tolist(), centre.tolist(), spread))

    def _likeliest(self, y: Tensor) -> Tensor:
        """(n, C) the values of the functions that each target speaks for."""
        quantiles = np.array(self.target_scale.quantiles)
        spans = self.in_spans(len(y), 16 * _SAMPLE)
        scans = (some._scan(y[span], quantiles) for span, some in spans)
        return torch.cat([f[scores.argmax(dim=1), None] for f, scores in scans])

    def first_sites(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """(n, C) precisions and values of Gaussian stand-ins for the targets: weak, never wild."""
        centre, spread = y.new_tensor(self.target_scale.centre), self.target_scale.spread
        values = self._likeliest(y).clamp(centre - 3 * spread, centre + 3 * spread)
        return torch.full_like(values, 2 / spread**2), values

    def pseudo_data(
        self, y: Tensor, mean: Tensor, precisions: Tensor, shifts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(n, C) values and precisions that stand in for the targets, from their sites at a fit.

        An outlier's precision is 0.
        """
        usual = (shifts - precisions * mean).square() < _OUTLYING**2 * precisions
        return shifts / precisions, precisions * usual

    @torch.no_grad()
    def log_predictive(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """(n,) log E p(y | f), by the trapezoid rule on a grid that closes in on the product."""
        found = []
        for span, some in self.in_spans(len(y), _SAMPLE):
            targets, centre, spread = y[span], mean[span], variance[span]
            deviation = spread.clamp(min=_LEAST_VARIANCE).sqrt()
            steps, reach = torch.linspace(-1, 1, 101).to(y), torch.full_like(centre, 24.0)
            z = reach * steps
            for _ in range(4):
                heights = (
                    some.log_prob_at(targets, centre + deviation * z).nan_to_num(-math.inf)
                    - z.square() / 2
                )
                last, reach = z, reach / 8
                z = torch.cat([z, z.gather(1, heights.argmax(1, True)) + reach * steps], 1).sort()[
                    0
                ]
            areas = torch.logaddexp(heights[:, 1:], heights[:, :-1]) + (last.diff() / 2).log()
            found.append(areas.logsumexp(dim=1) - math.log(2 * math.pi) / 2)
        return torch.cat(found)

    def class_probabilities(self, mean: Tensor, variance: Tensor, classes: int) -> Tensor:
        """(n, classes) for targets that are the numbers of classes."""
        nodes, weights = map(mean.new_tensor, hermite(2 * _NODES))
        f, ones = mean + variance.sqrt() * nodes, torch.ones_like(mean[:, 0])
        each = [
            self.log_prob_at(k * ones, f).exp().nan_to_num(0.0) @ weights for k in range(classes)
        ]
        found = torch.stack(each, dim=1) + 1e-300
        return found / found.sum(dim=1, keepdim=True)

    def observations(self, mean: Vector, variance: Vector) -> Observations:
        """For one function, with mean and variance (n,)."""
        sizes = self.conditions.only([EXPOSURE, TRIALS]).columns  # a new target is not censored

        def table(values: tuple[float, ...]) -> QuantileTable:
            own = Conditions({k: np.array([v]) for k, v in zip(sizes, values, strict=True)})
            if (key := (*sizes, *values)) not in self._tables:
                log_prob = self.for_rows(own)._log_prob_of_arrays
                self._tables[key] = QuantileTable(
                    log_prob, self.target_scale, discrete=self.discrete
                )
            return self._tables[key]

        if not sizes:
            return Tabulated(table(()), mean, variance)
        return ByConditions(table, np.column_stack(list(sizes.values())), mean, variance)

    @torch.no_grad()
    def _log_prob_of_arrays(self, y: Vector, f: float) -> Vector:
        targets = torch.from_numpy(y)
        return self.log_prob_at(targets, targets.new_tensor([f]))[:, 0].numpy()

    @property
    def added_variance(self) -> float:
        """What an observation adds to the function's variance, if that is one number."""
        return math.nan

    def warnings_for(self, y: Vector, mean: Vector, variance: Vector) -> list[str]:
        """Any of its own, given all the targets and the function at some left-out rows."""
        return []

    def learned_values(self) -> dict[str, Vector]:
        """What was learned, by name."""
        return {name: each.detach().cpu().numpy() for name, each in self.named_parameters()}
