"""The exact evidence at many settings of the hyperparameters, with the mean's constant integrated.

On a small table one evaluation costs less than the calls that set it up, so many are made at once.
"""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.func import functional_call

from occamgp.algebra import exact, state_space
from occamgp.algebra.finite import FiniteGP, of_repeats
from occamgp.errors import NumericalError
from occamgp.kernels.base import Columns, Combination, Kernel, parts_of
from occamgp.kernels.ranked import Effects, Ranked
from occamgp.kernels.stationary import RationalQuadratic, Stationary
from occamgp.kernels.temporal import has_time
from occamgp.kernels.text import NAME_OF
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.parameters import Vector, places_of, trainable
from occamgp.policy import Policy
from occamgp.runtime import ranks
from occamgp.runtime.threads import chunks, run

_ENTRIES = 2**19  # of the matrices in one batch, which then stay in the cache

# From settings (B, P), the covariances (B, pairs) in a matrix's lower triangle.
Entries = Callable[[Tensor], Tensor]


def _entries(kernel: Kernel, inputs: Tensor, pairs: Tensor, places: dict[int, slice]) -> Entries:
    """`places` gives each trainable parameter's columns in a setting, by its id."""
    if isinstance(kernel, Columns):
        return _entries(kernel.kernel, kernel.select(inputs), pairs, places)
    if isinstance(kernel, Combination):
        parts = [_entries(each, inputs, pairs, places) for each in kernel.children_in_order()]
        return lambda settings: reduce(type(kernel).join, (part(settings) for part in parts))

    def values(settings: Tensor) -> dict[str, Tensor]:
        return {
            name: settings[:, places[id(each)]].reshape(-1, *each.shape)
            if id(each) in places
            else each.expand(len(settings), *each.shape)
            for name, each in kernel.named_parameters()
        }

    if isinstance(kernel, Ranked):
        ranks_of = kernel.ranks(inputs)
        steps = kernel.steps(ranks_of[pairs[0]], ranks_of[pairs[1]]).T.contiguous()

        def ranked(settings: Tensor) -> Tensor:
            own = {name: each.view(len(settings), -1) for name, each in values(settings).items()}
            if isinstance(kernel, Effects):
                return own["log_variance"].exp().expand(-1, len(steps)) @ (1 - steps)
            weights = torch.exp(-own["log_lengthscale"]).expand(-1, len(steps))
            return torch.exp(own["log_variance"] - weights @ steps)

        return ranked
    if (
        not isinstance(kernel, Stationary)
        or isinstance(kernel, RationalQuadratic)
        or kernel.geometry.plane
        or kernel.geometry.is_round
    ):
        each = torch.vmap(lambda own: functional_call(kernel, own, (inputs, inputs)))
        return lambda settings: each(values(settings))[:, *pairs]
    squares = (
        kernel.geometry.differences(inputs[pairs[0]], inputs[pairs[1]]).square().T.contiguous()
    )

    def stationary(settings: Tensor) -> Tensor:
        own = values(settings)
        weights = torch.exp(-2 * own["log_lengthscale"]).view(len(settings), -1)
        distances = (weights.expand(-1, len(squares)) @ squares).sqrt_()
        return kernel.profile(distances).mul_(own["log_variance"].exp()[:, None])

    return stationary


class Evidences:
    """Of `gp.at(theta)` for many theta. Its constant may move, with the prior variance `spread`."""

    def __init__(self, gp: GP, data: Dataset, spread: float, policy: Policy) -> None:
        self._model, self._spread = FiniteGP(gp, data), spread
        self._entries: Entries | None = None
        parts = parts_of(gp.kernel, list(range(data.inputs.shape[1])))
        self.system = self._model.system if has_time(gp.kernel) else None
        few = self.system is None and len(data) <= policy.batched_up_to
        if few and all(type(part) in NAME_OF for part, _ in parts):
            self._pairs = torch.tril_indices(len(data), len(data), device=data.inputs.device)
            places = places_of(trainable(gp.kernel))
            self._entries = _entries(gp.covariance, data.inputs, self._pairs, places)

    @property
    def is_batched(self) -> bool:
        return self._entries is not None

    def _factors(self, thetas: Vector, noises: Tensor) -> tuple[Tensor, Tensor]:
        """(B, N, N) Cholesky factors, and (B,) which of them failed."""
        gp, data, failed = self._model.gp, self._model.data, noises.new_zeros(len(thetas))
        if self._entries is None:
            model = FiniteGP(gp.at(thetas[0]), data)
            try:
                return exact.factorise(model.tiles, model.points, model.noise)[None], failed
            except NumericalError:
                return noises.diag_embed(), failed + 1
        matrices = noises.new_zeros(len(thetas), len(data), len(data))
        matrices[:, *self._pairs] = self._entries(noises.new_tensor(thetas))
        matrices.diagonal(dim1=1, dim2=2).add_(noises)
        factors, failed = torch.linalg.cholesky_ex(matrices)
        return factors, failed

    def _whitened(self, thetas: Vector, noises: Tensor) -> tuple[Tensor, Tensor]:
        """(B, N, 2) the targets and a column of ones; and (B,) log-determinants, NaN on failure."""
        targets = self._model.targets
        right = torch.stack([targets, torch.ones_like(targets)], dim=1)
        if self.system is not None:
            found = state_space.innovations(self.system, thetas, noises.numpy(), right.numpy())
            errors, variances = map(torch.from_numpy, found)
            return errors * variances.rsqrt()[..., None], variances.log().sum(1)
        factors, failed = self._factors(thetas, noises)
        logdet = 2 * factors.diagonal(dim1=1, dim2=2).log().sum(1)
        whitened = torch.linalg.solve_triangular(factors, right, upper=False)
        return whitened, logdet.masked_fill(failed != 0, torch.nan)

    @torch.no_grad()
    def _batch(self, thetas: Vector) -> Tensor:
        data, form = self._model.data, self._model.gp.noise.form
        if form.size:
            each = (
                form.levels(data.noise_features, math.exp(t[-1]), t[-1 - form.size : -1])
                for t in thetas
            )
            levels = torch.stack([own for own, _ in each])
        else:
            levels = data.targets.new_tensor(thetas[:, -1:]).exp().expand(-1, len(data))
        whitened, logdet = self._whitened(thetas, levels / data.precisions)
        y, ones = whitened.unbind(-1)
        terms = y.square().sum(1) + logdet
        pull, gain = (y * ones).sum(1), 1 + self._spread * ones.square().sum(1)
        variance = self._spread / gain
        value = -0.5 * (terms + gain.log() - variance * pull.square() + of_repeats(data, levels))
        return torch.stack(
            [value.nan_to_num(-math.inf, neginf=-math.inf), variance * pull, variance.sqrt()]
        )

    def __call__(self, thetas: Vector) -> Vector:
        """(3, B) the evidence, and the posterior mean and deviation of the constant's move."""
        size = max(1, _ENTRIES // len(self._model) ** 2) if self.is_batched else 1
        size = size if self.system is None else 1 + _ENTRIES // len(self._model)
        # A thread to a matrix wastes less than sharing each does. A batch borrows its kernel.
        apart = self.system is None and not self.is_batched and self._model.targets.is_cpu
        jobs = [thetas[span] for span in chunks(len(thetas), size)]
        found = list(run(self._batch, jobs, parallel=apart))
        return ranks.agreed(torch.cat(found, dim=1)).cpu().numpy()
