"""A deep GP's predictions: each row's even mixture of normals, or its classes' probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logsumexp, ndtr, ndtri
from torch import Tensor
from torch.distributions import Categorical, MixtureSameFamily

from occamgp.rows import chunks
from occamgp.storage.deep import DeepModel, OfTable
from occamgp.tables.table import Floats

_ROWS, _HALVINGS = 8192, 36


@dataclass(frozen=True)
class Mixture:
    """`means` and `deviations` are (n, paths), in the target's units."""

    means: Floats
    deviations: Floats

    def moments(self) -> Floats:
        """(n, 2) the mean and the standard deviation."""
        variance = self.means.var(axis=1) + np.square(self.deviations).mean(axis=1)
        return np.column_stack([self.means.mean(axis=1), np.sqrt(variance)])

    def log_density(self, y: Floats) -> Floats:
        each = -0.5 * ((y[:, None] - self.means) / self.deviations) ** 2 - np.log(self.deviations)
        return np.asarray(logsumexp(each, axis=1) - np.log(each.shape[1] * np.sqrt(2 * np.pi)))

    def cdf(self, y: Floats) -> Floats:
        return np.asarray(ndtr((y[:, None] - self.means) / self.deviations).mean(axis=1))

    def _quantile(self, probability: float) -> Floats:
        own = self.means + ndtri(probability) * self.deviations  # the mixture's lies among these
        low, high = own.min(axis=1), own.max(axis=1)
        for _ in range(_HALVINGS * (own.shape[1] > 1)):
            below = self.cdf(middle := (low + high) / 2) < probability
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return np.asarray((low + high) / 2)

    def quantiles(self, probabilities: Floats) -> Floats:
        """(n, Q)."""
        return np.column_stack([self._quantile(each) for each in probabilities])


def _stack_inputs(model: OfTable, encoded: Floats) -> Tensor:
    return torch.from_numpy(model.standardiser(model.features.inputs(encoded)))


def _paths(model: OfTable, encoded: Floats, latent: bool) -> Floats:
    """(2, n, paths) the means and the deviations, as the stack gives them."""
    found = model.stack.predict(_stack_inputs(model, encoded), latent=latent)
    assert isinstance(found, MixtureSameFamily)
    each = found.component_distribution
    return np.asarray(torch.stack([each.mean, each.stddev]).cpu().numpy())


def mixture_at(model: OfTable, encoded: Floats, *, latent: bool = False) -> Mixture:
    """The noise is the same in all rows, so a missing number varies from path to path instead."""
    paths = _paths(model, encoded, latent)
    rows, fillings = model.features.stand_ins(encoded, every=True)
    if filled := [_paths(model, each, latent) for each in fillings if len(rows)]:
        means = paths[0, rows].mean(axis=1)
        paths = paths.repeat(len(filled), axis=2) if paths.shape[2] == 1 else paths
        for turn, own in enumerate(filled):
            paths[:, rows, turn :: len(filled)] = own[..., turn % own.shape[2] :: len(filled)]
        # Where training saw such gaps, the model has learned what they say of the mean.
        known = np.isnan(encoded[rows][:, model.features.flagged]).any(axis=1)
        paths[0, rows] += (known * (means - paths[0, rows].mean(axis=1)))[:, None]
    return Mixture(model.centre + model.scale * paths[0], model.scale * paths[1])


def of_mixtures(
    model: OfTable, encoded: Floats, wanted: Callable[[Mixture, slice], Floats], *, latent: bool
) -> Floats:
    """What is `wanted` of each span of rows, so that only a few rows' paths are held."""
    spans = chunks(len(encoded), _ROWS)
    return np.concatenate([wanted(mixture_at(model, encoded[s], latent=latent), s) for s in spans])


def class_probabilities(model: DeepModel, x: Tensor) -> Floats:
    """(n, classes) at inputs as the stack takes them."""
    if not len(x):
        return np.empty((0, len(model.counts)))
    found = model.stack.predict(x)
    assert isinstance(found, Categorical)
    return np.asarray(found.probs.cpu().numpy())


def table_probabilities(model: OfTable, encoded: Floats) -> Floats:
    """(n, classes) at a table's rows."""
    return model.features.mean_over_gaps(
        lambda rows: class_probabilities(model, _stack_inputs(model, rows)), encoded
    )
