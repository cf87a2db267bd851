"""Going on from an earlier fit, with more rows."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from occamgp.auto import sizes
from occamgp.auto.candidate import Candidate
from occamgp.auto.inference import VARIATIONAL, affords_products, is_exact, is_large
from occamgp.auto.methods import Exact, Inducing, Method, Neighbours, Settings
from occamgp.auto.restraints import Ties
from occamgp.auto.starts import Starts
from occamgp.auto.variational.gaussian import Variational
from occamgp.auto.wide import shared_labels
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.gp.posterior import ExactPosterior, Posterior
from occamgp.parameters import Vector
from occamgp.tiles import tiles_for

_FAR_BEYOND = 20.0  # in logarithms: only a lengthscale that was held for a constant input


def places(inputs: Tensor, among: Tensor) -> Tensor:
    """(n,) a row of `among` that equals each row of `inputs`; -1 if none does."""
    known = {row.tobytes(): i for i, row in enumerate(among.cpu().numpy() + 0.0)}
    found = [known.get(row.tobytes(), -1) for row in inputs.cpu().numpy() + 0.0]
    return torch.tensor(found, device=among.device)


def weights_for(posterior: Posterior, data: Data) -> Tensor:
    """(N,) the posterior's weights on these rows, from which CG can start."""
    found = places(posterior.inputs, data.inputs)
    weights = posterior.weights.to(data.targets)
    return torch.zeros_like(data.targets).index_add_(0, found[found >= 0], weights[found >= 0])


def resumed(starts: Starts, own: Vector, tied: list[int], *, train: bool) -> Candidate:
    """At the kernel's values and these `own` ones, with the `tied` inputs sharing a lengthscale."""
    first = starts.first
    point = np.append(first.point[: -len(own)], own)
    if train:  # an input that was constant may have begun to vary
        point = np.where(
            starts.is_length & (point > starts.usual + _FAR_BEYOND), starts.usual, point
        )
    low, high = first.bounds
    found = replace(first, point=point, bounds=(np.minimum(low, point), np.maximum(high, point)))
    if tied:
        free = sorted(set(starts.columns.tolist()) - set(tied))
        found.ties = Ties(shared_labels(starts, free), point)
    return found


@dataclass(frozen=True, kw_only=True)
class Earlier:
    """What a fit found, beside its kernel. `size` counts its neighbours or inducing points."""

    noise_variance: float
    noise_shape: Vector
    tied: list[int]
    posterior: Posterior
    method_name: str
    size: int
    distinct_rows: int

    def candidate(self, starts: Starts, *, train: bool = False) -> Candidate:
        """At the fitted values, with the same parameters tied."""
        own = np.append(self.noise_shape, math.log(self.noise_variance))
        return resumed(starts, own, self.tied, train=train)

    def extends(self, name: str, data: Data, *, train: bool) -> bool:
        """Whether the earlier Cholesky factor can be extended, given `own_rows_first`."""
        exact = isinstance(self.posterior, ExactPosterior)
        return exact and not train and is_exact(name, data, to_train=False)

    def own_rows_first(self, data: Data) -> Data:
        own = places(self.posterior.inputs, data.inputs).tolist()
        order = [row for row in dict.fromkeys([*own, *range(len(data))]) if row >= 0]
        return data.take(torch.tensor(order, device=data.inputs.device))

    def _leading_factor(self, model: Model) -> Tensor | None:
        """Of the first rows, as far as their inputs and noises are as they were."""
        posterior = self.posterior
        if not isinstance(posterior, ExactPosterior):
            return None
        size = min(len(posterior.inputs), len(model))
        same = (posterior.inputs[:size] == model.data.inputs[:size]).all(dim=1)
        same &= torch.isclose(posterior.noise[:size], model.noise[:size], rtol=1e-13, atol=0)
        size = int(same.cumprod(dim=0).sum())
        factor = posterior.cholesky(tiles_for(model.tiles.kernel, posterior.centre))
        return factor[:size, :size].contiguous()

    def method(self, name: str, model: Model, settings: Settings, *, train: bool) -> Method | None:
        """The earlier method, at its size and from its solution; None to choose anew."""
        if is_exact(name, model.data, to_train=train):
            return Exact(settings, None if train else self._leading_factor(model))
        if name in VARIATIONAL:
            return Variational(name, settings, count=self.size * (name == self.method_name))
        if (
            name not in ("auto", self.method_name)
            or self.method_name in ("exact", *VARIATIONAL)
            or len(model) > 1.5 * self.distinct_rows
            or (is_large(model) if name == "auto" else not affords_products(model))
        ):
            return None
        weights = weights_for(self.posterior, model.data)
        if self.method_name == "neighbours":
            size = min(self.size, sizes.CHEAP_NEIGHBOURS) if train else self.size
            return Neighbours(settings, max(size, sizes.FEWEST_NEIGHBOURS), weights)
        size = max(self.size, 2 * sizes.FEWEST_INDUCING)
        return Inducing(settings, size, weights, cg=self.method_name == "cglb")
