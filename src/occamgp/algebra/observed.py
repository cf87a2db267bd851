"""Rows under any likelihood, as variational inference sees them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP, with_rounding
from occamgp.evidence import Evidence
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.parameters import Vector, flatten, trainable
from occamgp.runtime.threads import chunks
from occamgp.tiles import Tiles, tiles_for


class Terms(NamedTuple):
    """The expected log likelihood of some rows.

    Attributes:
        slopes, precisions: (n, C) its slopes by the means, and -2 times those by the variances.
        gradient: By the parameters that are not the kernel's.
    """

    value: float
    slopes: Tensor
    precisions: Tensor
    gradient: Vector


class Sites(NamedTuple):
    """A Gaussian stand-in exp(shift f - precision f^2 / 2) for each row and function, (N, C)."""

    precisions: Tensor
    shifts: Tensor


class Observed(ABC):
    """A GP at some rows. Means include the `offsets`.

    Attributes:
        offsets: (C,) the constant in each function's prior mean.
        own_parameters: How many are not the kernel's.
    """

    data: Dataset
    tiles: Tiles
    points: Tensor
    offsets: Tensor
    own_parameters: int

    def __len__(self) -> int:
        return len(self.points)

    @abstractmethod
    def terms(self, rows: slice, mean: Tensor, variance: Tensor) -> Terms:
        """For these rows, whose functions have this mean and variance (n, C)."""

    @abstractmethod
    def first_sites(self) -> Sites:
        """Where inference starts."""

    @abstractmethod
    def _expectations(self, mean: Tensor, variance: Tensor) -> tuple[float, float, float]:
        """Of all the rows' expected log likelihood: a proven bound, the value, and its error."""

    def rest(self) -> tuple[float, Vector | float]:
        """What `terms` leave out as it does not depend on the function, and its gradient."""
        return 0.0, 0.0

    def sites_at(self, mean: Tensor, variance: Tensor) -> Sites:
        """Those that match the likelihood's slopes at these marginals (N, C)."""
        found = [self.terms(rows, mean[rows], variance[rows]) for rows in chunks(len(self), 8192)]
        precisions = torch.cat([each.precisions for each in found])
        return Sites(precisions, torch.cat([each.slopes for each in found]) + precisions * mean)

    def evidence(self, mean: Tensor, variance: Tensor, divergence: float, method: str) -> Evidence:
        """From the marginals (N, C) of a posterior, and its divergence from the prior or more."""
        lower, value, error = self._expectations(mean, variance)
        found = Evidence(
            lower=lower - divergence, elbo=value - divergence, elbo_stderr=error, method=method
        )
        sites = self.sites_at(mean, variance)
        slopes = sites.shifts - sites.precisions * mean
        sensitivity = (sites.precisions.abs() + 2 * slopes.square()).sum(dim=1)
        return with_rounding(found, self.tiles.rounding(self.points), sensitivity, self.data.rows)


class GaussianRows(Observed):
    """A regression model. Its own parameters are the noise's."""

    def __init__(self, model: FiniteGP) -> None:
        self.model, self.data, self.tiles, self.points = (
            model,
            model.data,
            model.tiles,
            model.points,
        )
        self.offsets, self.own_parameters = model.targets.new_zeros(1), model.noise_slopes.shape[1]

    def terms(self, rows: slice, mean: Tensor, variance: Tensor) -> Terms:
        precisions, misfit = 1 / self.model.noise[rows, None], self.model.targets[rows, None] - mean
        halves = 0.5 * (precisions * (misfit.square() + variance))[:, 0]
        gradient = (halves @ self.model.noise_slopes[rows]).cpu().numpy()
        return Terms(-float(halves.sum()), precisions * misfit, precisions, gradient)

    def rest(self) -> tuple[float, Vector]:
        model = self.model
        by_noise = model.evidence_gradient(model.by_noise(torch.ones_like(model.noise)))
        return model.evidence(0.0, float(model.noise.log().sum())), by_noise

    def first_sites(self) -> Sites:
        precisions = 1 / self.model.noise[:, None]
        return Sites(precisions, precisions * self.model.targets[:, None])

    def _expectations(self, mean: Tensor, variance: Tensor) -> tuple[float, float, float]:
        value = self.terms(slice(None), mean, variance).value + self.rest()[0]
        return value, value, 0.0


class LatentRows(Observed):
    """Each row counts `data.counts` times. Only the likelihood sees the data's own offsets."""

    def __init__(self, gp: GP, data: Dataset) -> None:
        self.gp, self.data, self.likelihood = gp, data, gp.likelihood.for_rows(data.conditions)
        self.tiles = tiles_for(gp.covariance, data.centre)
        self.points = self.tiles.points(data.inputs)
        self.offsets = data.targets.new_tensor(gp.mean.constant)
        self.own_parameters = len(gp.likelihood.free_parameters()) + len(gp.mean.free_parameters())

    def row_offsets(self, rows: slice = slice(None)) -> Tensor | float:
        """(n, 1)."""
        return 0.0 if self.data.offsets is None else self.data.offsets[rows, None]

    @torch.enable_grad()
    def terms(self, rows: slice, mean: Tensor, variance: Tensor) -> Terms:
        # Copies, as autograd would mind other threads' writing to the rest of a shared tensor.
        moments = [
            each.clone().requires_grad_() for each in (mean + self.row_offsets(rows), variance)
        ]
        try:
            seeing = self.likelihood.for_rows(self.data.conditions[rows])
            expected = seeing.expected_log_prob(self.data.targets[rows], *moments)
        except ValueError:  # torch.distributions refuses a parameter that has overflowed
            expected = torch.nan * moments[0][:, 0]
        value = expected @ self.data.counts[rows]
        wanted = [*moments, *trainable(self.likelihood)]
        slopes, by_variance, *own = torch.autograd.grad(value, wanted, materialize_grads=True)
        unit = self.gp.mean.unit
        gradient = flatten([*own, unit * slopes.sum(dim=0)] if unit else own)
        return Terms(float(value.detach()), slopes, -2 * by_variance, gradient)

    @torch.no_grad()
    def expected(self, mean: Tensor, variance: Tensor, *, proven: bool = False) -> Tensor:
        """(N,) each row's expected log likelihood, or a `proven` bound on it."""
        found = []
        for rows, own in self.likelihood.in_spans(len(self), 65536):
            of = own.log_prob_bound if proven else own.expected_log_prob
            found.append(
                of(self.data.targets[rows], mean[rows] + self.row_offsets(rows), variance[rows])
            )
        return torch.cat(found) * self.data.counts

    def first_sites(self) -> Sites:
        precisions, values = self.likelihood.first_sites(self.data.targets)
        precisions = precisions * self.data.counts[:, None]
        return Sites(precisions, precisions * (values - self.row_offsets()))

    @torch.no_grad()
    def _expectations(self, mean: Tensor, variance: Tensor) -> tuple[float, float, float]:
        lower, value, errors = 0.0, 0.0, list[float]()
        for rows, own in self.likelihood.in_spans(len(self), 65536):
            arguments = self.data.targets[rows], mean[rows] + self.row_offsets(rows), variance[rows]
            (each, error), counts = own.accurate_log_prob(*arguments), self.data.counts[rows]
            lower += float(own.log_prob_bound(*arguments) @ counts)
            value, errors = value + float(each @ counts), [*errors, error * float(counts.mean())]
        return lower, value, float(np.linalg.norm(errors))


def observed_by(gp: GP, data: Dataset) -> Observed:
    return GaussianRows(FiniteGP(gp, data)) if gp.likelihood.is_conjugate else LatentRows(gp, data)
